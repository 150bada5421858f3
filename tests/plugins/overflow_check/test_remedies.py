"""Each remedy is applied, and the fault is then gone. Code in a remedy is run as it is written."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import CASES, probed, write_script


def findings(work):
    return [each for each in probed("overflow_check", work).findings if each.reaches("high")]


def training(loss_of, values, dtype=torch.float32, optimizer=torch.optim.SGD):
    def work():
        x = nn.Parameter(torch.tensor(values, dtype=dtype))
        loss_of(x).sum().backward()
        optimizer([x]).step()

    return work


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("op", "value"),
    [
        *((op, 0.0) for op in ("log", "sqrt", "rsqrt", "reciprocal")),
        *((op, -1e-3) for op in ("log", "sqrt", "rsqrt")),
        *((op, 1.0) for op in ("acos", "atanh", "logit", "acosh")),
        ("log1p", -1.0),
        ("exp", 100.0),
    ],
)
def test_the_code_in_a_remedy_cures_the_fault_in_that_dtype(op, value, dtype):
    function = getattr(torch, op)
    remedy = findings(training(function, [value], dtype))[0].details["remedy"]
    codes = re.findall(r"x\.clamp\w*\([^)]*\)|x(?:\.float\(\))? \+ 1e-\d+", remedy)
    assert codes
    for code in codes:
        cured = eval(f"lambda x: torch.{op}({code})")
        # A slope of 1e8 fits no float16 gradient, so this checks the value, and sqrt's slope too.
        weight = 1 if op == "sqrt" or dtype is not torch.float16 else 0
        loss_of = cured if weight else lambda x, cured=cured: cured(x.detach()) + x
        assert not findings(training(loss_of, [value], dtype)), code


IGNORED = torch.tensor([-100, -100])
NOTHING = torch.tensor([False, False])
ONE, LONG_TARGET = torch.ones(2, 2), torch.tensor([[1, 1, 1]])


def summed_loss(x):
    return F.cross_entropy(x.expand(2, 2), IGNORED, reduction="sum")


def ctc(x, **keywords):
    return F.ctc_loss(x.expand(2, 1, 2).log_softmax(-1), LONG_TARGET, (2,), (3,), **keywords)


def eigenvectors(matrix):
    return torch.linalg.eigh(matrix)[1][0]


# The words that the remedy must have, the fault, and the fault with the remedy applied.
CASES_AND_CURES = {
    "reduction='sum'": (lambda x: F.cross_entropy(x.expand(2, 2), IGNORED), summed_loss),
    "no label": (
        lambda x: summed_loss(x) / (IGNORED.ne(-100).sum() / 1),
        lambda x: summed_loss(x) / (IGNORED.ne(-100).sum() / 1).clamp_min(1),
    ),
    "Divide by count.clamp_min(1)": (
        lambda x: (x * (x > 9)).sum() / (x > 9).float().sum(),
        lambda x: (x * (x > 9)).sum() / (x > 9).float().sum().clamp_min(1),
    ),
    "sum() / max(count, 1)": (lambda x: x[NOTHING].mean(), lambda x: x[NOTHING].sum() / 1),
    "correction=0": (lambda x: x[:1].var(), lambda x: x[:1].var(correction=0)),
    "finfo(dtype).min": (
        lambda x: x.masked_fill(~NOTHING, -math.inf).softmax(0),
        lambda x: x.masked_fill(~NOTHING, torch.finfo(x.dtype).min).softmax(0),
    ),
    "masked_fill": (lambda x: x + NOTHING * -math.inf, lambda x: x.masked_fill(NOTHING, -math.inf)),
    "zero_infinity=True": (ctc, lambda x: ctc(x, zero_infinity=True)),
    "random diagonal": (
        lambda x: eigenvectors(x.diag()),
        lambda x: eigenvectors(x.diag() + torch.rand(2).diag() * 1e-3),
    ),
    "safe before the call": (
        lambda x: torch.where(x > 9, (x - 1).log(), 0),
        lambda x: torch.where(x > 9, (x - 1).clamp_min(1e-8).log(), 0),
    ),
    "x.float()": (
        lambda x: x * (x.detach().half() * 300).square(),
        lambda x: x * (x.detach().half() * 300).float().square(),
    ),
    "Cast to float first": (
        lambda x: x * torch.tensor(200, dtype=torch.int16).square().sqrt(),
        lambda x: x * torch.tensor(200, dtype=torch.int16).float().square().sqrt(),
    ),
    "cast to a wider dtype": (
        lambda x: x * torch.tensor(200).to(torch.int8).sqrt(),
        lambda x: x * torch.tensor(200).to(torch.int16).sqrt(),
    ),
}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("words", CASES_AND_CURES)
def test_a_remedy_in_words_cures_the_fault(words):
    fault, cured = CASES_AND_CURES[words]
    assert words in findings(training(fault, [1.0, 1.0]))[0].details["remedy"]
    assert not findings(training(cured, [1.0, 1.0]))


def test_each_remedy_for_a_lost_eps_cures_it():
    def work(dtype, eps):
        adam = lambda parameters: torch.optim.Adam(parameters, eps=eps)  # noqa: E731
        return training(lambda x: x * 1e-4, [1.0], dtype, adam)

    assert re.search(
        "float32.*bfloat16.*eps=1e-4", findings(work(torch.half, 1e-8))[0].details["remedy"]
    )
    for cure in ((torch.float32, 1e-8), (torch.bfloat16, 1e-8), (torch.half, 1e-4)):
        assert not findings(work(*cure))


def test_stopping_the_growth_cures_the_overflow():
    source = (CASES / "finite" / "shadow_weights_half_eval.py").read_text().replace("0.9)", "0.0)")
    source = source.replace("range(120)", "range(40)")
    assert "on line 17" in findings(write_script(source))[0].details["remedy"]
    assert not findings(write_script(source.replace("kept.add_(", "kept.sub_(")))


def test_the_modules_to_keep_in_float32_are_enough():
    def work(kept=()):
        torch.manual_seed(0)
        layers = nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 2)
        model = nn.Sequential(*layers).half()
        layers[1].weight.data *= 2e4
        for name, layer in model.named_children():
            dtype = torch.float32 if name in kept else torch.half
            layer.to(dtype).register_forward_pre_hook(lambda _, x, dtype=dtype: x[0].to(dtype))
        with torch.no_grad():
            model(torch.randn(16, 8) * 20)

    details = findings(work)[0].details
    headroom = {row["module"]: row["headroom"] for row in details["keep_in_float32"]}
    assert list(headroom) == ["1", "2", "3"] and all(0 < each < 1 for each in headroom.values())
    assert f"1 ({headroom['1']:.2g}x)" in details["remedy"]
    assert not findings(lambda: work(headroom))


def test_there_is_no_remedy_where_none_is_sure_to_work():
    assert "remedy" not in findings(training(lambda x: x * x, [1e30]))[0].details
