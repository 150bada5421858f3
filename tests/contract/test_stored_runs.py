"""Runs of every released format must always open, whole. Never regenerate one: add a new folder."""

import json
import shutil
from pathlib import Path

import pytest

from probe_runner import load_run
from probe_runner.cli import main

FORMAT_1 = Path(__file__).parent / "stored_runs" / "format1"

# The first finding's kind, and the number of records.
EXPECTED = {
    "overflow_check": ("origin", 0),
    "tensor_check": ("inf", 40),
    "compare": ("introduced", 0),
    "grad_probe": ("no_gradient", 16),
    "free_benchmark": ("unstable", 52),
    "op_check": ("wrong_value", 0),
}


@pytest.mark.parametrize("task", EXPECTED)
def test_a_format_1_run_loads(task):
    run = load_run(FORMAT_1 / task)
    assert (run.task, run.status) == (task, "findings")
    assert (run.findings[0].kind, len(run.records)) == EXPECTED[task]
    assert run.environment["python"]
    stored = json.loads((run.path / "report.json").read_text())["findings"]
    stored = [{**each, "task": None} for each in stored]
    assert [vars(finding) for finding in run.findings] == stored


@pytest.mark.parametrize("task", ["overflow_check", "tensor_check", "grad_probe", "free_benchmark"])
def test_a_format_1_run_can_be_analysed_again(task):
    shutil.copytree(FORMAT_1 / task, "run")
    Path("run/report.json").unlink()
    assert main(["--report", "run"]) == 1
    assert load_run("run").findings[0].kind == EXPECTED[task][0]


@pytest.mark.parametrize("task", ["tensor_check", "grad_probe"])
def test_a_format_1_run_can_be_compared(task):
    sides = [f"task.{side}={FORMAT_1 / task}" for side in ("baseline", "candidate")]
    assert main(["task=compare", *sides]) == 0
