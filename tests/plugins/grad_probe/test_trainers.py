"""A trainer of the script's own, which keeps flat copies and steps once for each group."""

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from support.gradient_models import mlp, regression_loss, verdicts, watch


def train(steps, overflows=()):
    model = mlp(2, nn.Tanh)
    groups = [[each.weight for each in model[::2]], [each.bias for each in model[::2]]]
    copies = [parameters_to_vector(group).detach().requires_grad_() for group in groups]
    optimizer = torch.optim.AdamW([{"params": [each]} for each in copies])
    every = optimizer.param_groups
    for step in range(steps):
        (regression_loss(model, step) * (torch.inf if step in overflows else 1)).backward()
        gradients = [parameters_to_vector([each.grad for each in group]) for group in groups]
        model.zero_grad()
        if not all(each.isfinite().all() for each in gradients):
            continue
        for group, copy, gradient, held in zip(groups, copies, gradients, every, strict=True):
            copy.grad, optimizer.param_groups = gradient, [held]
            optimizer.step()
            copy.grad = None
            vector_to_parameters(copy.detach().clone(), group)
        optimizer.param_groups = every


def test_each_group_has_a_series_of_its_own_with_one_row_for_each_iteration():
    run = watch(lambda: train(5, overflows=[2]))
    rows = run.records.query("optimizer == 0 and not skipped")
    series = {name: (set(each["numel"]), list(each["step"])) for name, each in rows.groupby("name")}
    assert series == {
        "optimizer0.group0.param0": ({320}, [0, 1, 3, 4]),
        "optimizer0.group1.param0": ({20}, [0, 1, 3, 4]),
    }
    assert verdicts(run) == []


def test_a_run_that_skips_every_step_fails():
    found = verdicts(watch(lambda: train(6, overflows=range(6))))
    assert [each[:2] for each in found] == [("high", "all_steps_skipped")]
