"""What a GPU's kernels do and a CPU's do not."""

import math
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gpu.helpers import read_unseen, write_unseen
from probe_runner import probe
from probe_runner.observing import unobserved
from support import probed


def check(work, **options):
    return probed("overflow_check", work, options)


def verdicts(run):
    return [(each.severity, each.kind, each.op) for each in run.findings]


def raw_log(x):
    out = torch.empty_like(x)
    with unobserved():
        write_unseen(out, read_unseen(x).log())
    return out


class RawLog(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return raw_log(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Net(nn.Module):
    def __init__(self, log, garbage):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 1)
        self.log, self.garbage = log, garbage

    def forward(self, x):
        hidden = self.first(x)
        torch.full_like(hidden, self.garbage)  # The next allocation gets this memory.
        return self.last(self.log(hidden))


@pytest.mark.parametrize("garbage", [0.0, -math.inf, math.nan])
@pytest.mark.parametrize(
    ("log", "op", "training"),
    [
        (lambda x: RawLog.apply(x), "RawLog", True),
        (lambda x: RawLog.apply(x), "RawLog", False),
        (raw_log, "empty_like", False),
    ],
)
def test_a_kernel_that_fills_reused_memory_is_the_origin(device, garbage, log, op, training):
    def work():
        with torch.set_grad_enabled(training):
            result = Net(log, garbage).to(device)(torch.randn(4, 8).to(device))
        if training:
            result.sum().backward()

    run = check(work)
    assert verdicts(run) == [("critical", "origin", op)]
    assert run.findings[0].phase == "forward" and "address" in run.findings[0].details["cause"]


def test_garbage_that_a_kernel_overwrites_raises_no_alarm(device):
    net = Net(lambda hidden: RawLog.apply(hidden.abs() + 1), math.nan).to(device)
    assert verdicts(check(lambda: net(torch.randn(4, 8).to(device)).sum().backward())) == []


@pytest.mark.parametrize("waits_at_once", [True, False])
def test_a_device_side_assert_is_the_scripts_crash(
    device, stand_in, stand_in_kernel, waits_at_once
):
    def trip_the_assert(dtype):
        def kernel(x, *_):
            stand_in.failed = True
            return torch.empty((), dtype=dtype, device=x.device)

        return kernel

    stand_in_kernel("binary_cross_entropy", trip_the_assert(torch.float32))
    stand_in_kernel("multinomial", trip_the_assert(torch.int64))
    with pytest.raises(torch.AcceleratorError), probe() as running:
        shares = torch.full((4,), -1.0).to(device).log().sigmoid()
        if waits_at_once:
            F.binary_cross_entropy(shares, torch.ones(4).to(device)).item()
        torch.multinomial(shares, 1).float().exp().item()
    assert verdicts(running.run) == [("critical", "origin", "log")]
    assert running.run.all_processes[0].state.status == "raised"


def attend(q, k, v, *_, **__):
    """As CUDA's memory-efficient kernel, which pads its log-sums with Inf."""
    scores = q @ k.mT
    padded = F.pad(scores.logsumexp(-1), (0, -q.shape[2] % 32), value=math.inf)
    return scores.softmax(-1) @ v, padded, *torch.empty(2, dtype=torch.long)


ATTENTION = "_scaled_dot_product_efficient_attention"


@pytest.mark.parametrize(
    ("keep", "gain", "origins"),
    [(1, 1, []), (0, 1, ["sqrt"]), (1, math.inf, [ATTENTION.strip("_")])],
)
def test_the_padding_of_attentions_log_sums_is_never_blamed(
    device, stand_in_kernel, keep, gain, origins
):
    stand_in_kernel(ATTENTION, attend)
    stand_in_kernel(
        f"{ATTENTION}_backward", lambda x, *_, **__: (x.abs() * gain, x + 0, x + 0, None)
    )

    def work():
        layer = nn.Linear(8, 8).to(device)
        optimizer = torch.optim.SGD(layer.parameters())
        hidden = layer(torch.randn(2, 1, 20, 8).to(device))
        result = getattr(torch.ops.aten, ATTENTION)(hidden, hidden, hidden, None, True)[0]
        (result * keep).abs().sqrt().mean().backward()
        optimizer.step()

    assert [each.op for each in check(work, max_findings="unlimited").findings] == origins


def train_on(values):
    (values.float() * torch.ones((), device=values.device, requires_grad=True)).sum().backward()


def test_a_slice_at_a_dead_tensors_address_is_screened(device):
    def work():
        ramp = torch.rand(2, 1 << 16).half().to(device)
        dead = [ramp[0] * 1e-3 for _ in range(2)]
        dead.clear()
        train_on((ramp * 6e4)[1] * 2)

    first = check(work).findings[0]
    assert (first.kind, first.op, first.phase) == ("origin", "mul", "forward")


def test_an_overflow_of_float32_is_found_on_a_device_without_float64(device, stand_in):
    with stand_in.switched(no_float64=True):
        run = check(lambda: train_on(torch.full((4,), 1e30).to(device) * 1e30))
    assert verdicts(run)[0] == ("critical", "origin", "mul")


@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: torch.zeros(4).copy_(x, non_blocking=True),
    ],
)
def test_a_copy_to_the_host_is_not_read_before_it_arrives(device, copy):
    assert verdicts(check(lambda: copy(torch.ones(4).to(device)))) == []


def test_a_reproducer_keeps_each_inputs_strides_and_kind_of_device(device):
    def work():
        train_on(torch.arange(6.0).view(2, 3).to(device).t()[1:] / torch.tensor(0.0))

    inputs = runpy.run_path(check(work).findings[0].details["repro"])["inputs"].values()
    assert [(each.device.type, each.stride()) for each in inputs] == [
        (device.type, (1, 3)),
        ("cpu", ()),
    ]
    assert next(iter(inputs)).tolist() == [[1, 4], [2, 5]]
