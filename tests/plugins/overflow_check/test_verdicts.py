import math
import runpy
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from probe_runner import UsageError, probe
from support import CASES, probed

INF = math.inf


def fit(loss_of, steps=3, optimizer=torch.optim.SGD, done=None):
    """A training run of one linear layer, with `loss_of(output, step)` as its loss."""

    def work():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4))
        stepper = optimizer(model.parameters(), lr=0.01)
        for step in range(steps):
            stepper.zero_grad()
            loss_of(model(torch.randn(8, 4)), step).backward()
            stepper.step()
            if done is not None:
                done.append(step)

    return work


def check(work, **options):
    return probed("overflow_check", work, options)


def verdicts(run):
    return [(each.severity, each.kind, each.op) for each in run.findings if each.severity != "info"]


def test_an_origin_carries_its_evidence_and_path():
    (origin,) = check(CASES / "nonfinite/faulty/ffn_inf_becomes_nan_later.py").findings
    details = origin.details
    assert details["source"] == "update = self.down(hidden)"
    assert [frame[1] for frame in details["stack"][:3]] == [16, 30, 42]
    flags = {operand["slot"]: operand["bad"] for operand in details["operands"]}
    assert flags == {"input.0": False, "input.1": False, "input.2": False, "output.0": True}
    assert "float16" in details["operands"][1]["summary"]
    assert "ffn.down" in details["path"][0] and details["path"][-1] == "the loss"
    assert any("layer_norm" in hop for hop in details["path"])


@pytest.mark.parametrize(
    "case",
    [
        "focal_loss_log_zero",
        "mha_fully_padded_row",
        "siamese_sqrt_at_zero",
        "batchnorm_running_var_overflow",
    ],
)
def test_repro_shows_the_bad_value_without_the_model(case, capsys):
    details = check(CASES / f"nonfinite/faulty/{case}.py").findings[0].details
    capsys.readouterr()
    if case.startswith("batchnorm"):
        assert "overwrote" in details["no_repro"]
    else:
        runpy.run_path(details["repro"])
        assert "NaN and" in capsys.readouterr().out


def out_of_a_list():
    return torch._foreach_div([torch.ones(2), torch.ones(2)], [1.0, 0.0])[1]


def into_an_out_argument():
    return torch.log(torch.zeros(2), out=torch.ones(2))


def twice_the_same_complex_tensor():
    zeros = torch.zeros(2, dtype=torch.complex64)
    return (zeros / zeros).real


@pytest.mark.parametrize(
    "fault", [out_of_a_list, into_an_out_argument, twice_the_same_complex_tensor]
)
def test_repro_rebuilds_every_form_of_argument(fault, capsys):
    details = check(fit(lambda y, _: y.sum() + fault().sum())).findings[0].details
    capsys.readouterr()
    runpy.run_path(details["repro"])
    assert "NaN and" in capsys.readouterr().out


def two_faults(y, step):
    first = (y * (step != 1)).abs().log().sum()
    return first + (y.detach() / (step != 1)).sum()


def test_the_run_stops_at_the_first_origin_or_goes_on_when_asked():
    done = []
    assert verdicts(check(fit(two_faults, done=done))) == [("critical", "origin", "log")]
    assert done == [0]
    assert "in 1 step" in check(fit(poisoned_gradient)).report["summary"]
    run = check(fit(two_faults, done=done), stop=False, max_findings="unlimited")
    assert [each.op for each in run.findings if each.kind == "origin"] == ["log", "div"]
    assert done == [0, 0, 1, 2]


def test_a_bare_except_does_not_swallow_the_stop():
    def work():
        for attempt in range(3):
            try:
                fit(two_faults)()
            except BaseException:
                stops.append(attempt)

    stops = []
    assert check(work).report["stopped"] and stops == [0, 1, 2]


def test_an_absorbed_accident_is_one_finding_with_a_count():
    (finding,) = check(
        fit(lambda y, _: y.sum() + (y.detach() / 0).nan_to_num(0, 0, 0).sum())
    ).findings
    assert (finding.severity, finding.kind, finding.op) == ("medium", "absorbed", "div")
    assert finding.details["count"] == 3 and "nan_to_num" in finding.details["absorbed_by"]


def test_a_harmless_accident_is_not_blamed_for_a_later_one():
    def loss(y, step):
        floor = torch.zeros(8, 4).log()
        scores = (floor + y / (step != 2)).nan_to_num(math.nan, 0, 0)
        return scores.sum()

    first = check(fit(loss)).findings[0]
    assert (first.kind, first.op, first.step) == ("origin", "div", 2)


MASK = torch.ones(8, 4).triu()
HEALTHY = {
    "large mask constant": lambda y, _: (y + (1 - MASK.T[:1].T) * -1e9).softmax(-1)[:, 0].sum(),
    "two lowest masks": lambda y, _: (y + lowest_mask() + lowest_mask()).softmax(-1)[:, 0].sum(),
    "log of a mask": lambda y, _: (y + torch.tensor([1.0, 0, 1, 1]).log()).softmax(-1)[:, 0].sum(),
    "NumPy mask": lambda y, _: (
        (y + torch.from_numpy(np.float32([0, -INF, 0, 0]))).softmax(-1).std()
    ),
    "factory": lambda y, _: (y * (torch.full_like(y, 1e20) > 0)).sum(),
    "norm at zero": lambda y, _: (y * 0).norm(dim=-1).sum() + (y * 0).std(),
    "RMS norm": lambda y, _: (y * (y * 0.01).square().mean(-1, True).rsqrt()).mean(),
    "masked KL": lambda y, _: (
        y.sum() + torch.distributions.kl_divergence(*[masked_categorical(y)] * 2).sum()
    ),
    "rotary base": lambda y, _: (y / 5e5 ** torch.linspace(0, 1, 4)).sum(),
    "CTC": lambda y, _: F.ctc_loss(y.log_softmax(-1), torch.tensor([1, 2]), (8,), (2,)),
    "distribution": lambda y, _: (
        torch.distributions.Categorical(
            logits=y.masked_fill(torch.tensor([False, True, False, False]), -INF)
        )
        .entropy()
        .sum()
    ),
}


def masked_categorical(y):
    return torch.distributions.Categorical(logits=y.detach().index_fill(1, torch.tensor(1), -INF))


def lowest_mask():
    return torch.tensor([0, 1.0, 0, 0]) * torch.finfo(torch.float32).min


@pytest.mark.parametrize("name", HEALTHY)
def test_idioms_raise_nothing_above_info(name):
    assert verdicts(check(fit(HEALTHY[name], optimizer=torch.optim.Adam))) == []


def poisoned_gradient(y, _):
    y.register_hook(lambda gradient: gradient * math.nan)
    return y.sum()


FAULTS = {
    "zero times a mask": (lambda y, _: (y + (1 - MASK) * -INF).sum(), "mul", "forward"),
    "masked target": (
        lambda y, _: F.cross_entropy(y.masked_fill(MASK > 0, -INF)[1:], torch.full((7,), 3)),
        "masked_fill",
        "forward",
    ),
    "beside a mask": (
        lambda y, _: (y.abs().masked_fill(MASK.flip(0) > 0, -INF) / 0).softmax(-1).sum(),
        "div",
        "forward",
    ),
    "in place": (lambda y, _: y.clone().log_().sum(), "log", "forward"),
    "into a view": (lambda y, _: y.sum() + y.detach().clone()[0].sqrt_().sum(), "sqrt", "forward"),
    "through linspace": (
        lambda y, _: y.sum() + torch.linspace(y.detach().sum() / 0, 1, 3).sum(),
        "div",
        "forward",
    ),
    "hook": (poisoned_gradient, "mul", "backward"),
    "second order": (
        lambda y, _: torch.autograd.grad((y * 0).abs().pow(1.5).sum(), y, create_graph=True)[
            0
        ].sum(),
        "pow",
        "backward",
    ),
    "optimizer state": (lambda y, _: y.sum() * 1e30, "addcmul", "optimizer"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults_are_traced_to_their_op(name):
    loss, op, phase = FAULTS[name]
    first = check(fit(loss, optimizer=torch.optim.Adam)).findings[0]
    assert (first.severity, first.op, first.phase, first.file) == ("critical", op, phase, __file__)


class Log(nn.Module):
    def forward(self, x):
        return {"scores": x.log()}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_inference_output_is_a_sink_but_log_probabilities_are_not(mode):
    def work():
        with mode():
            for value in (1.0, 0.0, -1.0):
                Log()(torch.tensor([value, 0.5]))

    first = check(work).findings[0]
    assert (first.kind, first.step, first.details["sink"]) == ("origin", 2, "the model's output")


@pytest.mark.parametrize("through_data", [False, True])
def test_an_update_written_by_hand_is_a_sink(through_data):
    def work():
        model = nn.Linear(2, 1)
        model(torch.zeros(2)).sum().backward()
        with torch.no_grad():
            weight = model.weight.data if through_data else model.weight
            weight -= model.weight.grad / model.weight.grad.norm()

    first = check(work).findings[0]
    assert (first.kind, first.op, first.phase) == ("origin", "div", "optimizer")


def test_bad_data_is_reported_at_the_step_that_it_spoils():
    def work():
        rows = torch.from_numpy(np.float32([1, 2, math.nan]))
        fit(lambda y, step: (y * rows[step]).sum())()

    first = check(work).findings[0]
    assert (first.phase, first.step, first.details["entered_step"]) == ("data", 2, 0)


def test_a_crash_on_a_bad_value_names_its_origin():
    with pytest.raises(RuntimeError), probe() as running:
        torch.multinomial(torch.zeros(3) / torch.zeros(3), 1)
    assert running.run.status == "failed"
    assert verdicts(running.run) == [("critical", "origin", "div")]


def test_a_scaler_that_never_applies_a_step_is_no_all_clear():
    def work():
        model, scaler = nn.Linear(2, 1, bias=False), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.zeros(2)).sqrt().sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    assert verdicts(check(work)) == [("critical", "origin", "sqrt")]


def test_overflows_that_a_scaler_skips_stay_quiet_with_a_penalty_and_two_optimizers():
    def work():
        model, scaler = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), torch.amp.GradScaler("cpu")
        optimizers = [torch.optim.SGD(layer.parameters(), lr=1e-3) for layer in model[::-1]]
        for _ in range(8):
            model.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(2)).float().sum()
            scaled = torch.autograd.grad(scaler.scale(loss), model[0].weight, create_graph=True)[0]
            scaler.scale(loss + (scaled / scaler.get_scale()).square().sum()).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()

    assert [finding.kind for finding in check(work).findings] == ["scaler_skip"]


class Encoder(nn.Sequential):
    def encode(self, x):
        return self[0](x) / x.sum()


def test_a_method_that_is_not_forward_has_an_output_too():
    run = check(lambda: Encoder(nn.Linear(2, 2)).encode(torch.zeros(2)))
    assert verdicts(run) == [("critical", "origin", "div")]


def test_an_unrelated_crash_is_not_blamed_on_a_live_nan():
    with pytest.raises(RuntimeError), probe() as running:
        metric = torch.zeros(1) / torch.zeros(1)
        torch.ones(2) @ torch.ones(3) + metric
    assert verdicts(running.run) == [("medium", "absorbed", "div")]


def test_a_fault_under_torch_func():
    def work():
        weight = nn.Parameter(torch.zeros(2))
        weight.grad = torch.func.grad(lambda x: x.square().sum().sqrt())(weight.detach())
        torch.optim.SGD([weight], lr=0.1).step()

    first = check(work).findings[0]
    assert (first.kind, first.op, first.phase) == ("origin", "sqrt", "backward")


def grown_through_a_view(x):
    x[0] = 3e38
    return x + x


@pytest.mark.parametrize(
    ("fault", "op"),
    [
        (lambda x: (x * 1e4 * 1e4 * 1e4).half() * 1, "to_copy"),
        (lambda x: (x.half() * 100).mul_(1000), "mul"),
        (lambda x: x.tanh() / 0, "div"),
        (lambda x: x * math.nan, "mul"),
        (lambda x: torch.addcmul(x, x, x, value=1e38), "addcmul"),
        (grown_through_a_view, "add"),
    ],
)
def test_no_fault_hides_in_a_large_tensor(fault, op):
    first = check(fit(lambda y, _: y.sum() + fault(torch.randn(256, 256) * 2).sum())).findings[0]
    assert (first.kind, first.op) == ("origin", op)


@pytest.mark.parametrize("multiply", [torch.mul, torch.Tensor.mul_])
def test_no_jump_hides_in_a_large_tensor(multiply):
    run = check(lambda: multiply(torch.randn(256, 256) * torch.randn(256, 256), 1e6))
    assert verdicts(run) == [("medium", "jump", "mul")]


def fill_in_a_thread(buffer):
    loader = threading.Thread(target=buffer.fill_, args=[300])
    loader.start()
    loader.join()


@pytest.mark.parametrize("fill", [lambda buffer: buffer.numpy().fill(300), fill_in_a_thread])
def test_a_buffer_that_was_filled_out_of_sight_is_screened_when_used(fill):
    def loss(y, _):
        buffer = torch.zeros(256, 256, dtype=torch.half)
        fill(buffer)
        return y.sum() + (buffer * buffer).sum()

    assert verdicts(check(fit(loss))) == [("critical", "origin", "mul")]


def test_a_gradient_that_was_spoilt_through_numpy_spoils_its_weight():
    def work():
        model = nn.Linear(4, 4)
        model(torch.ones(4)).sum().backward()
        model.bias.grad.numpy()[0] = math.nan
        torch.optim.SGD(model.parameters()).step()

    first = check(work).findings[0]
    assert (first.severity, first.phase) == ("critical", "data")


def test_a_jump_is_medium_and_follows_its_threshold():
    work = fit(lambda y, _: y.sum() + (y.detach() * 1e6).sum())
    run = check(work)
    assert verdicts(run) == [("medium", "jump", "mul")] and run.findings[0].details["count"] == 3
    assert verdicts(check(work, jump_threshold=1e7)) == []


def test_with_all_zero_inputs_a_jump_is_the_output_norm():
    assert verdicts(check(lambda: torch.zeros(4) + 1e6)) == [("medium", "jump", "add")]
    assert verdicts(check(lambda: torch.zeros(4) + 1e3)) == []


def test_an_origin_outside_the_filters_is_said_not_blamed():
    run = probed("overflow_check", fit(two_faults), include="Linear")
    assert verdicts(run) == []
    assert any("from outside scope, include and exclude" in note for note in run.notes)


@pytest.mark.parametrize("options", [{"max_findings": 0}, {"jump_threshold": -1}, {"stopp": 1}])
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=f"task.{next(iter(options))}"):
        probe(options=options)
