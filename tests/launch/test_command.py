"""The forms of an entrypoint, and the arguments that reach it."""

import json
import os
from pathlib import Path

import pytest

from probe_runner.cli import main
from support import latest, write_script

# The scripts here import no torch, to be quick. Their jobs exit 3, having observed nothing.
ECHO = """
    import json, sys
    def main():
        with open("seen.json", "w") as file:
            json.dump([__name__, sys.argv[1:]], file)
    if __name__ == "__main__":
        main()
"""
ODD_WORDS = ["a,b", "x=1.10", "${HOME}", "two words", "'\"", "--", "-m", "--help", ""]


def seen():
    return json.loads(Path("seen.json").read_text())


@pytest.mark.parametrize(
    ("entrypoint", "name"),
    [
        ("pkg/echo.py", "__main__"),
        ("pkg.echo", "__main__"),
        ("pkg.echo:main", "pkg.echo"),
        ("pkg/echo.py:main", "echo"),
    ],
)
def test_entrypoint_forms(entrypoint, name):
    Path("pkg").mkdir()
    write_script(ECHO, "pkg/echo.py")
    main(["task=stopper", f"entrypoint={entrypoint}", "args=[--v,1.10]"])
    assert seen() == [name, ["--v", "1.10"]]


@pytest.mark.parametrize(
    "command", [["train.py"], ["train:main"], ["python", "train.py"], ["env", "python", "train.py"]]
)
def test_words_after_the_dashes_are_literal_and_need_no_activated_environment(command, monkeypatch):
    write_script(ECHO)
    monkeypatch.setenv("PATH", os.defpath)
    main(["task=stopper", "--", *command, *ODD_WORDS])
    assert seen()[1] == ODD_WORDS
    assert "Nothing was observed" in latest("stopper").report["error"]


def test_a_function_that_uses_hydra_finds_its_own_config(capfd):
    Path("conf").mkdir()
    Path("conf/config.yaml").write_text("lr: 1\nname: ${oc.env:NAME}")
    write_script("""
        import hydra
        @hydra.main(config_path="conf", config_name="config", version_base=None)
        def main(config):
            print(config.name, config.lr)
    """)
    main(["task=stopper", "+hydra.job.env_set.NAME=own", "--", "train.py:main", "lr=2"])
    assert "own 2" in capfd.readouterr().out
