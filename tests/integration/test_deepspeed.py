"""The real DeepSpeed on two CPU ranks. The script writes down DeepSpeed's own view of the run."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from support import cli, latest

pytestmark = pytest.mark.deepspeed

SCRIPT = Path(__file__).parent / "scripts" / "zero.py"
STAGES = [1, 2, 3]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def told():
    return json.loads(Path("told.json").read_text())


def probed_ranks(task, *words):
    result = cli(f"task={task}", "nproc=2", *words)
    assert result.returncode in (0, 1), result.stdout + result.stderr
    return latest(task)


@pytest.mark.parametrize("stage", [0, *STAGES])
def test_steps_skips_names_and_norms_are_deepspeeds_own(stage):
    run = probed_ranks("grad_probe", "--", SCRIPT, stage, 2)
    rows = run.records
    assert (run.findings, [each.state.steps for each in run.processes]) == ([], [5, 5])
    assert set(rows.loc[rows["skipped"], "step"]) == {2} and told()["skipped"] == 1
    assert set(rows["name"]) == {f"{at}.{kind}" for at in "024" for kind in ("weight", "bias")}
    if stage:
        whole = pd.read_csv(run.path / "whole_gradients.csv").query("step == 3")
        norms = dict(zip(whole["name"], whole["norm"], strict=True))
        assert norms == pytest.approx(told()["norms"][3], rel=1e-3)


@pytest.mark.parametrize("stage", STAGES)
def test_a_run_that_skips_every_step_fails(stage):
    run = probed_ranks("grad_probe", "--", SCRIPT, stage, *range(5))
    assert [(each.severity, each.kind) for each in run.findings] == [("high", "all_steps_skipped")]


@pytest.mark.parametrize("stage", STAGES)
def test_a_chosen_step_is_that_iteration_and_the_weights_keep_their_bits(stage):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, *loopback, SCRIPT, str(stage), "3"], check=True, capture_output=True)
    bare = told()["weights"]
    run = probed_ranks("tensor_check", "steps=[0,3]", "--", SCRIPT, stage, 3)
    assert told()["weights"] == bare
    assert {each.step for each in run.findings} == {3}
    assert (run.findings[0].rank, run.findings[0].file) == (0, str(SCRIPT))


@pytest.mark.parametrize("task", ["checkup", "guard"])
def test_the_tasks_that_rerun_calls_leave_zero_3s_hooks_alone(task):
    run = probed_ranks(task, "--", SCRIPT, 3, 2)
    assert [each for each in run.findings if each.severity in ("critical", "high")] == []
    assert told()["skipped"] == 1 and not any("replay raised" in each for each in run.notes)
