"""The guard in front of the libraries that people train with, and on two real ranks."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import ROOT, WORKLOADS, cli, latest, probed, run_script, write_script

SCRIPTS = ROOT / "tests" / "integration" / "scripts"

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("warm")]


@pytest.mark.parametrize(("script", "op"), [("trainer", "log"), ("lit", "sqrt")])
def test_a_trainer_is_unchanged_by_replays_and_its_fault_is_found(script, op):
    main = runpy.run_path(str(SCRIPTS / f"{script}.py"))["main"]
    bare, weights = main(), {}
    healthy = probed("guard", lambda: weights.update(main()), {"verify_replay": True})
    assert [each.kind for each in healthy.findings] == ["replay_verified"]
    assert all(torch.equal(weights[name], tensor) for name, tensor in bare.items())
    run = probed("guard", lambda: main(faulty_step=2))
    assert (run.findings[0].kind, run.findings[0].step, run.findings[0].op) == ("origin", 2, op)
    replayed = probed("overflow_check", lambda: main(faulty_step=2), replay=run.path)
    if script == "trainer":  # Its model asks the trainer for the step, which is 0 in a replay.
        assert any("is not fixed" in note for note in replayed.notes)
    else:
        assert (replayed.findings[0].step, replayed.findings[0].op) == (2, op)


def test_a_lora_fine_tune_is_caught_and_its_fix_is_confirmed():
    script = Path(shutil.copy(WORKLOADS / "lora_trainer.py", "."))

    def work():
        run_script(script, "--bug", "--at", "3", "--eval-every", "2")

    run = probed("guard", work)
    found = run.findings[0]
    assert (found.op, found.step, found.details["same_loss"]) == ("div", 3, True)
    assert "mask.sum(1)" in found.details["source"]
    assert "Sample 1 of batch 1 (of 2 in the step)" in found.message
    assert probed("overflow_check", work, replay=run.path).findings[0].line == found.line
    script.write_text(script.read_text().replace("mask.sum(1)", "mask.sum(1).clamp(min=1)"))
    assert probed("overflow_check", work, replay=run.path).status == "clean"


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_one_ranks_fault_is_named_and_replayed(kind):
    command = ["nproc=2", "--", ROOT / "tests" / "integration" / "parallel.py"]
    command += ["--fault", "--kinds", kind]
    done = cli("task=guard", *command)
    run = latest("guard")
    [found] = [each for each in run.findings if each.reaches("medium")]
    assert done.returncode == 1, done.stderr
    assert (found.kind, found.rank, found.step, found.op) == ("origin", 1, 1, "pow")
    if kind == "fsdp":
        assert cli(f"replay={run.path}", *command).returncode == 1
        again = latest("overflow_check").findings[0]
        assert (again.rank, again.step, again.op) == (1, 1, "pow")


def test_ranks_keep_their_bits_through_replays():
    script = write_script(f"""
        import hashlib, runpy, torch, probe_runner
        train = runpy.run_path({str(ROOT / "tests" / "integration" / "parallel.py")!r})["train"]
        torch.distributed.init_process_group("gloo")
        for kind in ("ddp", "fsdp", "tp"):
            bare, guarded = hashlib.sha256(), hashlib.sha256()
            train(kind, False, bare)
            with probe_runner.probe("guard", options={{"verify_replay": True}}) as probe:
                train(kind, False, guarded)
            assert bare.digest() == guarded.digest(), kind
            found = probe.run.findings
            assert [each.kind for each in found] == ["replay_verified"], (kind, found)
    """)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    subprocess.run([*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", script], check=True)
