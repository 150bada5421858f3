"""Whole scripts with known verdicts. Those with ranks are in test_ranks.py."""

import json

import pytest
import torch

from support import CASES, probed, run_script

TRUTH = json.loads((CASES / "loop" / "truth.json").read_text())
ONE_PROCESS = [name for name in TRUTH if "ddp" not in name]


@pytest.mark.parametrize("name", ONE_PROCESS)
def test_a_script_gets_its_verdict_and_keeps_its_bits(name, capsys):
    def outcome():
        model = run_script(CASES / "loop" / name).get("model", torch.nn.Module())
        weights = {key: value.tolist() for key, value in model.state_dict().items()}
        return capsys.readouterr().out, weights, torch.get_rng_state().tolist()

    outcomes, truth = [outcome()], TRUTH[name]
    run = probed("train_check", lambda: outcomes.append(outcome()))
    assert outcomes[0] == outcomes[1]
    assert run.notes == []
    if truth.get("healthy"):
        expected = ["medium"] if "linear_probe" in name else []
        assert [each.severity for each in run.findings] == expected
    else:
        (finding,) = run.findings
        assert (finding.kind, finding.severity) == (truth["kind"], truth["severity"])
        assert finding.line in truth["lines"]
        assert finding.module in truth["modules"] or not truth["modules"]
        assert finding.details["remedy"]


@pytest.mark.parametrize("name", ["faulty/flower_finetune.py", "healthy/linear_probe.py"])
def test_in_a_checkup_what_grad_probe_sees_too_is_one_finding(name):
    run = probed("checkup", CASES / "loop" / name, {"tasks": ["grad_probe", "train_check"]})
    (finding,) = run.findings
    assert (finding.task, finding.kind) == ("train_check", "parameter_not_optimized")
    assert "never_updated" in [each["kind"] for each in finding.details["also_found"]]
