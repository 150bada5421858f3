"""What a narrow dtype loses in sums, casts and whole numbers, each beside its healthy twin."""

import inspect
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import probed

# A warning from a check would be shown in the user's terminal.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
KINDS = ("rounds_away", "cast_saturates", "cast_flushes", "large_integers")


def findings(work, options=None, **settings):
    def seeded():
        torch.manual_seed(0)
        work()
        nn.Tanh()(torch.randn(4))  # A job in which no call can be checked has failed.

    run = probed("free_benchmark", seeded, options, **settings)
    assert run.status in ("clean", "findings"), run.report["error"]
    return [each for each in run.findings if each.kind in KINDS and each.reaches("high")]


def pool(dtype):
    totals, rows = torch.zeros(2, 3, dtype=dtype), torch.zeros(1, 3, dtype=torch.long)
    for term in [256.0] + [0.5] * 60:
        totals = totals.scatter_add(0, rows, torch.full((1, 3), term, dtype=dtype))  # here


def histogram(dtype):
    counts = torch.zeros(2, dtype=dtype)
    counts.index_add_(0, torch.zeros(900, dtype=torch.long), torch.ones(900, dtype=dtype))  # here


def counter(dtype):
    seen = torch.full((2,), 240.0, dtype=dtype)
    for _ in range(40):
        seen[0] += 1  # here


def average(dtype, how, decay=0.999):
    weights = torch.randn(40, 40).to(dtype)
    mean = weights.clone()
    for _ in range(12):
        weights = (weights.float() + 0.1 * torch.randn(40, 40)).to(dtype)
        mean = how(mean, weights, decay)


def in_place(mean, new, decay):
    mean.data.mul_(decay).add_(new, alpha=1 - decay)  # here
    return mean


def by_lists(mean, new, decay):
    torch._foreach_lerp_([mean], [new], 1 - decay)  # here
    return mean


def through_float32(mean, new, decay):
    return mean.copy_(decay * mean.float() + (1 - decay) * new.float())  # here


def fit(dtype, lr=1e-5, optimizer=torch.optim.AdamW, warm_up=False):
    model = nn.Linear(16, 16).to(dtype)
    optimizer = optimizer(model.parameters(), lr)
    for step in range(5):
        optimizer.param_groups[0]["lr"] = lr * (step + 1 if warm_up else 1)
        optimizer.zero_grad()
        model(torch.randn(8, 16).to(dtype)).square().mean().backward()
        optimizer.step()  # here


def fit_by_hand(dtype):
    weight = torch.randn(16).to(dtype).requires_grad_()
    for _ in range(5):
        (gradient,) = torch.autograd.grad(weight.square().sum(), weight)
        with torch.no_grad():
            weight -= 1e-4 * gradient  # here


def kahan(dtype):
    total, carried = torch.full((4,), 300.0, dtype=dtype), torch.zeros(4, dtype=dtype)
    for _ in range(30):
        term = torch.rand(4).to(dtype) * 0.02 - carried
        new = total + term
        carried, total = (new - total) - term, new


def settled_average(dtype):
    mean = torch.ones(8, dtype=dtype)
    for _ in range(40):
        mean = 0.8 * mean + 0.2 * torch.full((8,), 1.008).to(dtype)


def scaled_cast(values, scale=None):
    scale = 448 / values.abs().max() if scale is None else scale
    return (values * scale).clamp(-448, 448).to(FP8)  # here


def with_outlier(size):
    values = torch.randn(16, 16)
    values[:, 3] *= size
    return values


def small_gradient(dtype):
    weight = torch.randn(16, dtype=dtype, requires_grad=True)
    wide = weight.float()  # here
    (wide * 1e-9).sum().backward()


def rotate(positions, dtype):
    return (positions[:, None] * torch.tensor([1.0, 0.1], dtype=dtype)).cos()  # here


def cast_positions(dtype):
    positions = torch.arange(3000, 3032).to(dtype)  # here
    return rotate(positions, dtype)


def made_positions(dtype):
    positions = torch.arange(3000, 3032, dtype=dtype)  # here
    return rotate(positions, dtype)


def shifted_positions(dtype):
    positions = 3000 + torch.arange(32, dtype=dtype)  # here
    return rotate(positions, dtype)


def promoted_positions(dtype):
    return rotate(torch.arange(3000, 3032), dtype)


def autocast_positions(dtype):
    with torch.autocast("cpu", BF16, enabled=dtype is BF16):
        angles = torch.arange(3000.0, 3032.0)[:, None] @ torch.tensor([[1.0, 0.1]])  # here
    return angles.float().sin()


def same_document(dtype):
    documents = torch.arange(1000, 1016).type_as(torch.ones(1, dtype=dtype))  # here
    return documents[:, None] == documents


def seconds(start):
    times = (start + 7 * torch.arange(32)).float()  # here
    return times[1:] - times[:-1]


def by_dtype(work, kind, marked=None):
    return partial(work, BF16), partial(work, torch.float32), kind, marked or work


# The faulty program, its remedy, the kind, and the function with the line that is marked `here`.
CASES = {
    "pool": by_dtype(pool, "rounds_away"),
    "histogram": by_dtype(histogram, "rounds_away"),
    "counter": by_dtype(counter, "rounds_away"),
    **{
        f"average {how.__name__}": by_dtype(partial(average, how=how), "rounds_away", how)
        for how in (in_place, by_lists, through_float32)
    },
    "AdamW": by_dtype(fit, "rounds_away"),
    "SGD over lists": by_dtype(
        partial(fit, lr=1e-4, optimizer=partial(torch.optim.SGD, momentum=0.5, foreach=True)),
        "rounds_away",
        fit,
    ),
    "fused": by_dtype(
        partial(fit, optimizer=partial(torch.optim.Adam, fused=True)), "rounds_away", fit
    ),
    "by hand": by_dtype(fit_by_hand, "rounds_away"),
    "stale scale": (
        lambda: scaled_cast(torch.randn(16, 16), 400),
        lambda: scaled_cast(torch.randn(16, 16)),
        "cast_saturates",
        scaled_cast,
    ),
    "no scale": (
        lambda: scaled_cast(torch.randn(16, 16) * 1e-3, 1),
        lambda: scaled_cast(torch.randn(16, 16) * 1e-3),
        "cast_flushes",
        scaled_cast,
    ),
    "outlier": (
        lambda: scaled_cast(with_outlier(1e6)),
        lambda: scaled_cast(with_outlier(1e2)),
        "cast_flushes",
        scaled_cast,
    ),
    "gradient": (
        partial(small_gradient, torch.half),
        partial(small_gradient, BF16),
        "cast_flushes",
        small_gradient,
    ),
    "cast positions": by_dtype(cast_positions, "large_integers"),
    "made positions": by_dtype(made_positions, "large_integers"),
    "shifted positions": by_dtype(shifted_positions, "large_integers"),
    "promoted positions": by_dtype(promoted_positions, "large_integers", rotate),
    "autocast positions": by_dtype(autocast_positions, "large_integers"),
    "identifiers": by_dtype(same_document, "large_integers"),
    "timestamps": (partial(seconds, 1_700_000_000), partial(seconds, 0), "large_integers", seconds),
}

HEALTHY = {
    "a fast average": partial(average, BF16, in_place, decay=0.9),
    "an average that has settled": partial(settled_average, BF16),
    "Kahan's sum": partial(kahan, BF16),
    "a rate that suits the dtype": partial(fit, BF16, lr=3e-3),
    "a warm-up": partial(fit, BF16, warm_up=True),
    "counts as divisors": lambda: torch.rand(3).to(BF16) / torch.tensor([815, 816, 817]),
    "positions as shares": lambda: (torch.arange(3000).to(BF16) / 3000).tanh(),
    "token ids": lambda: F.embedding(torch.tensor([301, 999]), torch.randn(1000, 2).to(BF16)),
    "a mask": lambda: torch.full((4, 4), torch.finfo().min).triu(1).half(),
    "probabilities": lambda: [
        (torch.randn(8, 64) * 30).softmax(-1).to(x) for x in (torch.half, FP8)
    ],
    "pixels": lambda: (torch.randn(16) * 300).clamp(0, 255).to(torch.uint8).to(BF16) / 255,
}


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if "# here" in line)


@pytest.mark.parametrize(
    ("name", "level"),
    [
        *product(CASES, ["L1"]),
        *product(["pool", "AdamW", "cast positions", "no scale"], ["L0", "L2"]),
    ],
)
def test_the_fault_is_found_on_its_line(name, level):
    faulty, _, kind, marked = CASES[name]
    found = findings(faulty, level=level)
    assert [(each.kind, each.line) for each in found] == [(kind, marked_line(marked))]


def test_the_remedies_remove_them():
    assert findings(lambda: [remedy() for _, remedy, _, _ in CASES.values()]) == []


@pytest.mark.parametrize("level", ["L1", "L2"])
def test_look_alikes_are_left_alone(level):
    assert findings(lambda: [each() for each in HEALTHY.values()], level=level) == []


@pytest.mark.parametrize(
    ("angles", "level"),
    [
        *product([cast_positions], ["L0", "L1", "L2", "mix"]),
        *product([made_positions, shifted_positions, promoted_positions], ["L1"]),
    ],
)
def test_fix_gives_each_position_its_own_angle(angles, level):
    class Rotary(nn.Module):
        def forward(self, x):
            return x * angles(x.dtype)[:, :1]

    results = []
    findings(
        lambda: results.append(Rotary()(torch.ones(1, dtype=BF16))), {"fix": True}, level=level
    )
    torch.testing.assert_close(results[0].float(), angles(torch.float32)[:, :1], atol=0.01, rtol=0)


def accumulated(dtype, batches, applied=True):
    layer = nn.Linear(2, 2, bias=False).to(dtype)
    optimizer = torch.optim.SGD(layer.parameters())
    layer.weight.grad = torch.ones_like(layer.weight)
    for _ in range(batches):
        layer.weight.backward(torch.full_like(layer.weight, 0.003))
    if not applied:
        optimizer.zero_grad()
    layer(torch.zeros(2, dtype=dtype)).sum().backward()
    optimizer.step()
    assert not layer.weight._backward_hooks


def test_gradients_that_round_away_over_many_batches_are_found():
    (found,) = findings(partial(accumulated, BF16, 40))
    assert found.name == "weight" and "layer.weight.backward" in found.details["source"]
    assert found.details["relative_change"] == pytest.approx(0.12 / 1.12, rel=0.02)


@pytest.mark.parametrize("how", [(torch.float32, 40), (BF16, 8), (BF16, 40, False)])
def test_a_sum_of_gradients_that_is_right_or_never_applied_is_left_alone(how):
    assert findings(partial(accumulated, *how)) == []


def test_a_column_of_ids_among_features_is_followed():
    def work(dtype):
        table = torch.stack([torch.rand(8), torch.arange(3000.0, 3008)], 1).to(dtype)
        return table[:, 1].long()

    assert [each.kind for each in findings(partial(work, torch.half))] == ["large_integers"]
    assert findings(partial(work, torch.double)) == []


def test_following_whole_numbers_repeats_no_warning():
    with pytest.warns(UserWarning, match="copy construct") as shown:
        findings(lambda: torch.as_tensor(torch.tensor(torch.tensor([301]), dtype=BF16)))
    assert len(shown) == 1


def test_whole_numbers_that_cannot_be_followed_are_noted():
    def work():
        # The twin of a slice is a copy, which has nothing before its start.
        torch.arange(300, dtype=BF16)[100:].as_strided((300,), (1,), 0).tanh()

    notes = probed("free_benchmark", work).notes
    assert any("were not followed through" in each for each in notes)
