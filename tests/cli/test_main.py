"""The flags, and what the command loads and leaves behind."""

import subprocess
import sys
from pathlib import Path

import pytest

from probe_runner.cli import main
from probe_runner.cli.help import _MEANINGS
from probe_runner.compose.keys import common_defaults


def test_help_and_refusals_import_nothing_heavy():
    code = """if True:
        import sys
        from probe_runner.cli import main
        for words in ["--help"], ["levl=1"], ["-m", "level=L0,L9"], ["--", "torch.nowhere"]:
            main(words)
        sys.exit(" ".join({"torch", "pandas", "pyarrow"} & set(sys.modules)) or 0)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_help_lists_every_task_and_key_and_names_a_broken_plugin(capfd):
    assert main(["--help"]) == 0
    text = capfd.readouterr().out
    assert all(
        word in text for word in ["overflow_check", "task.rate=0.5", "toy_missing", "level=L1"]
    )
    assert set(_MEANINGS) == set(common_defaults())


def test_version(capfd):
    assert main(["--version"]) == 0
    assert capfd.readouterr().out.startswith("probe-runner 0.")


def test_a_job_leaves_only_its_version():
    assert main(["task=offline"]) == 0
    assert [path.name for path in Path().iterdir()] == ["outputs"]
    assert sorted(str(path) for path in Path("outputs").glob("*/*")) == [
        "outputs/offline/latest",
        "outputs/offline/v001",
    ]


@pytest.mark.parametrize(
    "flag",
    [
        "--hydra-help",
        "--info",
        "--package",
        "--run",
        "--shell-completion",
        "--experimental-rerun",
        "-i",
        "-p",
        "-r",
        "-sc",
    ],
)
def test_hydras_other_flags_are_refused(refused, flag):
    assert f"{flag} is not a flag" in refused(flag)
