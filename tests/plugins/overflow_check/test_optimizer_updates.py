"""Every kernel of an optimizer's update is screened."""

import math

import pytest
import torch
from torch import nn

from support import probed

SPOILT_STEP = 2


def train(spoil=None, after=None, hook=None):
    """`spoil` runs just before the update of `SPOILT_STEP`, and `after` just after."""

    def work():
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        adam = torch.optim.AdamW(model.parameters(), lr=1e-4)
        if hook:
            adam.register_step_post_hook(lambda *_: hook(model.bias, step))
        for step in range(4):
            adam.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            if spoil and step == SPOILT_STEP:
                spoil(adam, model.bias)
            adam.step()
            if after and step == SPOILT_STEP:
                after(model.bias)

    return probed("overflow_check", work, {})


def first(run):
    finding = run.findings[0]
    return finding.kind, finding.op, finding.phase, finding.step


def test_a_healthy_update_is_screened_with_or_without_a_hook():
    plain, hooked = train(), train(hook=lambda *_: None)
    assert not plain.findings and not hooked.findings
    assert plain.processes[0].state.observed == hooked.processes[0].state.observed


def without_eps(adam, parameter):
    adam.param_groups[0]["eps"] = 0.0
    for tensor in (parameter.grad, *(adam.state[parameter][k] for k in ("exp_avg", "exp_avg_sq"))):
        tensor.zero_()


@pytest.mark.parametrize(
    ("spoil", "op"),
    [
        (lambda _, parameter: parameter.grad.fill_(1e30), "addcmul"),
        (lambda adam, parameter: adam.state[parameter]["exp_avg_sq"].fill_(-1), "sqrt"),
        (lambda adam, _: adam.param_groups[0].update(lr=math.nan), "mul"),
        (without_eps, "addcdiv"),
    ],
)
def test_a_fault_in_an_update_is_traced_to_its_kernel(spoil, op):
    assert first(train(spoil)) == ("origin", op, "optimizer", SPOILT_STEP)


def test_a_jump_in_an_update_is_seen():
    def spoil(adam, parameter):
        adam.param_groups[0]["lr"] = 0.1
        adam.state[parameter]["exp_avg"].fill_(1)
        adam.state[parameter]["exp_avg_sq"].zero_()
        parameter.grad.zero_()

    assert first(train(spoil)) == ("jump", "addcdiv", "optimizer", SPOILT_STEP)


def test_a_step_hook_is_watched():
    run = train(hook=lambda parameter, step: parameter.data.div_(int(step != SPOILT_STEP)))
    assert first(run)[:2] == ("origin", "div")


def test_a_write_just_after_the_update_is_watched():
    assert first(train(after=lambda parameter: parameter.data.div_(0)))[:2] == ("origin", "div")
