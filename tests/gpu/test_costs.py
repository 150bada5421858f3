"""What a step costs on an accelerator, counted and not timed."""

import pytest
import torch

from gpu.helpers import step_cost
from support import probed

# The most host waits and launches in one step of the transformer, which takes 363 launches bare.
BUDGETS = {
    "guard": (1, 500),
    "overflow_check": (363, 1_100),
    "grad_probe": (2, 2_000),
    "tensor_check": (2, 10_000),
}


@pytest.mark.parametrize("task", BUDGETS)
def test_a_step_keeps_to_its_budget_and_to_the_bare_steps_weights(stand_in, task):
    cost, (waits, launches) = step_cost(task), BUDGETS[task]
    assert (cost.run.status, cost.run.findings, cost.races) == ("clean", [], 0)
    assert cost.waits <= waits and cost.launches <= launches
    assert all(map(torch.equal, cost.weights, step_cost(None).weights))


@pytest.mark.parametrize(
    ("task", "options", "level"),
    [("grad_probe", None, "mix"), ("tensor_check", {"mode": "overflow"}, "L0")],
)
def test_more_detail_needs_no_more_waits(stand_in, task, options, level):
    assert step_cost(task, options, level=level).waits <= 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("task", "options"),
    [("overflow_check", None), ("grad_probe", None), ("tensor_check", {"mode": "overflow"})],
)
def test_no_task_copies_a_whole_tensor_to_a_wider_dtype(device, stand_in, task, options, dtype):
    weight = torch.nn.Parameter(torch.ones(2048, 2048, dtype=dtype, device=device))
    weight.grad = torch.ones_like(weight)
    peaks = []

    def update():
        with stand_in.counting() as counts:
            torch.optim.SGD([weight], lr=0.5).step()
        peaks.append(counts.extra_memory)

    assert probed(task, update, options).status == "clean"
    assert peaks[0] < weight.nbytes
