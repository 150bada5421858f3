"""Making an API call, a kernel or a module's kernels again."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import probe_runner
from probe_runner.observing import Skip, begin_rerun, isolated
from probe_runner.replay.rng import RandomState
from probe_tensor_check import observe as borrowed


@pytest.fixture
def kept(monkeypatch, tmp_path):
    """Run `work`, and give the rerun and the results of the last call of `op`."""

    def keep(work, op, level="L1"):
        found, reruns = [], []

        def before_call(call):
            if call.op == op:
                try:
                    reruns.append(begin_rerun(call))
                except Skip as skip:
                    found.append(skip)

        def after_call(call):
            if call.op == op and reruns:
                rerun = reruns.pop()
                found.append((rerun, [each.detach().clone() for each in rerun.finish(call)]))

        @contextlib.contextmanager
        def observe(session, options):
            session.table("records", borrowed.COLUMNS)
            session.subscribe(
                before_call=before_call,
                after_call=after_call,
                before_kernel=lambda kernel: [each.before_kernel(kernel, {}) for each in reruns],
                after_kernel=lambda kernel: [each.after_kernel(kernel, {}) for each in reruns],
            )
            yield

        monkeypatch.setattr(borrowed, "observe", observe)
        with probe_runner.probe("tensor_check", level=level, output_dir=tmp_path):
            work()
        if isinstance(found[-1], Skip):
            raise found[-1]
        return found[-1]

    return keep


def again(rerun, change=torch.clone, widen=None):
    inputs = [change(each) for each in rerun.inputs]
    with isolated(rerun.autocast), rerun.guarded(inputs):
        return rerun.run(inputs, widen)


def test_a_call_runs_on_other_inputs_and_a_repeated_tensor_is_one_input(kept):
    x = torch.tensor([1.0, 2.0])
    rerun, _ = kept(lambda: torch.cat([x, x], dim=0), "cat")
    assert rerun.slots == {"input.0.0": 0, "input.0.1": 0}
    assert again(rerun, torch.neg)[0].tolist() == [-1, -2, -1, -2]


@pytest.mark.parametrize("level", ["L1", "L2"])
def test_an_in_place_call_keeps_the_values_that_it_began_with(kept, level):
    x = torch.ones(2)
    rerun, _ = kept(lambda: x.mul_(3), "mul_", level)
    assert again(rerun)[0].tolist() == x.tolist() == [3, 3]


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * random.random() + torch.rand(64)


@pytest.mark.parametrize(
    ("work", "op", "level"),
    [(F.dropout, "dropout", "L1"), (nn.Dropout(), "Dropout", "L0"), (Noisy, "Noisy", "L1")],
)
def test_a_rerun_draws_the_same_numbers_and_moves_no_generator(kept, work, op, level):
    rerun, results = kept(
        lambda: (Noisy.apply if work is Noisy else work)(torch.ones(64)), op, level
    )
    state = RandomState(python_and_numpy=True)
    assert torch.equal(again(rerun)[0], results[0])
    assert not state.has_moved()


def test_widen_replaces_a_dtype_argument(kept):
    rerun, _ = kept(lambda: torch.ones(2).sum(dtype=torch.bfloat16), "sum")
    assert rerun.dtypes == {torch.float32, torch.bfloat16}
    assert again(rerun, widen=lambda dtype: torch.float64)[0].dtype is torch.float64


def test_a_call_that_takes_a_callback_is_refused(kept):
    with pytest.raises(Skip, match="may hold state"):
        kept(lambda: torch.ones(2).apply_(abs), "apply_")


def test_an_overwritten_input_is_replaced_or_refused(kept):
    x = torch.ones(2)
    rerun, _ = kept(x.exp, "exp")
    x.zero_()
    with pytest.raises(Skip, match="overwritten"):
        rerun.restore_inputs(None)
    rerun.restore_inputs(lambda number: torch.ones(2))
    assert rerun.inputs[0].tolist() == [1, 1]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.calls += 1
        self.total.add_(x)
        return x * (x > 0)


def test_a_module_is_not_called_again_and_keeps_its_decisions(kept):
    gate, x = Gate(), torch.tensor([1.0, -2.0])
    rerun, _ = kept(lambda: gate(x), "Gate", "L0")
    assert again(rerun, torch.neg)[0].tolist() == [-1, 0]
    assert (gate.calls, gate.total.tolist()) == (1, [1, -2])
    assert rerun.keeps_results and rerun.writes
    assert [each.info.name for each in rerun.operations] == ["add", "gt", "mul"]
