"""A backward on the device's own thread, and a device that cannot be read."""

import contextlib
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpu.helpers import read_unseen
from probe_runner import probe
from support import probed
from support.recorder import observed_by


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        hidden = Halve.apply(self.linear(x)).abs()
        hidden[0].mul_(2)
        turned = hidden.t()
        return x + turned.sqrt().t()


def train(device, reentrant=None, penalty=False):
    torch.manual_seed(0)
    blocks = nn.ModuleList([Block(), Block()]).to(device)
    optimizer = torch.optim.SGD(blocks.parameters(), lr=0.01)
    for _ in range(3):
        x = hidden = torch.randn(4, 8).to(device).requires_grad_()
        for block in blocks:
            plain = reentrant is None
            hidden = block(hidden) if plain else checkpoint(block, hidden, use_reentrant=reentrant)
        loss = hidden.tanh().square().mean()
        if penalty:
            (slope,) = torch.autograd.grad(loss, x, create_graph=True)
            loss = loss + slope.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return [each.tolist() for each in blocks.parameters()]


def backward_places(device, **how):
    """How often each backward kernel ran at each place, and the weights at the end."""
    places, weights = Counter(), []

    def note(call):
        # Where two gradients are added depends on the order of the nodes, which the thread changes.
        if call.phase == "backward" and call.info.role == "compute" and call.op != "add":
            lines = tuple(line for _, line, _ in call.site.stack[:3])
            places[call.op, call.module, call.forward and call.forward.op, lines] += 1

    observed_by(
        [lambda session: session.subscribe(after_kernel=note, views=False)],
        lambda: weights.extend(train(device, **how)),
    )
    return places, weights


@pytest.mark.parametrize("how", [{"reentrant": True}, {"reentrant": False}, {"penalty": True}])
def test_backward_kernels_have_the_places_that_they_have_on_the_cpu(device, how):
    (places, weights), (expected, _) = (backward_places(each, **how) for each in (device, "cpu"))
    assert places == expected
    assert weights == train(device, **how)


def test_an_overflow_while_a_gradient_accumulates_has_the_backwards_line(device):
    def work():
        layer = nn.Linear(1, 1, bias=False).half().to(device)
        layer.weight.data.fill_(0.1)
        for _ in range(2):
            layer(torch.full((1, 1), 4e4).half().to(device)).sum().backward()
        torch.optim.SGD(layer.parameters(), lr=1e-3).step()

    first = probed("overflow_check", work).findings[0]
    assert (first.kind, first.op, first.file) == ("origin", "add", __file__)
    assert ".backward()" in first.details["source"]


@pytest.mark.parametrize("task", ["overflow_check", "tensor_check", "checkup", "guard"])
def test_a_graph_is_captured_with_no_wait_and_the_report_says_so(device, stand_in, task):
    def work():
        layer, x = nn.Linear(8, 8).to(device), torch.ones(2, 8).to(device)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for capture in (contextlib.nullcontext(), stand_in.switched(capturing=True)):
            with capture:
                layer(x).sum().backward()
                optimizer.step()

    run = probed(task, work)
    assert run.status == "clean"
    assert any("CUDA graph was not observed" in note for note in run.notes)


@pytest.mark.parametrize(
    ("task", "kind"),
    [("overflow_check", "origin"), ("tensor_check", "device_error"), ("guard", "device_error")],
)
def test_a_failed_device_leaves_a_finding_in_its_step(
    device, stand_in, stand_in_kernel, task, kind
):
    def asserting(x, *_):
        result = x.sum()
        stand_in.failed = 2 * bool(read_unseen(x).isnan().any())
        return result

    stand_in_kernel("binary_cross_entropy", asserting)
    layer, ones = nn.Linear(1, 1).to(device), torch.ones(1, device=device)
    optimizer = torch.optim.SGD(layer.parameters())
    with pytest.raises(torch.AcceleratorError), probe(task) as running:
        for sign in (1, 1, -1):
            shares = layer((ones * sign).log()).sigmoid()
            nn.functional.binary_cross_entropy(shares, ones).backward()
            optimizer.step()
    assert [(each.kind, each.step) for each in running.run.findings] == [(kind, 2)]
