"""Overrides, flags and refusals."""

import pytest

from support import write_script

TEXTS = [
    "1.10",
    "1e-3",
    "007",
    "true",
    "1_000",
    "+5",
    ".5",
    "NaN",
    "--lr=3",
    "~/a b",
    "数据 (1)",
    "it's",
]


def test_args_stay_as_typed(composed):
    words = [*TEXTS, "null", "a\\b", "{x}"]
    assert composed(f"args=[{','.join(words)}]")["args"] == words


@pytest.mark.parametrize("text", ["1.10", "007", "true", "a=b/数据 (1)", "~/x"])
def test_paths_patterns_and_text_options_stay_as_typed(composed, text):
    job = composed("task=offline", f"output_dir={text}", f"include={text}", f"task.text={text}")
    assert (job["output_dir"], job["include"], job["task"]["text"]) == (text, [text], text)


def test_hydras_quotes_escapes_and_interpolations_still_work(composed):
    job = composed("level=l2", r"""args=['a,b',"c'd",e\,f,${level},'']""", "seed=null")
    assert job["args"] == ["a,b", "c'd", "e,f", "l2", ""]
    assert (job["level"], job["seed"]) == ("L2", None)


def test_numbers_are_still_numbers(composed):
    job = composed("task=offline", "task.rate=1e-3", "seed=07", "steps=3", "deterministic=true")
    assert (job["task"]["rate"], job["seed"], job["steps"]) == (0.001, 7, [3])
    assert job["deterministic"] is True
    assert composed("task=offline", "task.anything=1e-3")["task"]["anything"] == 0.001


@pytest.mark.parametrize("word", ["task.rename={a.b:c,h.1:1.10}", "+task.rename={a.b:c,h.1:1.10}"])
def test_a_mapping_takes_new_keys(composed, word):
    assert composed("task=compare", word)["task"]["rename"] == {"a.b": "c", "h.1": "1.10"}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["levl=L1"], "Did you mean level?"),
        (["+typo=1"], "typo is not a key"),
        (["++typo=1"], "typo is not a key"),
        (["task=offline", "task.rat=1"], "Did you mean task.rate?"),
        (["task=tensr_check"], "Did you mean tensor_check?"),
        (["task=broken"], "toy_missing"),
        (["level=L7"], "L0, L1, L2, mix"),
        (["level=L0,L1"], "Add -m"),
        (["steps=[5-2]"], "runs backwards"),
        (["steps=[0,", "1]"], "key=value"),
        (["steps=[0,"], "not closed"),
        (["seed=x"], "seed"),
        (["a b=1"], "Cannot read"),
        (["args=" + "[" * 500 + "]" * 500], "limit of 16"),
        (["output_dir=${nowhere}"], "nowhere"),
        (["args=[???]"], "missing value"),
        (["task=compare", "task.rename={1.10:a}"], "preset file"),
        (["task=offline", "output_dir=" + "a" * 300], "too long"),
        (["train.py"], "after --"),
        (["--lr", "3"], "after --"),
        (["--"], "Nothing follows"),
        (["entrypoint=train.py", "--", "train.py"], "Leave one out"),
        (["--", "missing.py"], "missing.py does not exist"),
        (["--", "python", "-u", "missing.py"], "missing.py does not exist"),
        (["--", "python", "-m", "missing"], "'missing' is no script"),
        (["--", "torchrun", "--nproc-per-node", "2", "missing.py"], "missing.py does not exist"),
        (["--", "no-such-command"], "no-such-command"),
        (["entrypoint=torch.nowhere:main"], "torch.nowhere"),
        (["entrypoint=train.py:mian"], "no function mian"),
        (["nproc=2", "--", "torchrun", "train.py"], "Keep one"),
        (["demo=healthy", "--", "train.py"], "a script is named"),
        (["task=offline", "--", "train.py"], "runs no script"),
        (["task=offline", "task.act=refuse"], "Told to refuse"),
        (["output_dir=train.py/out"], "not a folder"),
        (["cluster=slrum"], "Did you mean slurm?"),
        (["--report", "nowhere"], "not a run"),
        (["--config-dir", "nowhere"], "not a folder"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(refused, words, said):
    write_script("def main(): pass")
    assert said in refused(*words)
