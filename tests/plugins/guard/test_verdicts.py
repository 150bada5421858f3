"""What the guard says when a step is bad in an unusual way, or cannot be replayed."""

import json
import math
import weakref

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import probe_runner
from probe_guard import history
from support import probed


class Gate(nn.Linear):
    def forward(self, x):
        return super().forward(x) / x.sum(1, keepdim=True)


def batch(is_bad=False):
    x = torch.rand(5, 3) + 0.1
    x[4] *= not is_bad
    return x


def train(loss_of, steps=4, model=None, after_step=None):
    """Returns the work, and its model."""
    model = model or Gate(3, 2)

    def work():
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(steps):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()
            if after_step:
                after_step(model, step)

    return work, model


def bad_at_2(model, step):
    return model(batch(step == 2)).mean()


def first(run):
    found = run.findings[0]
    return found.severity, found.kind, found.op, found.step


def test_the_run_stops_before_the_bad_update():
    work, model = train(bad_at_2)
    run = probed("guard", work, first_step=100)
    assert first(run) == ("critical", "origin", "div", 102)
    assert model.weight.isfinite().all() and not model.weight.grad.isfinite().all()
    assert "Loss by step" in (run.path / "report.html").read_text()
    assert [step for step, _ in history.read(run.path / "rank0")["loss"]] == [100, 101]


def test_without_stop_the_run_goes_on_and_has_one_finding():
    work, model = train(bad_at_2)
    run = probed("guard", work, {"stop": False})
    assert [each.step for each in run.findings] == [2] and model.weight.isnan().any()
    assert any("no longer checked" in note for note in run.notes)


def test_an_ignored_origin_does_not_stop_the_run():
    work, model = train(bad_at_2)
    run = probed("guard", work, ignore=["origin"])
    assert not run.report["stopped"] and run.findings[-1].severity == "info"
    assert model.weight.isnan().any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("bad", [2, 3, None])
def test_inference(mode, bad):
    def work():
        model = Gate(3, 2)
        with mode():
            for step in range(4):
                model(batch(step == bad))

    run = probed("guard", work)
    if bad is None:
        assert run.status == "clean"
        return
    assert first(run) == ("critical", "origin", "div", bad)
    assert run.findings[0].details["sample"] == 4
    assert first(probed("overflow_check", work, replay=run.path)) == first(run)


def test_a_bad_validation_loss_is_traced():
    def validate(model, step):
        with torch.no_grad():
            (model(batch()).sum() / torch.tensor(float(step != 1)) * 0).item()

    assert first(probed("guard", train(lambda m, _: m(batch()).mean(), after_step=validate)[0]))[
        1:
    ] == ("origin", "div", 2)


def test_a_masked_output_costs_one_replay_and_is_noted():
    calls = []

    class Masks(nn.Linear):
        def forward(self, x):
            calls.append(1)
            return super().forward(x).masked_fill(torch.tensor([True, False]), -math.inf)

    def work():
        model = Masks(3, 2)
        with torch.no_grad():
            for _ in range(5):
                model(batch())

    run = probed("guard", work)
    assert run.status == "clean" and len(calls) == 6
    assert "Only a NaN in it counts" in run.notes[0]


def test_a_crash_from_a_nan_is_traced():
    def loss_of(model, step):
        return torch.distributions.Normal(model(batch(step == 2)) * 0, 1, True).rsample().mean()

    with pytest.raises(ValueError, match="loc"), probe_runner.probe("guard") as probe:
        train(loss_of)[0]()
    assert first(probe.run) == ("critical", "origin", "div", 2)


def test_a_step_that_a_replay_cannot_reproduce_is_still_critical():
    calls = iter(range(100))  # State that no tape holds.
    model = Gate(3, 2)
    model.register_forward_hook(lambda _, args, y: y / (next(calls) != 2))
    run = probed("guard", train(lambda m, _: m(batch()).mean(), model=model)[0])
    assert first(run) == ("critical", "unreproduced", None, 2)
    assert "steps=[1-2]" in run.findings[0].details["remedy"]
    again = probed("guard", train(lambda m, _: m(batch()).mean())[0], replay=run.path)
    assert again.status == "failed" and "says nothing about a fix" in again.report["error"]


def test_a_step_that_cannot_be_taped_is_still_critical():
    def loss_of(model, step):
        return torch.vmap(torch.log)(model(batch()).abs() * (step != 2)).mean()

    run = probed("guard", train(loss_of)[0])
    assert first(run) == ("critical", "unreproduced", None, 2)
    assert "torch.func" in run.findings[0].details["cause"]


@pytest.mark.parametrize("steps", [2, 4])
def test_a_weight_that_the_script_spoils_is_blamed_on_that_line(steps):
    def renormalise(model, step):
        model.bias.data.div_(float(step != 1))

    run = probed("guard", train(lambda m, _: m(batch()).mean(), steps, after_step=renormalise)[0])
    found = run.findings[0]
    assert (found.severity, found.phase) == ("critical", "optimizer")
    assert "Parameter bias" in found.message and "div_" in found.details["source"]


@pytest.mark.parametrize("is_curable", [True, False])
def test_a_scaler_that_keeps_skipping(is_curable):
    def work():
        model, scaler = nn.Linear(3, 2), torch.amp.GradScaler("cpu", init_scale=2.0**26)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(14):
            optimizer.zero_grad()
            y = model(batch()).half().float()
            scaler.scale((y if is_curable else (y * 0).sqrt()).mean()).backward()
            scaler.step(optimizer)
            scaler.update()

    run = probed("guard", work)
    if is_curable:
        assert run.status == "clean" and run.findings[0].details["count"] > 5
    else:
        assert first(run) == ("critical", "origin", "sqrt", 4)
        assert first(probed("overflow_check", work, replay=run.path)) == first(run)


def test_a_spike_is_medium_and_can_be_saved():
    def loss_of(model, step):
        return model(batch() * (1000 if step == 15 else 1)).square().mean()

    def work():
        train(loss_of, 16, nn.Linear(3, 2))[0]()

    run = probed("guard", work, {"capsule_on_spike": True})
    assert [(each.severity, each.kind, each.step) for each in run.findings] == [
        ("medium", "spike", 15)
    ]
    records = probed("tensor_check", work, replay=run.path, level="L0").records
    assert set(records["step"]) == {15} and records["max"].max() > 100


def test_history_is_bounded_and_keeps_peaks_and_the_last_steps(tmp_path):
    kept = history.History()
    for step in range(20_000):
        kept.add(step, "loss", 9.0 if step == 777 else 1.0)
    kept.write(tmp_path)
    points = json.loads((tmp_path / history.FILE).read_text())["loss"]
    assert len(points) <= history.MAX_POINTS + history.RECENT and [777, 9.0] in points
    assert [step for step, _ in points[-100:]] == list(range(19_900, 20_000))


def test_the_tape_holds_no_activation():
    alive = []

    def loss_of(model, step):
        y = model(batch()).exp()
        alive.append(weakref.ref(y))
        return y.sum().log()

    def after_backward(optimizer, args, kwargs):
        assert all(each() is None for each in alive)

    with register_optimizer_step_pre_hook(after_backward):
        assert probed("guard", train(loss_of)[0]).status == "clean"


def test_a_loss_that_the_script_skips_is_medium():
    def work():
        model = nn.Linear(3, 2)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(4):
            loss = (model(batch()) / batch(step == 2).sum(1, keepdim=True)).mean()
            if torch.isfinite(loss):
                loss.backward()
                optimizer.step()

    assert first(probed("guard", work)) == ("medium", "absorbed", "div", 2)


def test_a_validation_loss_that_is_summed_is_traced_to_its_batch():
    def validate(model, step):
        with torch.no_grad():
            total = sum(model(batch()).mean() * batch(at == 1).log().sum() * 0 for at in range(12))
        total.item()

    run = probed("guard", train(lambda m, _: m(batch()).mean(), after_step=validate)[0])
    assert first(run)[:3] == ("critical", "origin", "log")


def test_an_evaluation_without_no_grad_is_checked_and_its_batches_are_let_go():
    def validate(model, step):
        for at in range(20):
            held.append(weakref.ref(x := batch(at == 19)))
            model(x)
        held[:] = [each for each in held if each() is not None]

    held = []
    run = probed("guard", train(lambda m, _: m(batch()).mean(), 1, after_step=validate)[0])
    assert first(run)[:3] == ("critical", "origin", "div") and len(held) <= 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_an_op_inside_a_torchscript_loss_is_named():
    ratio = torch.jit.trace(lambda x, by: (x / by).mean(), (torch.ones(5, 2), torch.ones(())))
    work, _ = train(lambda model, step: ratio(model(batch()), torch.tensor(step - 2.0)))
    assert first(probed("guard", work)) == ("critical", "origin", "div", 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda m: torch.jit.trace(m, batch())])
def test_a_torchscript_model_is_replayed(convert):
    model = convert(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    work, _ = train(lambda model, step: model(batch()).pow(3).sum() / (step - 2), model=model)
    run = probed("guard", work)
    assert first(run) == ("critical", "origin", "div", 2)
    assert run.findings[0].details["same_loss"] and run.findings[0].details["capsule"]


@pytest.mark.parametrize("bad_step", [None, 2])
def test_a_step_under_vmap_is_checked_though_it_cannot_be_taped(bad_step):
    def loss_of(model, step):
        return torch.func.vmap(model)(batch(step == bad_step)[:, None]).mean()

    found = probed("guard", train(loss_of)[0]).findings
    assert [(each.kind, each.step) for each in found] == [("unreproduced", 2)] * bool(bad_step)


def test_an_error_in_taping_loses_only_the_replay():
    class Settings(dict):
        def items(self):
            raise NotImplementedError

    class Model(Gate):
        def forward(self, x, settings):
            return super().forward(x)

    work, _ = train(lambda m, step: m(batch(step == 2), Settings(a=1)).mean(), model=Model(3, 2))
    run = probed("guard", work)
    assert first(run) == ("critical", "unreproduced", None, 2)
    assert "taping it raised NotImplementedError" in run.findings[0].details["cause"]


def test_an_update_that_divides_by_a_zero_gradient_is_named():
    class Normalized(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= weight.grad / weight.grad.norm()

    def work():
        model = nn.Linear(3, 2)
        optimizer = Normalized(model.parameters())
        for step in range(4):
            optimizer.zero_grad()
            (model(batch()).sum() * (step != 2)).backward()
            optimizer.step()

    assert first(probed("guard", work)) == ("critical", "origin", "div", 2)


def test_a_model_with_an_expanded_buffer_is_replayed():
    work, model = train(bad_at_2)
    model.register_buffer("positions", torch.arange(3).expand(2, 3))
    assert first(probed("guard", work)) == ("critical", "origin", "div", 2)
