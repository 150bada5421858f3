"""What stays inside one of torch's formulas is no finding, and what comes out of it is."""

import pytest
import torch
from torch import nn

from probe_runner import ProbeAbort
from support import probed

pytestmark = pytest.mark.filterwarnings("ignore:.*prototype")

MASK = torch.tensor([[True, False], [False, True]])
INSIDE = {
    "logdet": torch.logdet,
    "amin": lambda x: torch.masked.amin(x, 1, mask=MASK),
    "median": lambda x: torch.masked.median(x, 1, mask=MASK),
    "softmin": lambda x: torch.masked.softmin(x, 1, mask=MASK),
    "a constant that is not chosen": lambda x: torch.where(x < 0, torch.full_like(x, torch.inf), x),
    "power of zero": lambda x: (x * MASK) ** (x + 1),
    "norm of zero": lambda x: (x * 0).norm(),
}
OUTSIDE = {
    "negative determinant": lambda x: torch.logdet(x.flip(0)),
    "empty row": lambda x: torch.masked.amin(x, 1, mask=MASK & MASK[0]),
    "the user's own where": lambda x: torch.where(x < 0, (-x).log(), 0).detach() + x,
    "the user's own reciprocal": lambda x: 1 / (x * 1e3).exp().detach() + x,
    "a constant that is chosen": lambda x: torch.where(MASK, torch.full_like(x, torch.inf), x),
    "two layers": lambda x: nn.Sequential(nn.Threshold(9, torch.inf), nn.Sigmoid())(x),
    "an earlier round of a loop": lambda x: [each.log() for each in (-x, x)][1],
}


def high(function, level, mode="all"):
    x = torch.tensor([[2.0, 0.5], [0.5, 1.0]], requires_grad=True)
    run = probed("tensor_check", lambda: function(x).sum().backward(), {"mode": mode}, level=level)
    return [each.message for each in run.findings if each.reaches("high")]


@pytest.mark.parametrize("level", ["L1", "L2"])
@pytest.mark.parametrize("name", INSIDE)
def test_a_value_that_torch_makes_and_removes_is_no_finding(name, level):
    assert high(INSIDE[name], level) == []


@pytest.mark.parametrize("level", ["L1", "L2"])
@pytest.mark.parametrize("name", OUTSIDE)
def test_any_other_is(name, level):
    assert high(OUTSIDE[name], level)


@pytest.mark.parametrize("level", ["L1", "L2"])
def test_abort_goes_past_them_too(level):
    assert high(INSIDE["amin"], level, "abort") == high(INSIDE["logdet"], level, "abort") == []
    with pytest.raises(ProbeAbort):
        high(lambda x: (x * 0).sqrt(), level, "abort")


def test_a_view_of_a_buffers_good_part_is_no_finding():
    buffer = torch.tensor([1.0, torch.nan])
    assert high(lambda x: x * buffer.narrow(0, 0, 1), "L1") == []
    assert high(lambda x: x * buffer.narrow(0, 1, 1), "L1")
