"""tensor_check on a device: kernels that it cannot see, and values that arrive late or never."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gpu.helpers import read_unseen, write_unseen
from probe_runner import ProbeAbort, probe
from probe_runner.observing import unobserved
from support import probed


def raw_log(x):
    out = torch.empty_like(x)
    with unobserved():
        write_unseen(out, read_unseen(x).log())
    return out


class RawLog(torch.autograd.Function):
    forward = staticmethod(lambda context, x: raw_log(x))


@pytest.mark.parametrize(
    ("kernel", "op"),
    [
        (lambda x: RawLog.apply(x), "RawLog"),
        (raw_log, "tanh"),
        (lambda x: raw_log(x).clone(), "clone"),
    ],
)
def test_what_a_kernel_writes_through_an_address_is_read(device, kernel, op):
    def work():
        # Memory that is used again must not hold this very result from the last case.
        kernel(torch.tensor([float(len(op)), -1, -2], device=device)).tanh()

    run = probed("tensor_check", work)
    assert [(each.op, each.details["made_here"]) for each in run.findings] == [(op, op == "RawLog")]
    assert run.records.query("op == 'tanh'")["num_nan"].tolist() == [2, 2]


def test_memory_that_nothing_wrote_is_not_judged(device, stand_in):
    def work():
        x = torch.ones(1, 2, 2, device=device)
        write_unseen(torch.zeros_like(x), math.nan)
        garbage = torch.empty_like(x)
        with unobserved():
            assert read_unseen(garbage).isnan().all()
        torch.baddbmm(garbage.clone(), x, x, beta=0)

    run = probed("tensor_check", work)
    rows = run.records.query("op == 'baddbmm' and slot == 'input.0'")
    assert (run.findings, rows["uninitialized"].tolist(), rows["hash"].tolist()) == (
        [],
        [True],
        [""],
    )


def test_a_non_blocking_copy_is_read_once_it_has_arrived(device):
    def work():
        x = torch.ones(4, device=device)
        x.to("cpu", non_blocking=True)
        torch.zeros(4).copy_(x, True)

    for level in ("L1", "L2"):
        run = probed("tensor_check", work, level=level)
        copies = run.records.query("op.str.contains('to|copy') and slot == 'output.0'")
        assert (run.findings, copies["norm"].tolist()) == ([], [2, 2])


@pytest.mark.parametrize("mode", ["all", "abort"])
def test_attentions_padding_and_unused_seeds_are_not_judged(device, stand_in_kernel, mode):
    def attend(q, k, v, *args, **keywords):
        scores = q @ k.mT
        padded = F.pad(scores.logsumexp(-1), (0, -q.shape[2] % 32), value=math.inf)
        return scores.softmax(-1) @ v, padded, *(torch.empty((), dtype=torch.long) for _ in "ab")

    name = "_scaled_dot_product_efficient_attention"
    stand_in_kernel(name, attend)
    stand_in_kernel(f"{name}_backward", lambda gradient, *args, **_: (*[gradient * 1] * 3, None))

    def work():
        q = torch.ones(1, 1, 20, 8, device=device, requires_grad=True)
        getattr(torch.ops.aten, name)(q, q, q, None, True)[0].sum().backward()

    run = probed("tensor_check", work, {"mode": mode}, level="L2")
    assert run.findings == []
    if mode == "all":
        assert not run.records.query("dtype == 'int64' and not uninitialized").size


@pytest.mark.parametrize(("mode", "kind"), [("all", "device_error"), ("abort", "nan")])
def test_a_device_side_assert_is_a_finding(device, stand_in, stand_in_kernel, mode, kind):
    def asserting(x, *args):
        stand_in.failed = bool(read_unseen(x).isnan().any())
        return x.new_empty(())

    stand_in_kernel("binary_cross_entropy", asserting)
    x = -torch.ones(4).to(device)
    probing = probe("tensor_check", options={"mode": mode})
    with contextlib.suppress(torch.AcceleratorError, ProbeAbort), probing:
        F.binary_cross_entropy(nn.Sigmoid()(x.log()), -x).item()
    first = probing.run.findings[0]
    assert (first.kind, first.severity) == (kind, "high")
    assert first.op == ("log" if mode == "abort" else "binary_cross_entropy")
