"""Severity follows the harm that a value does, and not the place where it ends."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import CASES, probed, run_script


def verdicts(work, **options):
    findings = probed("overflow_check", work, options).findings
    return [(each.severity, each.op) for each in findings if each.kind != "jump"]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones((), dtype=torch.half))

    def forward(self, x):
        return self.function(x) * self.scale


def rows():
    """Eight rows of ordinary values, of which the first is large."""
    x = torch.linspace(-2, 3, 64).view(8, 8)
    x[0] *= 200
    return x.half()


def rms_norm(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def test_a_norm_that_silently_zeroes_tokens_is_high_and_the_run_is_unchanged(capsys):
    script = CASES / "finite" / "half_rms_norm.py"
    run_script(script)
    bare = capsys.readouterr().out
    first = probed("overflow_check", script).findings[0]
    assert capsys.readouterr().out.startswith(bare)
    assert (first.severity, first.line, first.module) == ("high", 13, "norm")
    assert 0.1 < first.details["wrong_share"] < 0.3 and first.details["count"] == 4


@pytest.mark.parametrize("script", ["orthographic_volume.py", "segmentation_class_scores.py"])
def test_a_script_that_means_its_inf_or_nan_is_clean(script):
    run = probed("overflow_check", CASES / "finite" / script)
    assert run.status == "clean" and [each.severity for each in run.findings] == ["info"]


@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (rms_norm, ("high", "pow")),
        (lambda x: x / (x * x).sum(-1).sqrt_()[:, None], ("high", "mul")),
        (lambda x: F.dropout(rms_norm(x)).t()[:, :2].contiguous(), ("high", "pow")),
        (lambda x: x[:1].square().argmin(-1), ("high", "pow")),
        (lambda x: (rms_norm(x) * 50).to(torch.int8), ("high", "pow")),
        (lambda x: rms_norm(x) < -0.5, ("high", "pow")),
        (lambda x: x.square() < 2, ("info", "pow")),
        (lambda x: 1 / (1 + (-x / 8).exp()), ("info", "exp")),
        (lambda x: (x * 1000).tanh(), ("info", "mul")),
        (lambda x: rms_norm(x) * (torch.arange(8) > 0)[:, None], ("info", "pow")),
        (lambda x: x.square().clamp(max=6e4), ("medium", "pow")),
    ],
)
def test_an_overflow_that_vanishes_is_judged_by_a_wider_run(function, verdict):
    assert verdicts(lambda: Apply(function)(rows())) == [verdict]


def test_the_wider_run_leaves_the_random_numbers():
    def work():
        torch.manual_seed(0)
        results.append(
            (
                Apply(lambda x: torch.native_dropout(rms_norm(x), 0.5, True)[0])(rows()),
                torch.rand(2),
            )
        )

    results = []
    work()
    assert verdicts(work) == [("high", "pow")]
    assert all(map(torch.equal, *results))


def test_an_overflow_in_place_is_measured_the_second_time():
    def work():
        model = Apply(lambda x: x * x.clone().pow_(2).mean(-1, keepdim=True).rsqrt())
        return [model(rows()) for _ in range(2)]

    assert verdicts(work) == [("high", "pow")]


def test_an_overflow_that_was_not_measured_is_not_called_harmless():
    work = lambda: Apply(rms_norm)(rows())  # noqa: E731
    assert verdicts(work, repro_budget_mb=0) == [("medium", "pow")]


def test_a_gradient_norm_that_overflows_and_so_zeroes_every_gradient_is_high():
    def work():
        layer = nn.Linear(8, 8, bias=False).half()
        (layer(torch.ones(8).half()).float().sum() * 2e4).backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0, foreach=True)
        torch.optim.SGD(layer.parameters()).step()

    assert verdicts(work) == [("high", "norm")]


@pytest.mark.parametrize("in_place", [True, False])
def test_so_is_one_that_the_script_computes_itself(in_place):
    def work():
        layer = nn.Linear(8, 8, bias=False).half()
        optimizer = torch.optim.SGD(layer.parameters())
        (layer(torch.ones(8).half()).float().sum() * 100).backward()
        gradient = layer.weight.grad
        share = 1 / gradient.square().sum().sqrt()
        layer.weight.grad = gradient.mul_(share) if in_place else gradient * share
        optimizer.step()

    assert verdicts(work) == [("high", "sum")]


@pytest.mark.parametrize(("exact_below", "severity"), [(4, "info"), (0, "medium")])
def test_an_infinity_that_is_cast_to_an_integer_is_harmless_once_dropped(exact_below, severity):
    def buckets():
        distance = torch.arange(8)
        coarse = torch.min(4 + (distance / 4).log().long(), torch.full_like(distance, 6))
        return torch.where(distance < exact_below, distance, coarse)

    assert verdicts(buckets) == [(severity, "log")]


def test_an_overflow_comes_before_an_earlier_log_of_zero():
    def layer(x):
        buckets = torch.arange(8.0).log().long().sign()
        return x.square().clamp(max=6e4) + buckets

    assert verdicts(lambda: Apply(layer)(rows())) == [("medium", "pow"), ("medium", "log")]


def evaluated(report):
    def work():
        torch.manual_seed(0)
        model, x, labels = nn.Linear(4, 3), torch.randn(8, 4), torch.arange(8) % 2
        F.cross_entropy(model(x), labels).backward()
        with torch.no_grad():
            [each.item() for each in report(model(x), labels).flatten()]

    return verdicts(work)


def error_by_class(logits, labels):
    members = F.one_hot(labels, 3).float()
    return (members * logits.square()).sum(0) / members.sum(0)


@pytest.mark.parametrize(
    ("report", "verdict"),
    [
        (lambda logits, y: (logits.argmax(1) == y)[y == 2].float().mean(), ("info", "mean")),
        (lambda logits, y: ((logits[:, 0] > 9) & (y == 2)).sum() / (y == 2).sum(), ("info", "div")),
        (error_by_class, ("info", "div")),
        (lambda logits, y: error_by_class(logits, y).mean(), ("critical", "div")),
        (lambda logits, y: (logits[:, 0] * (y == 2)).sum() / (y == 2).sum(), ("critical", "div")),
    ],
)
def test_a_metric_may_be_nan_for_an_absent_class_but_a_validation_loss_may_not(report, verdict):
    assert evaluated(report) == [verdict]


@pytest.mark.parametrize("classes", [(0, 2), (2, 0)])
def test_an_absent_class_may_be_scored_in_a_loop_beside_the_others(classes):
    def report(logits, labels):
        [logits[labels == each].abs().mean().item() for each in classes]
        return torch.ones(1)

    assert evaluated(report) == [("medium", "mean")]


@pytest.mark.parametrize("logs_first", [True, False])
@pytest.mark.parametrize(("on_own_batch", "severity"), [(True, "medium"), (False, "critical")])
def test_a_statistic_of_a_batch_with_a_finite_loss_may_be_nan(logs_first, on_own_batch, severity):
    def work():
        model = nn.Linear(4, 1)
        outputs = model(torch.ones(8, 4))
        logged = (outputs if on_own_batch else model(torch.ones(8, 4))).detach()
        actions = [lambda: logged[logged > 99].mean().item(), outputs.sum().backward]
        for action in actions if logs_first else reversed(actions):
            action()

    assert verdicts(work) == [(severity, "mean")]


def test_the_mean_of_no_rewards_fails_no_training():
    assert evaluated(lambda *_: torch.tensor([]).mean()) == [("medium", "mean")]


def test_a_safe_division_is_no_alarm():
    counts = torch.tensor([0.0, 2.0])
    assert verdicts(lambda: torch.where(counts > 0, counts / counts, 0)) == [("info", "div")]


class Scale(nn.Module):
    def forward(self, x, by):
        return x * by


@pytest.mark.parametrize(
    "infer", [lambda x: Scale()(x, math.nan), lambda x: Apply(lambda x: x / math.nan)(x)]
)
def test_a_nan_that_enters_as_a_python_number_spoils_an_output(infer):
    first = probed("overflow_check", lambda: infer(torch.randn(4) + 1)).findings[0]
    assert first.severity == "critical" and "Python number" in first.details["cause"]


def test_a_nan_constant_in_an_output_is_reported_and_fails_nothing():
    model = Apply(torch.neg)
    model.register_forward_hook(lambda _, __, y: y.masked_fill(y > 0, math.nan))
    assert verdicts(torch.no_grad()(lambda: model(rows()))) == [("medium", "masked_fill")]


def test_a_blank_made_by_multiplying_with_nan_is_no_fault():
    assert verdicts(lambda: Scale()(torch.ones(4), math.nan)) == []


@pytest.mark.parametrize("op", [torch.exp, torch.cos, torch.sigmoid, torch.log, lambda x: 1 - x])
def test_an_ordinary_result_from_a_tiny_input_is_no_jump(op):
    assert probed("overflow_check", lambda: op(torch.full((32,), 1e-8))).findings == []
