"""Unstable code is found, once, at its line."""

import csv
import itertools

import pytest
import torch
from torch import nn

from probe_free_benchmark import findings
from probe_runner import UsageError
from probe_runner.plugin import load_run
from support import CASES, cli, probed, run_script

pytestmark = pytest.mark.usefixtures("warm")

SENSOR = CASES / "unstable" / "sensor_model.py"
HILBERT = 1 / (torch.arange(8.0)[:, None] + torch.arange(8.0) + 1)

FAULTS = {
    "one_pass_variance": (lambda x: ((x + 500) ** 2).mean(-1) - (x + 500).mean(-1) ** 2, "sub"),
    "scalar_variance": (lambda x: ((x + 500) ** 2).mean() - (x + 500).mean() ** 2, "sub"),
    "log_one_plus": (lambda x: torch.log(1 + 1e-5 * x.abs()), "log"),
    "one_minus_cos": (lambda x: 1 - torch.cos(1e-3 * x), "sub"),
    "rounded_to_exactly_zero": (lambda x: 1 - torch.cos(1e-5 * x), "sub"),
    "in_place": (lambda x: (x + 1e5).sub_(1e5), "sub_"),
    "solve": (lambda x: torch.linalg.solve(HILBERT, x[:8, :2]), "solve"),
}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x * self.gain)


class NoisyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return (2 * gradient + 1e5) - 1e5


def check(function, options=None, dtype=torch.float32, **settings):
    def work():
        torch.manual_seed(0)
        result = nn.Sequential(nn.Sequential(Apply(function)))(torch.randn(32, 64).to(dtype))
        result.backward(torch.randn_like(result))

    return probed("free_benchmark", work, options, **settings)


def high(run):
    return [finding for finding in run.findings if finding.severity == "high"]


def test_the_command_line_finds_the_sensor_case_and_keeps_its_losses(capsys):
    run_script(SENSOR)
    done = cli("task=free_benchmark", "--", SENSOR)
    assert done.returncode == 1
    assert capsys.readouterr().out in done.stdout
    run = load_run("outputs/free_benchmark/latest")
    [finding] = run.findings
    assert (finding.op, finding.line, finding.step, finding.module) == ("sub", 11, 0, "0")
    assert finding.details["count"] == 3
    assert "Bits lost by op" in (run.path / "report.html").read_text()
    with (run.path / "bits_lost.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["line"] == "11"


@pytest.mark.parametrize("fault", FAULTS)
def test_cancellation_is_found_at_its_line(fault):
    function, op = FAULTS[fault]
    [finding] = high(check(function))
    assert op in finding.op
    assert (finding.line, finding.phase) == (function.__code__.co_firstlineno, "forward")


@pytest.mark.parametrize(
    ("level", "name"),
    [
        ("L0", "Module.0.0.Apply.forward.0"),
        ("mix", "Torch.log.0.forward"),
        ("L2", "Aten.log.0.forward"),
    ],
)
def test_only_the_innermost_culprit_is_reported(level, name):
    run = check(FAULTS["log_one_plus"][0], level=level)
    assert [finding.name for finding in run.findings] == [name]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64", "complex64"])
def test_the_default_tests_every_dtype(dtype):
    offset = {"bfloat16": 200, "float16": 1000, "float64": 1e11, "complex64": 1e5}[dtype]
    [finding] = high(check(lambda x: (x + offset) - offset, dtype=getattr(torch, dtype)))
    assert finding.op == "sub"


@pytest.mark.parametrize("perturb", ["add_noise", "bit_noise", "improve_precision", "change_value"])
def test_each_perturbation_finds_an_unstable_sum(perturb):
    terms = torch.tensor([0.0, 0.0, 1e6, -1e6])
    [finding] = high(check(lambda x: (x[:, :4] + terms).sum(-1), {"perturb": perturb}))
    assert (finding.op, finding.details["perturbation"]) == ("sum", perturb)


def test_a_long_sum_of_large_terms_is_not_taken_for_a_zero():
    [finding] = high(check(lambda x: torch.cat([1e8 * x, x, -1e8 * x], -1).sum(-1)))
    assert finding.op == "sum"


def test_change_value_leaves_ops_that_depend_on_order():
    run = check(lambda x: x.cumsum(-1), {"perturb": "change_value"})
    assert run.status == "clean" and "cumsum" not in set(run.records.op)
    assert "cumsum" in set(run.table("skips").op)


def test_no_change_finds_nondeterminism():
    calls = itertools.count()

    class Drifting(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * (1 + 1e-6 * next(calls))

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    [finding] = check(lambda x: Drifting.apply(x), {"perturb": "no_change"}).findings
    assert (finding.kind, finding.severity) == ("nondeterministic", "medium")


def test_findings_are_ranked_by_bits_lost():
    def two_faults(x):
        mild = (x + 1e4) - 1e4
        return (mild + 1e6) - 1e6

    worse, milder = high(check(two_faults))
    assert worse.line == milder.line + 1
    assert worse.details["bits_lost"] > milder.details["bits_lost"] + 5


def test_the_threshold_can_be_set():
    assert not check(lambda x: (x + 100) - 100).findings
    assert high(check(lambda x: (x + 100) - 100, {"threshold": 5}))[0].op == "sub"


@pytest.mark.parametrize("level", ["L1", "L2"])
def test_phases_choose_forward_or_backward(level):
    backward = check(lambda x: NoisyBackward.apply(x), {"phases": "backward"}, level=level)
    assert [finding.phase for finding in high(backward)] == ["backward"]
    assert set(backward.records.phase) == {"backward"}
    assert not check(lambda x: NoisyBackward.apply(x), {"phases": "forward"}, level=level).findings


def test_a_filter_may_select_a_backward_alone():
    run = check(lambda x: NoisyBackward.apply(x), include="NoisyBackward.0.backward")
    assert set(run.records.name) == {"Autograd.NoisyBackward.0.backward"} and high(run)


def test_scope_lists_exact_names():
    names = ["Torch.log.0.forward", "Tensor.abs.0.backward", "Torch.log.1.forward"]
    run = check(FAULTS["log_one_plus"][0], scope=names)
    assert set(run.records.name) == set(names[:2])
    assert "scope: Torch.log.1.forward matched nothing." in run.notes


@pytest.mark.parametrize(
    ("options", "settings", "word"),
    [
        ({"perturb": "ad_noise"}, {}, "add_noise"),
        ({"perturb": []}, {}, "task.perturb"),
        ({"phases": "optimizer"}, {}, "task.phases"),
        ({"phases": "backward", "fix": True}, {}, "task.phases"),
        ({"threshold": float("nan")}, {}, "task.threshold"),
        ({}, {"scope": "Torch.log.0.forward", "include": "log"}, "include"),
    ],
)
def test_bad_options_are_refused(options, settings, word):
    with pytest.raises(UsageError, match=word):
        check(torch.sin, options, **settings)


def test_checking_nothing_is_no_all_clear():
    def work():
        torch.ones(3, dtype=torch.float64).sin()

    run = probed("free_benchmark", work, {"perturb": "improve_precision"})
    assert run.status == "failed" and any("float64" in note for note in run.notes)


def test_the_analysis_sums_up_many_steps_at_once_or_in_parts(monkeypatch):
    def work():
        model = Apply(FAULTS["one_pass_variance"][0])
        for _ in range(6):
            model(torch.randn(4, 8))

    run = probed("free_benchmark", work)
    assert [len(part) for part in findings._in_parts(run)] == [len(run.records)]
    whole = findings.read_totals(run)
    monkeypatch.setattr(findings, "_ROWS_AT_ONCE", 10)
    in_parts = findings.read_totals(run)
    assert in_parts.places.equals(whole.places) and in_parts.suspects.equals(whole.suspects)
