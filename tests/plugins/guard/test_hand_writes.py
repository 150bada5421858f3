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
    weight = torch.ones(3, 2, requires_grad=True)
    for step in range(4):
        flat_at_2(lambda x: x @ weight, step).backward()
        with torch.no_grad():
            weight -= 0.1 * (weight.grad / weight.grad.norm())
        weight.grad = None


@pytest.mark.parametrize("work", [sharpness_aware, assigned_gradients, no_module])
def test_the_op_behind_a_written_value_is_named(work):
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
