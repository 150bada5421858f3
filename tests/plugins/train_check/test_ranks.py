"""Two real ranks, under DDP and FSDP2."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import CASES, cli, latest

pytestmark = pytest.mark.usefixtures("warm")

TRUTH = json.loads((CASES / "loop" / "truth.json").read_text())
SCRIPT = Path(__file__).with_name("ranks.py")


@pytest.mark.parametrize("name", [name for name in TRUTH if "ddp" in name])
def test_a_script_gets_its_verdict(name):
    truth = TRUTH[name]
    is_bypassed = truth.get("kind") == "ddp_bypassed"  # grad_probe sees its replicas part.
    keys = ["task=checkup", "task.tasks=[grad_probe,train_check]"] * is_bypassed
    result = cli(*(keys or ["task=train_check"]), "--", CASES / "loop" / name)
    assert result.returncode == (0 if truth.get("healthy") else 1), result.stderr
    findings = latest("checkup" if keys else "train_check").findings
    assert [each.kind for each in findings] == ([] if truth.get("healthy") else [truth["kind"]])
    assert all(each.line in truth["lines"] and each.details["ranks"] == [0, 1] for each in findings)


def test_correct_use_raises_no_alarm_and_keeps_its_bits():
    bare = subprocess.run([sys.executable, SCRIPT, "fsdp", "ddp"], capture_output=True, text=True)
    probed = cli("task=train_check", "--", SCRIPT, "fsdp", "ddp")
    digests = [set(re.findall(r"digest \d \w{64}", each.stdout)) for each in (bare, probed)]
    assert len(digests[0]) == 2 and digests[0] == digests[1], probed.stderr
    run = latest("train_check")
    assert (run.status, run.notes) == ("clean", [])
    verdicts = run.table("rules").groupby("kind")["verdict"].last()
    assert set(verdicts[["future_leak", "batch_leak", "ddp_bypassed"]]) == {"passed"}


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_faults_are_found_under_a_wrapper(wrapper):
    assert cli("task=train_check", "--", SCRIPT, wrapper, "--faulty").returncode == 1
    findings = latest("train_check").findings
    assert [(each.severity, each.kind, each.module) for each in findings] == [
        ("high", "stale_gradients", None),
        ("high", "future_leak", "2"),
        ("high", "repeated_batches", None),
    ]
