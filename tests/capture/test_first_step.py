"""A resumed run reports the trainer's own step numbers."""

import pytest
import torch

from probe_runner.errors import UsageError
from support import probed


def resumed(optimizer_class=torch.optim.Adam):
    """Train seven steps, and return a loop that goes on from there and fails at its third."""

    def train(steps, state=None, bad=None):
        model = torch.nn.Linear(2, 1)
        optimizer = optimizer_class(model.parameters(), lr=0.1)
        if state:
            optimizer.load_state_dict(state)
        for step in range(steps):
            loss = model(torch.ones(2)).square().sum()
            (torch.log(-loss - 1) if step == bad else loss).backward()
            optimizer.step()
        return optimizer.state_dict()

    state = train(7)
    return lambda: train(4, state, bad=2)


@pytest.mark.parametrize(("first_step", "step"), [(0, 2), (40_000, 40_002), ("Auto", 9)])
def test_findings_carry_the_trainers_step(first_step, step):
    run = probed("overflow_check", resumed(), first_step=first_step)
    assert [(each.op, each.step) for each in run.findings] == [("log", step)]


def test_steps_are_chosen_by_the_trainers_numbers():
    run = probed("tensor_check", resumed(), first_step="auto", level="L0", steps=[1, 8])
    assert set(run.records["step"]) == {8}
    assert "steps: the run had 4, from 7, so 1 matched nothing." in run.notes


def test_an_optimizer_that_keeps_no_count_is_noted():
    run = probed("overflow_check", resumed(torch.optim.SGD), first_step="auto")
    assert run.findings[0].step == 2
    assert any("first_step=N" in note for note in run.notes)


def test_a_members_sampled_steps_count_from_the_first_step():
    run = probed("checkup", resumed(), first_step=500)
    assert any("It checked steps 500-502 of the run's 3" in note for note in run.notes)


@pytest.mark.parametrize("value", [-1, "soon", 1.5])
def test_a_value_that_is_no_step_is_refused(value):
    with pytest.raises(UsageError, match="first_step"):
        probed("overflow_check", resumed(), first_step=value)
