"""Runs of every released format must always open, whole. Never regenerate one: add a new folder."""

import json
import shutil
from pathlib import Path

import pytest

from probe_runner import load_run
from probe_runner.cli import main

FORMAT_1 = Path(__file__).parent / "stored_runs" / "format1"

# Each run has one finding: its severity, kind, step, phase, op, module and line.
FINDINGS = {
    "overflow_check": ("critical", "origin", 3, "forward", "div", None, 25),
    "tensor_check": ("high", "inf", 3, "backward", "Linear", "used", 15),
    "compare": ("high", "introduced", 3, "backward", "Net", "", 25),
    "grad_probe": ("high", "no_gradient", 0, "backward", None, "unused", None),
    "free_benchmark": ("high", "unstable", 0, "forward", "sub", "", 15),
    "op_check": ("high", "wrong_value", None, "forward", "triple", None, 5),
}
MESSAGES = {
    "overflow_check": "div made -Inf, and it reached the loss.",
    "tensor_check": "Linear was given +Inf: 4 of 4 values of input.0 (100%).",
    "grad_probe": "unused.weight, unused.bias got no gradient in all 4 observed steps.",
    "free_benchmark": "sub loses 19.5 of float32's 24 bits.",
}
RECORDS = {"tensor_check": 40, "grad_probe": 16, "free_benchmark": 52}


def findings(run):
    keys = ("severity", "kind", "step", "phase", "op", "module", "line")
    return [tuple(finding[key] for key in keys) for finding in run.findings]


@pytest.mark.parametrize("task", FINDINGS)
def test_a_format_1_run_loads(task):
    run = load_run(FORMAT_1 / task)
    assert (run.task, run.status, run.findings[0].task) == (task, "findings", task)
    assert findings(run) == [FINDINGS[task]]
    assert len(run.records) == RECORDS.get(task, 0)
    assert run.environment["python"] == "3.11.7"


def test_format_1_records_keep_their_values():
    row = load_run(FORMAT_1 / "tensor_check").records.iloc[0]
    assert (row["name"], row.slot, row.hash, list(row["shape"])) == (
        "Module.used.Linear.forward.0",
        "input.0",
        "d24fd54e12087d60",
        [4, 8],
    )
    assert row.norm == pytest.approx(5.1910756)


@pytest.mark.parametrize("task", MESSAGES)
def test_a_format_1_run_can_be_analysed_again(task):
    shutil.copytree(FORMAT_1 / task, "run")
    Path("run/report.json").unlink()
    assert main(["--report", "run"]) == 1
    run = load_run("run")
    # A module that was never called now gets the line that called its model.
    expected = (*FINDINGS[task][:-1], 25) if task == "grad_probe" else FINDINGS[task]
    assert (findings(run), run.findings[0].message) == ([expected], MESSAGES[task])


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def test_fields_that_another_version_added_or_dropped_are_tolerated():
    folder = Path(shutil.copytree(FORMAT_1 / "overflow_check", "run"))
    for name, part, dropped in [
        ("job.json", lambda job: job["settings"], "stack_depth"),
        ("job.json", lambda job: job["options"], "jump_threshold"),
        ("ending.json", lambda ending: ending, "notes"),
        ("rank0/state.json", lambda state: state, "unmatched"),
        ("rank0/findings.json", lambda found: found[0], "name"),
        ("report.json", lambda report: report, "notes"),
    ]:
        edit(folder / name, lambda stored, part=part: part(stored).update(from_the_future=1))
        edit(folder / name, lambda stored, part=part, key=dropped: part(stored).pop(key))
    assert (findings(load_run(folder)), load_run(folder).notes) == (
        [FINDINGS["overflow_check"]],
        [],
    )
    assert main(["--report", "run"]) == 1
    assert findings(load_run(folder)) == [FINDINGS["overflow_check"]]


def test_a_format_1_recording_can_be_compared():
    """The run holds an Inf, which must be read as the same on both sides."""
    sides = [f"task.{side}={FORMAT_1 / 'tensor_check'}" for side in ("baseline", "candidate")]
    assert main(["task=compare", *sides]) == 0
    assert "40 identical" in load_run("outputs/compare/latest").report["summary"]


def test_format_1_gradients_can_be_compared():
    sides = [f"task.{side}={FORMAT_1 / 'grad_probe'}" for side in ("baseline", "candidate")]
    assert main(["task=compare", *sides]) == 0
