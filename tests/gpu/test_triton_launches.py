"""The script's own Triton kernels: on a real GPU if there is one, else under the interpreter."""

import math

import pytest
import torch
from torch import nn

from gpu.helpers import write_unseen
from support import probed

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered")


@pytest.fixture(autouse=True)
def triton_device(device):
    if device.type == "mps":
        pytest.skip("Triton does not compile for this device.")
    if not isinstance(log_kernel, triton.runtime.KernelInterface):
        pytest.skip("This older interpreter does not launch kernels as a GPU does.")


@triton.jit
def log_kernel(source, target, size: tl.constexpr):
    places = tl.arange(0, size)
    tl.store(target + places, tl.log(tl.load(source + places)))


def garbage_like(x):
    write_unseen(torch.zeros_like(x), math.nan)  # The next allocation gets this memory.
    return torch.empty_like(x)


def launched(x, out):
    log_kernel[(1,)](x, out, x.numel())
    return out


def by_rows(x):
    out = garbage_like(x)
    for row, target in zip(x, out, strict=True):
        launched(row, target)
    return out


class Log(torch.autograd.Function):
    forward = staticmethod(lambda context, x: launched(x, garbage_like(x)))


@torch.library.custom_op("tests::log_into", mutates_args=["out"])
def log_into(x: torch.Tensor, out: torch.Tensor) -> None:
    launched(x, out)


def through_an_op(x):
    log_into(x, out := garbage_like(x))
    return out


WAYS = {
    "into new memory": (lambda x: launched(x, garbage_like(x)), "log_kernel"),
    "into zeros": (lambda x: launched(x, torch.zeros_like(x)), "log_kernel"),
    "in place": (lambda x: launched(x, x), "log_kernel"),
    "by rows": (by_rows, "log_kernel"),
    "in a function": (lambda x: Log.apply(x), "Log"),
    "in an op": (through_an_op, "log_into"),
}


class Net(nn.Module):
    def __init__(self, log):
        super().__init__()
        self.log, self.last = log, nn.Linear(4, 1)

    def forward(self, x):
        return self.last(self.log(x + 0))


@pytest.mark.parametrize(
    ("task", "level", "way"),
    [
        *((task, "L1", way) for task in ("overflow_check", "tensor_check") for way in WAYS),
        ("guard", "L1", "into zeros"),
        ("tensor_check", "L2", "into zeros"),
        ("tensor_check", "L2", "in an op"),
    ],
)
def test_the_launch_that_makes_a_nan_is_named_and_no_healthy_one(device, task, level, way):
    log, op = WAYS[way]

    def train():
        net = Net(log).to(device)
        optimizer = torch.optim.SGD(net.parameters())
        for value in (2.0, -2.0):
            net(torch.full((2, 4), value, device=device)).sum().backward()
            optimizer.step()

    findings = probed(task, train, level=level).findings
    harmful = [(each.op, each.step) for each in findings if each.severity in ("critical", "high")]
    assert harmful[0] == (op, 1) and {step for _, step in harmful} == {1}
