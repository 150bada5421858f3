"""op_check's verdicts on a device, and on one that lacks float64."""

import torch
import torch.nn.functional as F
from torch import nn

from probe_op_check.cases import generate
from probe_op_check.options import Options
from probe_op_check.suite import Suite, Tensor
from probe_op_check.worker import judge
from probe_op_check.worker.inputs import Inputs
from probe_op_check.worker.load import Subject, operators_of


def outcomes(device, candidate, reference, dtypes=("float32",)):
    """Each case of a few, with its outcome."""
    suite = Suite(candidate=candidate, reference=reference, inputs={"x": Tensor("B 4")})
    options = Options(dtypes=list(dtypes))
    subject = Subject("op", None, suite, *operators_of(suite, 0), options, device, 0, lambda *_: 0)
    cases = {str(case): case for _, case in generate.unsharded_cases(suite, options, 0)}
    inputs = (Inputs.make(subject, case) for case in cases.values())
    return [(each.case, judge.check(each)) for each in inputs if 0 < each.elements < 100]


def dropout(x):
    return F.dropout(x, 0.5)


def test_random_numbers_of_the_device_skip_the_cases_that_the_cpus_do(device):
    ours, cpus = (outcomes(on, dropout, dropout) for on in (device, torch.device("cpu")))
    assert [each.status for _, each in ours] == [each.status for _, each in cpus]
    assert {each.status for _, each in ours} == {"pass", "skip"}


def test_without_float64_the_truth_comes_from_the_cpu(device, stand_in):
    layer = nn.LayerNorm(4)
    with stand_in.switched(no_float64=True):
        right = outcomes(device, layer, layer) + outcomes(device, torch.tanh, None)
        wrong = outcomes(device, nn.LayerNorm(4, eps=0.1), layer)
    assert {each.status for _, each in right} == {"pass"}
    assert "wrong_value" in {each.kind for _, each in wrong}


def test_without_float64_what_cannot_be_judged_is_skipped_and_not_failed(device, stand_in):
    with stand_in.switched(no_float64=True):
        found = outcomes(device, torch.tanh, None, ["float64"]) + outcomes(device, dropout, None)
    assert {each.status for _, each in found} == {"skip"}
