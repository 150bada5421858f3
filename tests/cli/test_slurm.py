"""The preset and the sbatch examples on a real Slurm. Each test starts its own."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from probe_runner import load_run
from support import ROOT, write_script

pytestmark = pytest.mark.slurm

UNTIL_READY = "until [ -e ready ]; do sleep 0.5; done"
UNTIL_EMPTY = 'while [ -n "$(squeue --noheader)" ]; do sleep 1; done'
FIRST_ATTEMPT_WAITS = """
    import os, pathlib, time, torch
    torch.nn.Linear(2, 2)(torch.ones(2))
    if "SLURM_RESTART_COUNT" not in os.environ:
        pathlib.Path("ready").touch()
        time.sleep(600)
"""


def on_slurm(commands):
    shutil.copytree(ROOT / "examples", "examples")
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    command = [ROOT / "scripts/with_slurm.sh", "timeout", "400", "bash", "-ec", commands]
    return subprocess.run(command, env={**os.environ, "PATH": path}).returncode


def runs():
    return [load_run(path) for path in sorted(Path("outputs/overflow_check").glob("v*"))]


def statuses():
    with open("outputs/sweeps/latest/summary.csv", newline="") as file:
        return [row["status"] for row in csv.DictReader(file)]


def test_one_job():
    assert on_slurm("sbatch --wait examples/slurm/one_job.sbatch") == 0
    (run,) = runs()
    assert run.status == "clean" and "SLURM_JOB_ID" in run.environment["variables"]


def test_an_array():
    assert on_slurm("sbatch --wait examples/slurm/array.sbatch") == 0
    assert sorted(run.settings.seed for run in runs()) == [0, 1, 2]


def test_the_multi_node_script_with_two_agents_on_the_one_node():
    words = "--nodes=1 --ntasks-per-node=2 examples/slurm/multi_node.sbatch"
    assert on_slurm(f"sbatch --wait {words}") == 0
    (run,) = runs()
    assert (run.status, run.ranks) == ("clean", [0, 1])


def test_parents_that_srun_starts_as_ranks():
    ranks = "RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
    script = f"{ranks} python examples/slurm/train_ddp.py"
    assert on_slurm(f"srun --ntasks=2 probe-runner -- sh -c '{script}'") == 0
    (run,) = runs()
    assert (run.status, run.ranks) == ("clean", [0, 1])


def test_a_requeued_job_overwrites_nothing():
    write_script(FIRST_ATTEMPT_WAITS)
    submit = "sbatch examples/slurm/one_job.sbatch train.py"
    # Slurm holds a requeued job for two minutes unless it is told otherwise.
    release = "until scontrol update job=1 starttime=now; do sleep 1; done"
    pending = "until [ $(squeue --noheader --format=%t) = PD ]; do sleep 1; done"
    steps = [submit, UNTIL_READY, "scontrol requeue 1", pending, release, UNTIL_EMPTY]
    assert on_slurm("\n".join(steps)) == 0
    assert [run.report["status"] for run in runs()] == ["interrupted", "clean"]
    assert runs()[0].processes[0].state.status == "interrupted"


@pytest.mark.parametrize(("start", "whom"), [("srun", ""), ("exec", "--batch"), ("exec", "--full")])
def test_a_warning_reaches_the_script_once(start, whom):
    write_script("""
        import pathlib, signal, time, torch
        warnings = []
        signal.signal(signal.SIGUSR1, lambda *_: warnings.append(True))
        torch.nn.Linear(2, 2)(torch.ones(2))
        pathlib.Path("ready").touch()
        while not warnings:
            time.sleep(0.1)
        time.sleep(2)
        assert len(warnings) == 1
    """)
    submit = f"sbatch --wrap '{start} probe-runner -- train.py'"
    steps = [submit, UNTIL_READY, f"scancel --signal=USR1 {whom} 1", UNTIL_EMPTY]
    assert on_slurm("\n".join(steps)) == 0
    assert [run.status for run in runs()] == ["clean"]


def test_the_preset():
    assert on_slurm("probe-runner -m cluster=slurm level=L0,L1 -- examples/train.py") == 0
    assert statuses() == ["clean", "clean"]
    assert all("SLURM_JOB_ID" in run.environment["variables"] for run in runs())


def test_the_presets_warning_of_the_time_limit():
    write_script(FIRST_ATTEMPT_WAITS)
    limit = "hydra.launcher.timeout_min=2 hydra.launcher.signal_delay_s=50"
    assert on_slurm(f"probe-runner cluster=slurm {limit} -- train.py") == 3
    assert statuses() == ["interrupted"]
    (run,) = runs()
    assert "SIGUSR2" in run.report["error"] and run.processes[0].state.status == "interrupted"


def test_ending_a_sweep_cancels_its_jobs():
    write_script(FIRST_ATTEMPT_WAITS)
    sweep = "probe-runner -m cluster=slurm hydra.launcher.array_parallelism=1 seed=0,1 -- train.py"
    assert on_slurm(f"{sweep} &\n{UNTIL_READY}\nkill $!\nwait $! || {UNTIL_EMPTY}") == 0
    assert statuses() == ["interrupted", "not started"]
