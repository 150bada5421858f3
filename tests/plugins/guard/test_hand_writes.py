"""Scripts that write their weights or gradients themselves, or drop them before the run ends."""

import copy
import gc
import math

import pytest
import torch
from torch import nn

from support import probed


def first(run):
    found = run.findings[0]
    return found.severity, found.kind, found.op, found.step


def flat_at_2(model, step):
    """A loss whose gradients are all zero at step 2."""
    return model(torch.rand(5, 3)).sum() * (step != 2)


def sharpness_aware():
    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(4):
        flat_at_2(model, step).backward()
        with torch.no_grad():
            shift = model.weight.grad / model.weight.grad.norm()
            model.weight.add_(shift)
        optimizer.zero_grad()
        model(torch.rand(5, 3)).sum().backward()
        with torch.no_grad():
            model.weight.sub_(shift)
        optimizer.step()
        optimizer.zero_grad()


def assigned_gradients():
    model = nn.Linear(3, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(4):
        [gradient] = torch.autograd.grad(flat_at_2(model, step), model.weight)
        model.weight.grad = gradient / gradient.norm()
        optimizer.step()


def no_module():
    weight = torch.ones(5, 2, requires_grad=True)
    for step in range(4):
        flat_at_2(weight.T.matmul, step).backward()
        with torch.no_grad():
            weight -= 0.1 * (weight.grad / weight.grad.norm())
        weight.grad = None


def cleared_in_place():
    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(4):
        (model(torch.rand(5, 3)).sum() / (step - 2)).backward()
        optimizer.step()
        for weight in model.parameters():
            weight.grad.zero_()


def fast_weights():
    model = nn.Linear(3, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(4):
        [gradient] = torch.autograd.grad(flat_at_2(model, step), model.weight, create_graph=True)
        fast = {"weight": model.weight - gradient / gradient.norm()}
        torch.func.functional_call(model, fast, torch.rand(5, 3)).sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    "work", [sharpness_aware, assigned_gradients, no_module, cleared_in_place, fast_weights]
)
def test_the_op_is_named_however_the_script_handles_its_weights(work):
    assert first(probed("guard", work)) == ("critical", "origin", "div", 2)


def test_a_frozen_average_that_a_later_write_spoils_is_not_blamed_on_the_data():
    def work():
        model = nn.Linear(3, 2)
        teacher = copy.deepcopy(model).requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(4):
            x = torch.rand(5, 3)
            (model(x) - teacher(x)).sum().backward()
            optimizer.step()
            teacher.weight.data.lerp_(model.weight.data, 0.1)
            teacher.bias.data.mul_(math.nan if step == 1 else 0.9)

    [finding] = probed("guard", work).findings
    assert (finding.severity, finding.kind) == ("critical", "unreproduced")
    assert "bias" in finding.message and "mul_" in finding.details["source"]


def test_a_mask_written_to_a_weight_is_no_fault():
    def work():
        model, mask = nn.Linear(3, 2), nn.Parameter(torch.zeros(2), requires_grad=False)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for _ in range(4):
            (model(torch.rand(5, 3)) + mask).softmax(1)[:, 0].sum().backward()
            optimizer.step()
            mask.copy_(torch.tensor([0, -math.inf]))

    assert probed("guard", work).findings == []


def test_the_last_update_is_checked_though_the_model_is_gone():
    def work():
        model = nn.Linear(3, 2)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(3):
            optimizer.param_groups[0]["lr"] = math.nan if step == 2 else 1e-3
            model(torch.rand(5, 3)).sum().backward()
            optimizer.step()
        del model, optimizer
        gc.collect()

    assert first(probed("guard", work)) == ("critical", "unreproduced", None, 2)


def test_every_closure_of_lbfgs_replays_the_same():
    def work():
        model, x = nn.Linear(3, 2), torch.rand(5, 3)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = model(x).tanh().square().sum()
            loss.backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)

    run = probed("guard", work, {"verify_replay": True})
    assert [each.kind for each in run.findings] == ["replay_verified"]


def test_steps_replay_with_spectral_norm_and_an_averaged_model():
    def work():
        layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        model = nn.Sequential(layer, nn.BatchNorm1d(4))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        average = torch.optim.swa_utils.AveragedModel(model)
        for _ in range(3):
            model(torch.rand(5, 4)).pow(3).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            average.update_parameters(model)

    [finding] = probed("guard", work, {"verify_replay": True}).findings
    assert finding.details["replays"] == 3
