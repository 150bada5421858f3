"""Record names, steps, phases and filters, seen through a toy task."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import probe_runner
from support.recorder import record


class Net(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.h = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))

    def forward(self, x, scale=None):
        for layer in self.h:
            x = x + layer(x).tanh()
        return x if scale is None else x * scale


def training(steps=2, depth=2):
    def work():
        model = Net(depth)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(steps):
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()

    return work


def test_modules_are_named_by_path_and_counted_per_step():
    assert record(training(), level="L0").names(step=1) == [
        "Module.h.0.Linear.forward.0",
        "Module.h.1.Linear.forward.0",
        "Module.Net.forward.0",
        "Module.h.1.Linear.backward.0",
        "Module.h.0.Linear.backward.0",
        "Module.Net.backward.0",
    ]


def test_api_calls_are_named_by_family():
    def work():
        x = torch.eye(2)
        torch.linalg.solve(x, F.relu(x) + x.T)
        F.conv1d(x[None], x[..., None])
        assert x.size(0) == x.shape[0]

    assert record(work).names() == [
        "Torch.eye.0.forward",
        "Functional.relu.0.forward",
        "Tensor.T.0.forward",
        "Tensor.add.0.forward",
        "Torch.linalg_solve.0.forward",
        "Tensor.__getitem__.0.forward",
        "Tensor.__getitem__.1.forward",
        "Functional.conv1d.0.forward",
    ]


@pytest.mark.parametrize("level", ["L1", "L2", "mix"])
def test_every_phase_is_captured_with_its_site(level):
    calls = [call for call in record(training(), level=level).calls if call.step == 1]
    assert {call.phase for call in calls} == {"forward", "backward", "optimizer"}
    tanh = [call for call in calls if call.op.startswith("tanh")]
    assert {call.phase for call in tanh} == {"forward", "backward"}
    assert {(call.site.file, call.site.line, call.module) for call in tanh} == {(__file__, 22, "")}


@pytest.mark.parametrize("in_place", [False, True])
def test_backward_record_holds_only_the_gradient_through_that_call(in_place):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=in_place))
    x = torch.randn(2, 3, 4, requires_grad=True)
    seen = record(lambda: (x + model(x)).sum().backward(), level="mix")
    upstream = (model(x) > 0).float()
    linear = seen["Module.0.Linear.backward.0"].tensors
    assert torch.equal(linear["input.0"], upstream)
    torch.testing.assert_close(linear["output.0"], upstream @ model[0].weight)
    assert torch.equal(linear["parameter_grad.weight"], model[0].weight.grad)
    assert torch.equal(seen["Module.1.ReLU.backward.0"].tensors["output.0"], upstream)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)
    backward = staticmethod(lambda context, gradient: gradient * 2)


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="there the alias is a C function")
def test_a_custom_function_is_seen_through_an_earlier_alias():
    double, x = Double.apply, torch.ones((), requires_grad=True)
    names = record(lambda: double(x).backward()).names()
    assert names[-2:] == ["Autograd.Double.0.forward", "Autograd.Double.0.backward"]


def test_keyword_arguments_have_slots():
    seen = record(lambda: Net()(torch.ones(4), scale=torch.tensor(2.0)), level="L0")
    assert list(seen["Module.Net.forward.0"].tensors) == ["input.0", "input.scale", "output.0"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_modules_get_backward_records(reentrant):
    model, x = Net(), torch.ones(4, requires_grad=True)
    seen = record(
        lambda: checkpoint(model, x, use_reentrant=reentrant).sum().backward(), level="L0"
    )
    assert any(name.startswith("Module.h.0.Linear.backward") for name in seen.names())
    assert {call.step for call in seen.calls} == {0}


def test_paths_stay_unique_with_several_models():
    def work():
        first = Net(1)
        for model in (first, copy.deepcopy(first), Net(1)):
            model(torch.ones(4))

    modules = [call.module for call in record(work, level="L0").calls]
    assert modules == ["h.0", "", "Net_2.h.0", "Net_2", "Net_3.h.0", "Net_3"]


@pytest.mark.parametrize("built", ["before", "under", "copied"])
def test_children_have_paths_when_the_root_is_never_called(built):
    early = Net()

    def work():
        model = {"before": lambda: early, "under": Net, "copied": lambda: copy.deepcopy(early)}
        kept = model[built]()
        kept.h[1](torch.ones(4))

    assert record(work, level="L0").names() == ["Module.h.1.Linear.forward.0"]


def steps_of(seen, name):
    return [call.step for call in seen.calls if call.name.startswith(name)]


def test_accumulation_stays_in_one_step_with_an_earlier_optimizer():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def work():
        for index in range(4):
            model(torch.ones(4)).sum().backward()
            if index % 2:
                optimizer.step()

    assert steps_of(record(work, level="L0"), "Module.Net.forward") == [0, 0, 1, 1]
    seen = record(work, level="L0", step_on="forward")
    assert steps_of(seen, "Module.Net.backward") == [0, 1, 2, 3]


def test_without_an_optimizer_each_call_is_a_step():
    model = Net()
    seen = record(lambda: [model(torch.ones(4)) for _ in range(3)], level="L0")
    assert steps_of(seen, "Module.Net") == [0, 1, 2]


@pytest.mark.parametrize(("forward_between", "expected"), [(False, 2), (True, 4)])
def test_second_optimizer_shares_the_step_unless_a_forward_comes_between(forward_between, expected):
    def work():
        model = Net()
        first, second = (torch.optim.SGD(layer.parameters(), lr=0.1) for layer in model.h)
        for _ in range(2):
            model(torch.ones(4)).sum().backward()
            first.step()
            if forward_between:
                model(torch.ones(4))
            second.step()

    seen = record(work)
    assert seen.state.steps == expected
    assert [update.step for update in seen.updates] == [each * expected // 4 for each in range(4)]
    assert len({(call.step, call.name) for call in seen.calls}) == len(seen.calls)


@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_is_a_step(fused):
    def work():
        model, scaler = Net(), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        for factor in (1e38, 1.0):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(4)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()

    updates = record(work, level="L0").updates
    assert [(update.step, update.skipped) for update in updates] == [(0, True), (1, False)]


def test_a_closure_runs_in_its_own_phases():
    def work():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer.step(lambda: model(torch.ones(4)).sum().backward())

    seen = record(work)
    assert seen["Tensor.tanh.0.forward"].phase == "forward"
    assert seen.calls[-1].phase == "optimizer"


def test_steps_go_on_after_an_optimizer_raised():
    def work():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for _ in range(2):
            model(torch.ones(4)).sum().backward()
            optimizer.step()

    assert steps_of(record(work, level="L0"), "Module.Net.forward") == [0, 1]


def test_manual_steps():
    def work():
        training(steps=2)()
        probe_runner.step()
        torch.zeros(1)

    seen = record(work, step_on="manual")
    assert steps_of(seen, "Tensor.sum") == [0] * 4 and steps_of(seen, "Torch.zeros") == [1]


def test_modes_are_off_outside_the_chosen_steps():
    active = []

    def work():
        model = Net()
        for _ in range(5):
            model(torch.ones(4))
            active.append(torch._C._len_torch_function_stack())

    assert {call.step for call in record(work, steps=[0, "2-3"]).calls} == {0, 2, 3}
    assert active == [1, 0, 1, 1, 0]


def test_a_matched_module_brings_its_calls_and_nothing_is_renumbered():
    seen = record(training(1, depth=11), include=["h.1", "absent"], exclude="backward")
    assert seen.names() == ["Functional.linear.1.forward"]
    assert seen.state.unmatched == ["include: absent matched nothing."]


def test_scope_is_a_window_in_each_step():
    seen = record(training(), scope=["Tensor.add.1.forward", "Tensor.add.1.backward"])
    window = ["Tensor.add.1.forward", "Tensor.sum.0.forward", "Tensor.sum.0.backward"]
    assert seen.names() == [*window, "Tensor.add.1.backward"] * 2


def test_scope_ends_that_are_missing_or_swapped_are_said():
    missing = record(training(), scope=["Tensor.add.0.forward", "Tensor.cos.0.forward"])
    assert missing.state.unmatched == ["scope: Tensor.cos.0.forward matched nothing."]
    swapped = record(training(), scope=["Tensor.add.1.forward", "Tensor.add.0.forward"])
    assert "Swap them" in swapped.state.unmatched[0]


def test_stack_depth_limits_the_frames():
    assert len(record(training(), stack_depth=1)["Tensor.tanh.0.forward"].site.stack) == 2


@pytest.mark.filterwarnings("ignore:flex_attention")
def test_higher_order_operators_run():
    from torch.nn.attention.flex_attention import flex_attention

    def work():
        q = torch.linspace(0, 1, 64).view(1, 1, 4, 16)
        results.append(torch.cond(q.sum() > 0, torch.sin, torch.cos, (q,)))
        results.append(flex_attention(q, q, q))

    results = []
    for level in ("mix", "L2"):
        record(work, level=level)
    q = torch.linspace(0, 1, 64).view(1, 1, 4, 16)
    for branch, attended in (results[:2], results[2:]):
        assert torch.equal(branch, q.sin())
        torch.testing.assert_close(attended, F.scaled_dot_product_attention(q, q, q))
