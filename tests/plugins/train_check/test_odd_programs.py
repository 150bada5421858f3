"""Healthy programs that use torch's less common features. None may fail the probe or be changed."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from plugins.train_check.loops import Parts, check, fit

pytestmark = pytest.mark.filterwarnings("ignore")


def sparse_gradients():
    model = nn.Embedding(9, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    for _ in range(5):
        optimizer.zero_grad(set_to_none=False)
        model(torch.randint(9, (5, 3))).square().sum().backward()
        optimizer.step()
    return model


def lazy_and_complex_weights():
    model = nn.Sequential(nn.LazyLinear(4, dtype=torch.cfloat))
    model.unused = nn.LazyLinear(2)
    fit(model[0], lambda: model[0](torch.randn(5, 3, dtype=torch.cfloat)).abs().sum())
    return model[0]


def packed_sequences():
    model = nn.LSTM(3, 4)
    fit(model, lambda: model(pack_sequence([torch.randn(n, 3) for n in (4, 3, 1)]))[1][0].sum())
    return model


def nested_and_sparse_inputs():
    model = nn.Linear(3, 4)

    def loss():
        rows = torch.nested.nested_tensor([torch.randn(n, 3) for n in (2, 3)], layout=torch.jagged)
        return torch.sparse.mm(torch.eye(5).to_sparse(), (model(rows) * 2).values()).sum()

    fit(model, loss)
    return model


def gradients_of_each_sample():
    p = Parts(nn.Dropout())

    def loss(weights, x, y):
        return F.cross_entropy(torch.func.functional_call(p.model, weights, (x,)), y)

    for _ in range(20):
        each = torch.vmap(torch.func.grad(loss), (None, 0, 0), randomness="different")
        for name, gradient in each(dict(p.model.named_parameters()), p.x, p.y).items():
            p.model.get_parameter(name).grad = gradient.mean(0).detach()
        p.optimizer.step()
    return p.model


def weights_of_an_inner_step():
    p = Parts()

    def loss():
        weights = dict(p.model.named_parameters())
        inner = torch.autograd.grad(p.loss(), list(weights.values()), create_graph=True)
        fast = {name: weights[name] - 0.1 * each for name, each in zip(weights, inner, strict=True)}
        return F.cross_entropy(input=torch.func.functional_call(p.model, fast, (p.x,)), target=p.y)

    fit(p.model, loss)
    return p.model


def scripted_traced_and_exported():
    p = Parts()
    p.train(3)
    torch.jit.trace(p.model, p.x)
    torch.export.export(p.model, (p.x,))
    p.model = torch.jit.script(torch.fx.symbolic_trace(p.model))
    p.train()
    return p.model


def reentrant_checkpoint_and_inference_mode():
    p = Parts(nn.Dropout())
    for _ in range(5):
        x = p.x.clone().requires_grad_()
        p.step(checkpoint(p.model.train(), x, use_reentrant=True).square().mean())
        with torch.inference_mode():
            F.cross_entropy(p.model.eval()(p.x), p.y).item()
    return p.model


def state_carried_between_batches():
    model, head, state = nn.GRUCell(3, 4), nn.Linear(4, 9), torch.zeros(5, 4)
    embed = nn.Embedding(9, 3)

    def loss():
        nonlocal state
        tokens, state, logits = torch.randint(9, (5, 7)), state.detach(), torch.zeros(5, 6, 9)
        for at in range(6):
            state = model(embed(tokens[:, at]), state)
            logits[:, at] = head(state)
        return F.cross_entropy(logits.mT, tokens[:, 1:])

    fit(everything := nn.ModuleList([model, head, embed]), loss)
    return everything


def loader_of_odd_batches_in_a_thread():
    p = Parts()
    rows = [{"x": x, "name": str(x), "nothing": None, "flag": torch.tensor(True)} for x in p.x[:20]]

    def train():
        for batch in DataLoader(rows, 4, shuffle=True, collate_fn=list):
            p.step(p.model(torch.stack([each["x"] for each in batch])).sum())

    for _ in range(2):
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    return p.model


def no_module_and_a_default_device():
    weight = torch.randn(6, 3, requires_grad=True)
    model = nn.ParameterList([nn.Parameter(weight)])
    with torch.device("cpu"):
        fit(
            model, lambda: torch.gather(input=model[0], dim=1, index=torch.zeros(6, 1).long()).sum()
        )
    return model


def updates_by_hand():
    p = Parts()
    p.optimizer = None
    for _ in range(20):
        p.model.zero_grad()
        p.loss().backward()
        for each in p.model.parameters():
            each.data -= 0.1 * each.grad
    return p.model


PROGRAMS = [
    sparse_gradients, lazy_and_complex_weights, packed_sequences, nested_and_sparse_inputs,
    gradients_of_each_sample, weights_of_an_inner_step, scripted_traced_and_exported,
    reentrant_checkpoint_and_inference_mode, state_carried_between_batches,
    loader_of_odd_batches_in_a_thread, no_module_and_a_default_device, updates_by_hand,
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_it_is_clean_and_keeps_its_bits(program):
    def run():
        torch.manual_seed(0)
        outcomes.append(
            [each.tolist() for each in (*program().parameters(), torch.get_rng_state())]
        )

    outcomes = []
    run()
    check(run)
    assert outcomes[0] == outcomes[1]


def test_compiled_code_can_stay_compiled():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def work():
        p = Parts(nn.Dropout())
        p.model = torch.compile(p.model, backend=backend, fullgraph=True)
        for _ in range(5):
            p.loss().backward()
            p.optimizer.step()

    graphs = []
    run = check(work, "high stale_gradients", compile="keep")
    assert len(graphs) == 1
    assert any("inside torch.compile was not observed" in note for note in run.notes)


def test_a_model_that_the_script_drops_is_freed():
    def work():
        p = Parts(nn.Dropout(), nn.Softmax(1))
        p.train(3)
        p.model.eval()(p.x)
        weight = weakref.ref(p.model[0].weight)
        del p
        gc.collect()
        assert weight() is None

    check(work)
