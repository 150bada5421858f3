"""Steps of loops that do not simply call one optimizer once: each must count its iterations."""

import pytest
import torch
from torch import nn

from support.recorder import record

ITERATIONS = 4


def descend(parameters):
    with torch.no_grad():
        for each in parameters:
            each -= 0.1 * each.grad
            each.grad = None


def one_model():
    model = nn.Linear(4, 1)
    for _ in range(ITERATIONS):
        model(torch.ones(4)).cos().sum().backward()
        descend(model.parameters())


def two_models_and_a_loss_module():
    encoder, decoder, criterion = nn.Linear(4, 2), nn.Linear(2, 4), nn.MSELoss()
    for _ in range(ITERATIONS):
        criterion(decoder(encoder(torch.ones(4))).cos(), torch.ones(4)).backward()
        descend([*encoder.parameters(), *decoder.parameters()])


def no_module():
    weight = torch.ones(4, requires_grad=True)
    for _ in range(ITERATIONS):
        (torch.ones(4) @ weight).cos().backward()
        descend([weight])


def through_data():
    weight = torch.ones(4, requires_grad=True)
    for _ in range(ITERATIONS):
        (torch.ones(4) @ weight).cos().backward()
        weight.data -= 0.1 * weight.grad
        weight.grad.zero_()


def functional():
    weight = torch.ones(4, requires_grad=True)
    for _ in range(ITERATIONS):
        (gradient,) = torch.autograd.grad(weight.sum().cos(), weight)
        weight = (weight.detach() - 0.1 * gradient).requires_grad_()


def with_a_penalty():
    model = nn.Linear(4, 1)
    for _ in range(ITERATIONS):
        x = torch.ones(4, requires_grad=True)
        score = model(x).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        (score + slope.norm()).cos().backward()
        descend(model.parameters())


def one_step_for_each_group():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD([{"params": [each]} for each in model.parameters()])
    groups = optimizer.param_groups
    for _ in range(ITERATIONS):
        model(torch.ones(4)).cos().sum().backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()


def skipping_by_hand():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for factor in (1.0, torch.inf, torch.nan, 1.0):
        (model(torch.ones(4)).cos().sum() * factor).backward()
        if model.weight.grad.isfinite().all():
            optimizer.step()
        optimizer.zero_grad()


LOOPS = [
    one_model, two_models_and_a_loss_module, no_module, through_data, functional, with_a_penalty,
    one_step_for_each_group, skipping_by_hand,
]  # fmt: skip


def steps_of_cos(seen):
    return [each.step for each in seen.calls if (each.op, each.phase) == ("cos", "forward")]


@pytest.mark.parametrize("level", ["L1", "L2"])
@pytest.mark.parametrize("loop", LOOPS)
def test_each_iteration_is_one_step(loop, level):
    seen = record(loop, level=level)
    assert steps_of_cos(seen) == list(range(ITERATIONS))
    assert seen.state.steps == ITERATIONS


@pytest.mark.parametrize("loop", LOOPS)
def test_a_chosen_step_is_that_iteration(loop):
    seen = record(loop, steps=[2])
    assert steps_of_cos(seen) == [2]
    assert seen.state.steps == ITERATIONS


def test_an_update_by_hand_belongs_to_the_step_of_its_gradient():
    updates = [each for each in record(no_module).calls if each.op == "sub_"]
    assert [(each.step, each.phase) for each in updates] == [(n, "optimizer") for n in range(4)]


def test_gradients_that_are_thrown_away_for_being_non_finite_are_a_skipped_step():
    updates = record(skipping_by_hand).updates
    assert [each.skipped for each in updates] == [False, True, True, False]
