"""The guard gives overflow_check's verdicts, and its capsules give them again."""

import json

import pytest

from support import CASES, probed

TRUTH = json.loads((CASES / "nonfinite" / "truth.json").read_text())
FAULTY = [case for case in TRUTH if case.startswith("faulty")]

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered")


def verdict(run):
    first = run.findings[0]
    return (
        first.kind,
        first.step,
        first.phase,
        first.module,
        first.details["cause"].partition(". ")[0].rstrip("."),
    )


@pytest.mark.parametrize("case", FAULTY)
def test_a_fault_gets_the_tracers_finding_and_so_does_its_replay(case):
    script, truth = CASES / "nonfinite" / case, TRUTH[case]
    run = probed("guard", script)
    [found] = [each for each in run.findings if each.reaches("high")]
    assert verdict(run) == verdict(probed("overflow_check", script))
    assert found.severity == "critical" and found.file == str(script)
    assert found.line in truth["lines"] and found.op.removeprefix("linalg_") in truth["ops"]
    if truth["phase"] == "optimizer":  # The update's inputs are gone.
        assert found.details["likely"] and "capsule" not in found.details
        return
    assert found.details["same_loss"] and found.details["path"]
    replayed = probed("overflow_check", script, replay=run.path)
    assert verdict(replayed) == verdict(run)
    assert (replayed.findings[0].line, replayed.findings[0].op) == (found.line, found.op)


@pytest.mark.parametrize("case", [case for case in TRUTH if case not in FAULTY])
def test_a_healthy_script_is_clean_and_needs_no_replay(case):
    run = probed("guard", CASES / "nonfinite" / case)
    assert (run.status, run.notes) == ("clean", [])
    assert not any(each.state.observed for each in run.members["overflow_check"].processes)


@pytest.mark.parametrize(
    ("case", "sample"),
    [
        ("numpy_nan_in_batch", 3),  # Clip 35, in batches of 8.
        ("batchnorm_running_var_overflow", 3),  # Clip 27.
        ("half_squared_sum_overflow", None),  # The sum of them all.
    ],
)
def test_the_sample_at_fault_is_named_only_if_there_is_one(case, sample):
    found = probed("guard", CASES / "nonfinite" / "faulty" / f"{case}.py").findings[0]
    assert found.details.get("sample") == sample
    assert (f"Sample {sample} of the batch" in found.message) == (sample is not None)
