"""What several test files need."""

import runpy
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest.mock import patch

import probe_runner

ROOT = Path(__file__).parents[2]
CASES = ROOT / "tests" / "cases"
WORKLOADS = ROOT / "benchmarks" / "workloads"


def run_script(script, *args):
    """Run a script in this process, as `python script args` would."""
    with patch.object(sys, "argv", [str(script), *args]):
        return runpy.run_path(str(script), run_name="__main__")


def probed(task, work, options=None, **settings):
    """Run a function, or a script's path, under an in-process probe, and return the run."""
    with probe_runner.probe(task, options=options, **settings) as probe:
        work() if callable(work) else run_script(work)
    return probe.run


def cli(*words, **keywords):
    """Run the real command line in a new process."""
    command = [sys.executable, "-m", "probe_runner", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)


def write_script(text, name="train.py"):
    path = Path(name).absolute()
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def latest(task):
    return probe_runner.load_run(f"outputs/{task}/latest")
