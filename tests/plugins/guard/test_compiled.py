"""Compiled code stays compiled, with the graphs of a bare run."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import probed

GRAPHS = []


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    GRAPHS.clear()


def counting(graph, inputs):
    GRAPHS.append([str(node.target) for node in graph.graph.nodes if node.op.startswith("call")])
    return graph.forward


def naive_softplus(x):
    return torch.log(1 + torch.exp(x))


def miscompiling(graph, inputs):
    for node in graph.graph.nodes:
        if node.target is F.softplus:
            node.target = naive_softplus
    graph.recompile()
    return graph.forward


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        x = F.softplus(self.first(x.sqrt()))
        torch._dynamo.graph_break()
        return self.last(x)


def training(form, backend, scale_at_2=1.0, models=None):
    def work():
        torch.manual_seed(0)
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        forward = torch.compile(model, backend=backend) if form == "module" else model
        if form == "in place":
            model.compile(backend=backend)
        if form == "part":
            model.first = torch.compile(nn.Sequential(model.first, nn.Softplus()), backend=backend)

        def loss_of(x):
            return forward(x).mean()

        loss_of = torch.compile(loss_of, backend=backend) if form == "function" else loss_of

        def update():
            optimizer.step()

        update = torch.compile(update, backend=backend) if form == "update" else update

        def train_step(x):
            optimizer.zero_grad()
            loss_of(x).backward()
            update()

        train_step = torch.compile(train_step, backend=backend) if form == "step" else train_step
        for step in range(4):
            train_step(torch.rand(8, 4) * (scale_at_2 if step == 2 else 1))
        if models is not None:
            models.append(model)

    return work


FORMS = ["module", "in place", "part", "function", "step", "update"]


@pytest.mark.parametrize("form", FORMS)
def test_graphs_and_weights_equal_a_bare_runs(form):
    models = []
    training(form, counting, models=models)()
    bare = GRAPHS.copy()
    GRAPHS.clear()
    torch.compiler.reset()
    run = probed("guard", training(form, counting, models=models))
    assert bare and bare == GRAPHS
    assert (run.status, run.notes, run.report["summary"][:15]) == ("clean", [], "Checked 4 steps")
    assert all(map(torch.equal, *(each.parameters() for each in models)))


@pytest.mark.parametrize("form", FORMS)
def test_a_fault_that_eager_has_too_is_traced_to_its_op(form):
    run = probed("guard", training(form, counting, -1.0))
    assert run.notes == []
    replayed = probed("overflow_check", training(form, counting), replay=run.path)
    for found in (run.findings[0], replayed.findings[0]):
        assert (found.kind, found.op, found.step) == ("origin", "sqrt", 2)


@pytest.mark.parametrize("form", ["module", "function"])
def test_a_fault_of_the_compiler_is_compiled_only_until_it_is_fixed(form):
    run = probed("guard", training(form, miscompiling, 1e6))
    replayed = probed("overflow_check", training(form, miscompiling), replay=run.path)
    for found in (run.findings[0], replayed.findings[0]):
        assert (found.severity, found.kind, found.step) == ("critical", "compiled_only", 2)
        assert ("forward(x)" if form == "module" else "loss_of(x)") in found.details["source"]
    fixed = probed("overflow_check", training(form, counting), replay=run.path)
    assert fixed.report["error"] is None and not any(f.reaches("high") for f in fixed.findings)
