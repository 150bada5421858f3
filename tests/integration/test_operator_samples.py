"""torch's own samples of every operator, forward and backward, under each task.

Only samples whose inputs, results and gradients are all finite are used. Each is one step.
"""

import itertools
import warnings
from typing import NamedTuple

import pytest
import torch

import probe_runner
from probe_runner.observing import map_leaves, tensors_in, unobserved
from support import ROOT

pytestmark = pytest.mark.op_samples

SAMPLES_PER_OP = 6
RUNS = [
    ("overflow_check", "L1", {"max_findings": "unlimited", "stop": False}),
    ("tensor_check", "L1", {}),
    ("tensor_check", "L2", {}),
    ("free_benchmark", "L1", {}),
    ("grad_probe", "L1", {}),
    ("train_check", "L1", {}),
]
# free_benchmark is left out: an ill-conditioned sample is a true finding of its.
ALARMS_ON_NAN = ("overflow_check", "tensor_check")


class Sample(NamedTuple):
    op: object
    arguments: tuple
    bits: list


def copied(leaf):
    if not torch.is_tensor(leaf):
        return leaf
    with unobserved():
        copy = leaf.detach().clone()
    return copy.requires_grad_(leaf.requires_grad)


def compute(op, arguments):
    """The results, and the gradients of a sum of them with weights of both signs."""
    torch.manual_seed(0)
    first, args, kwargs = arguments = map_leaves(arguments, copied)
    results = tensors_in([op(first, *args, **kwargs)])
    inputs = [each for each in tensors_in(arguments) if each.requires_grad]
    roots = [each for each in results if each.requires_grad and each.layout is torch.strided]
    if roots and inputs:
        weights = [-torch.randn_like(each) for each in roots]
        results += tensors_in(torch.autograd.grad(roots, inputs, weights, allow_unused=True))
    return results


def dense(tensor):
    return tensor.detach().to_dense().resolve_conj().resolve_neg()


def bits(tensors):
    return [dense(each).numpy().tobytes() for each in tensors]


def usable(op, arguments):
    """The sample, if torch itself runs it, gives finite values, and gives the same ones twice."""
    try:
        results = compute(op, arguments)
        is_finite = all(dense(each).isfinite().all() for each in tensors_in([arguments, results]))
        sample = Sample(op, arguments, bits(results))
        return sample if is_finite and sample.bits == bits(compute(op, arguments)) else None
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None


@pytest.fixture(scope="module")
def samples():
    from torch.testing._internal.common_methods_invocations import op_db

    # LAPACK's least squares gives other bits from one run to the next, with or without a probe.
    ops = [op for op in op_db if not op.has_nondeterministic_output and op.name != "linalg.lstsq"]

    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op in ops:
            if op.supports_dtype(torch.float32, "cpu"):
                with_grad = op.supports_autograd
                for each in itertools.islice(
                    op.sample_inputs("cpu", torch.float32, with_grad), SAMPLES_PER_OP
                ):
                    found.append(usable(op, (each.input, each.args, each.kwargs)))
    found = [each for each in found if each is not None]
    assert len(found) > 2000
    return found


def documented():
    """The part of the manual that lists the ops whose bits change."""
    page = (ROOT / "docs" / "limits.md").read_text()
    return page.partition("## Where probing changes the bits")[2].partition("\n## ")[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("task", "level", "options"), RUNS)
def test_no_crash_no_alarm_and_no_unlisted_change_of_bits(samples, task, level, options):
    results = []
    with probe_runner.probe(task, level=level, step_on="manual", options=options) as probe:
        for sample in samples:
            results.append(compute(sample.op, sample.arguments))
            probe_runner.step()
    assert probe.run.status != "failed", probe.run.report["error"]
    changed = {s.op.name for s, got in zip(samples, results, strict=True) if bits(got) != s.bits}
    unlisted = sorted(name for name in changed if f"`{name}`" not in documented())
    alarms = [
        (samples[each.step].op.name, each.message)
        for each in probe.run.findings
        if each.reaches("high") and task in ALARMS_ON_NAN
    ]
    assert (unlisted, alarms) == ([], [])
