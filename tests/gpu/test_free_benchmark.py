"""free_benchmark and grad_probe measure on the device, with the kernels that every device has."""

import pytest
import torch
from torch import nn

from support import probed


def variance(device, size):
    x = (100 + torch.rand(size, 8, generator=torch.Generator().manual_seed(0))).to(device)
    return (x * x).mean(1) - x.mean(1).square()


def test_an_unstable_op_is_measured_without_copying_it_to_the_host(device, stand_in):
    with stand_in.counting() as counts:
        run = probed("free_benchmark", lambda: variance(device, 50_000))
    expected = probed("free_benchmark", lambda: variance("cpu", 50_000))
    (found,), (on_cpu,) = run.findings, expected.findings
    assert (found.op, found.details["bits_lost"]) == ("sub", on_cpu.details["bits_lost"])
    assert counts.bytes_to_host < 50_000


def test_a_device_without_float64_gives_the_same_findings(device, stand_in):
    def work():
        variance(device, 64)
        total = torch.full((2_000,), 256.0, dtype=torch.bfloat16, device=device)
        for _ in range(20):
            total += 1

    with stand_in.switched(no_float64=True):
        run = probed("free_benchmark", work)
    assert [each.kind for each in run.findings] == ["rounds_away", "unstable"]


def test_dot_is_never_given_a_whole_large_tensor(device, stand_in_kernel):
    """CUDA's refuses 2 ** 31 values, which is more than a test can hold."""
    lengths = []
    stand_in_kernel("dot", lambda a, b: lengths.append(len(a)) or (a * b).sum())
    probed("free_benchmark", lambda: torch.ones(5_000_000, device=device).sin())
    assert 0 < max(lengths) < 5_000_000


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_lost_updates_are_sampled_without_take(device, stand_in_kernel, layout):
    stand_in_kernel("take", lambda *_: pytest.fail("Apple's GPUs have no take."))

    def train(device):
        torch.manual_seed(0)
        layer = nn.Conv2d(8, 8, 3, bias=False).to(device, memory_format=layout)
        layer(torch.randn(1, 8, 3, 3).to(device)).sum().backward()
        torch.optim.SGD(layer.parameters(), 3e-9).step()

    runs = [probed("grad_probe", lambda at=at: train(at)) for at in (device, "cpu")]
    on_device, on_cpu = (run.records["update_lost"].item() for run in runs)
    assert 0 < on_device == on_cpu < 256
