import contextlib
import json
import re

import pytest
import torch

import probe_runner
from support import CASES, run_script

TRUTH = json.loads((CASES / "nonfinite" / "truth.json").read_text())
LEVELS = ["L0", "L1", "L2", "mix"]
CAUSES = {
    "focal_loss": "log of zero",
    "mha_fully": "fully masked row",
    "half_squared": "fp16 overflow",
    "ffn_inf": "fp16 overflow",
    "cross_entropy": "ignored",
    "acos": "outside its domain",
    "causal_decoy": "empty tensor",
    "siamese": "infinite at zero",
    "checkpointed": "infinite at zero",
    "pow_inf": "infinite at zero",
    "where_unselected": "divides by zero",
    "eigh": "repeated",
    "custom_function": "float32 overflow",
    "adam_eps": "eps is lost",
    "numpy_nan": "already bad",
    "batchnorm": "float32 overflow",
}


def run_case(case, level):
    with contextlib.ExitStack() as undo:
        undo.callback(torch.use_deterministic_algorithms, False)
        with probe_runner.probe("overflow_check", level=level) as probe:
            run_script(CASES / "nonfinite" / case)
    return probe.run


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("case", [case for case in TRUTH if case.startswith("faulty")])
def test_first_finding_is_the_origin(case, level):
    truth, run = TRUTH[case], run_case(case, level)
    first = run.findings[0]
    assert (first.severity, first.kind) == ("critical", "origin")
    assert (first.phase, first.step) == (truth["phase"], truth["step"])
    assert first.file.endswith(case) and first.line in truth["lines"]
    assert first.op.removeprefix("linalg_") in truth["ops"]
    assert first.module == truth["module"]
    cause = next(text for prefix, text in CAUSES.items() if case.startswith(f"faulty/{prefix}"))
    assert cause in first.details["cause"]
    assert [each.severity for each in run.findings].count("critical") == 1
    if truth["module"]:
        shape = {
            "L0": rf"Module\.{truth['module']}\.\w+\.{first.phase}\.0",
            "L2": rf"Aten\.\w+\.\d+\.{first.phase}",
        }.get(level, rf"(Torch|Tensor|Functional|Autograd)\.\w+\.\d+\.{first.phase}")
        assert re.fullmatch(shape, first.name)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("case", [case for case in TRUTH if case.startswith("healthy")])
def test_healthy_script_raises_no_alarm(case, level):
    run = run_case(case, level)
    loud = [(each.kind, each.op) for each in run.findings if each.severity != "info"]
    assert loud == ([("absorbed", "softmax")] if "nan_to_num" in case else [])
