"""Secrets stay out of a run's files, and what only looks like one stays in."""

import shlex
from pathlib import Path

import pytest

from probe_runner.cli import main
from probe_runner.compose.overrides import as_typed
from probe_runner.config.secrets import without_secrets
from support import latest, write_script


@pytest.mark.parametrize(
    "typed",
    [
        "--hf-token S3CR3T --lr 1",
        "--wandb-key S3CR3T",
        "--authToken=S3CR3T",
        "--APIKEY S3CR3T",
        "+logger.api_key=S3CR3T",
        "env AWS_SECRET_ACCESS_KEY=S3CR3T python",
        "--repo=https://S3CR3T@host/a.git",
        "https://host/data?page=2&access_token=S3CR3T&x=1",
        "https://host/data?X-Amz-Signature=S3CR3T",
        """--config '{"log": {"api_key": "S3CR3T"}, "lr": 1}'""",
        """--config="{'password':'S3CR3T'}" """,
        "logger={token:S3CR3T,name:a}",
        "--pwd S3CR3T --db-pass S3CR3T --token2 S3CR3T --access-key-id S3CR3T",
        "bash -c 'wandb login S3CR3T && python a.py --token \\\n S3CR3T'",
        "bash -c 'HF_TOKEN=S3CR3T python a.py --wandb-key S3CR3T --lr 1'",
        """bash -c 'python a.py --password "S3CR3T"; echo done'""",
        r"""bash -c 'python a.py "{\"secret\": \"S3CR3T\"}"'""",
    ],
)
def test_only_the_secret_is_hidden(typed):
    assert without_secrets(shlex.split(typed)) == shlex.split(typed.replace("S3CR3T", "<hidden>"))


@pytest.mark.parametrize(
    "word",
    ["--password=a b&c", "s3://me:abc@host", "Authorization: Bearer abc", "hf_" + "abc" * 10],
)
def test_no_part_of_a_secret_is_left(word):
    assert without_secrets([word])[0].removesuffix("@host").endswith("<hidden>")


@pytest.mark.parametrize(
    "word",
    ['{"api_keys": ["a", "abc"]}', r'{"password": "a\"abc"}', "x --key=a,abc", "s3://a:b/abc@host"],
)
def test_a_secret_is_hidden_whatever_signs_it_holds(word):
    assert "abc" not in without_secrets([word])[0]


@pytest.mark.parametrize(
    "typed",
    [
        "--eom_token '<|eom|>' --extra-token [NEW] --n_token 512 --two-pass on",
        "--eos_token '</s>' --padToken=x --max-tokens 5 --tokenizer gpt2",
        "--sort-key loss data.text_key=body",
        "--use_auth_token --lr 1 use_token=true",
        """'{"bos_token": "<s>"}' ssh://git@host/a.git https://host:80/a?page=2""",
        "bash -c 'python a.py --mask_token M --keys 3'",
    ],
)
def test_other_arguments_are_kept(typed):
    assert without_secrets(shlex.split(typed)) == shlex.split(typed)


@pytest.mark.parametrize("override", ["args=[--api-key,%s]", "task.vary={args:[--api-key,%s]}"])
def test_a_sweeps_table_hides_them_too(override):
    assert as_typed(override % "S3CR3T") == override % "<hidden>"


def test_no_file_holds_the_secret_and_a_rerun_asks_for_it(capfd):
    write_script("import sys; assert sys.argv[2] == 'S3' + 'CR3T'")
    main(["entrypoint=train.py", "args=[--wandb-key,S3CR3T]"])
    run = latest("overflow_check")
    assert "Nothing was observed" in run.report["error"]
    assert not [path for path in run.path.rglob("*.*") if b"S3CR3T" in path.read_bytes()]
    capfd.readouterr()
    assert main(["--config-dir", str(run.path), "--config-name", "config"]) == 2
    assert "--wandb-key" in capfd.readouterr().err
    assert not Path("outputs/overflow_check/v002").exists()


@pytest.mark.usefixtures("warm")
def test_a_capsule_holds_no_secret_and_its_replay_gets_it_from_the_command():
    write_script("""
        import sys, torch
        class Model(torch.nn.Linear):
            def forward(self, x, config):
                assert config == {"url": "https://host/?token=S3" + "CR3T"}
                return super().forward(x)
        model = Model(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for shift in (9, 9, -9):
            (model(torch.ones(2), {"url": sys.argv[1]}) + shift).log().sum().backward()
            optimizer.step()
    """)
    command = ["--", "train.py", "https://host/?token=S3CR3T"]
    assert main(["task=guard", *command]) == 1
    folder = latest("guard").path
    assert not [path for path in folder.rglob("*.*") if b"S3CR3T" in path.read_bytes()]
    assert main([f"replay={folder}", *command]) == 1
    assert latest("overflow_check").findings[0].step == 2
