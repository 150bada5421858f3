"""Promise 1: the same losses, weights and RNG state, bit for bit, and nothing left behind."""

import bdb
import contextlib
import copy
import io
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint

import probe_runner
from support import probed


def train(model, forward, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2)
    results = []
    for _ in range(2):
        loss = forward().float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        results.append(loss)
    return results + list(model.state_dict().values())


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 8))


def dropout_and_batch_norm():
    model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.3))
    return train(model, lambda: model(torch.randn(6, 8)))


def transformer_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [4]])
    results = train(model, lambda: model(torch.randn(3, 5, 8), src_key_padding_mask=padding))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            results.append(model.eval()(torch.randn(3, 5, 8), src_key_padding_mask=padding))
    return results


def in_place():
    model = mlp(nn.ReLU(inplace=True), nn.Identity(), nn.Flatten(1, 1))

    def forward():
        y = model(torch.randn(2, 3, 8))
        y[:, 0] = y[:, 1] * 2
        y += 1
        return y.view(6, 8).mul_(0.5)

    return train(model, forward)


def checkpointing():
    model = mlp(nn.Dropout(0.2), nn.Tanh())

    def forward():
        y = checkpoint(model, torch.randn(4, 8), use_reentrant=False)
        return checkpoint(model, y, use_reentrant=True)

    return train(model, forward)


def autocast():
    model = mlp(nn.LayerNorm(8), nn.GELU())
    return train(model, torch.autocast("cpu")(lambda: model(model(torch.randn(4, 8)))))


def sparse_gradients():
    model = nn.Embedding(10, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    return train(model, lambda: model(torch.randint(10, (6,))), optimizer)


def foreach_and_fused():
    first, second = mlp(), mlp()
    return train(
        first, lambda: first(torch.randn(4, 8)), torch.optim.Adam(first.parameters(), foreach=True)
    ) + train(
        second, lambda: second(torch.randn(4, 8)), torch.optim.Adam(second.parameters(), fused=True)
    )


def recurrent_and_lazy():
    model = nn.ModuleList([nn.LSTM(4, 4), nn.LazyLinear(2)])
    packed = nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    model[1](torch.zeros(1, 4))
    return train(model, lambda: model[1](model[0](packed)[0].data))


def gradient_penalty():
    model = mlp(nn.Tanh())

    def forward():
        x = torch.randn(4, 8, requires_grad=True)
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

    return train(model, forward)


def functional_transforms():
    model, x = mlp(nn.Tanh()), torch.randn(3, 8)
    hessian = torch.func.hessian(lambda row: model(row).square().sum())
    return [torch.vmap(hessian)(x), torch.func.jvp(model, (x,), (x,))[1]]


def complex_and_parametrized():
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    return train(model, lambda: torch.fft.rfft(model(torch.randn(4, 8))).conj().abs())


def meta_and_default_device():
    with torch.device("meta"):
        mlp()(torch.randn(2, 8))
    with torch.device("cpu"):
        return dropout_and_batch_norm()


def traced():
    model = torch.jit.trace(mlp(nn.Tanh()), torch.randn(2, 8))
    return train(model, lambda: model(torch.randn(4, 8)))


def jagged():
    model = mlp()
    rows = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
    return train(model, lambda: model(rows).values())


def in_a_thread():
    results = []
    thread = threading.Thread(target=lambda: results.extend(dropout_and_batch_norm()))
    thread.start()
    thread.join()
    assert results
    return results


WORKLOADS = [
    dropout_and_batch_norm,
    transformer_encoder,
    in_place,
    checkpointing,
    autocast,
    sparse_gradients,
    foreach_and_fused,
    recurrent_and_lazy,
    gradient_penalty,
    functional_transforms,
    complex_and_parametrized,
    meta_and_default_device,
    traced,
    jagged,
    in_a_thread,
]


def outcomes():
    found = {}
    for workload in WORKLOADS:
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        found[workload.__name__] = [*workload(), torch.get_rng_state()]
        found[workload.__name__].append(torch.tensor([random.random(), np.random.random()]))
    return found


def as_bytes(found):
    return {name: [t.detach().numpy().tobytes() for t in each] for name, each in found.items()}


@pytest.fixture(scope="module")
def bare():
    return as_bytes(outcomes())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("level", ["L0", "L1", "L2", "mix"])
@pytest.mark.parametrize("task", ["overflow_check", "tensor_check", "grad_probe", "free_benchmark"])
def test_probing_changes_no_bit(task, level, bare):
    found = {}
    run = probed(task, lambda: found.update(outcomes()), level=level)
    assert run.status != "failed", run.report["error"]
    assert [name for name, each in as_bytes(found).items() if each != bare[name]] == []
    if task == "overflow_check":
        assert run.status == "clean"


def torch_hooks():
    from torch.optim import optimizer

    return (
        nn.Module._call_impl,
        nn.Module.__setstate__,
        set(vars(torch.autograd.function._SingleLevelFunction)),
        torch.autograd._engine_run_backward,
        torch.optim.Optimizer.__init__,
        torch.amp.GradScaler.step,
        torch.overrides.has_torch_function,
        torch._dynamo.eval_frame._stance.stance,
        dict(optimizer._global_optimizer_pre_hooks),
        dict(optimizer._global_optimizer_post_hooks),
        dict(nn.modules.module._global_module_registration_hooks),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
    )


@pytest.mark.parametrize("ending", ["finished", "raised", "stopped"])
@pytest.mark.parametrize("level", ["L2", "mix"])
def test_stopping_leaves_no_hook_and_the_model_saves(level, ending):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = torch_hooks()
    width, scale = 7 if ending == "raised" else 8, 0 if ending == "stopped" else 1
    with contextlib.suppress(RuntimeError), probe_runner.probe(level=level) as probe:
        train(model, lambda: F.relu(model(torch.ones(4, width))) / scale, optimizer)
        copy.deepcopy(model)
    assert probe.run.status == {"raised": "failed", "stopped": "findings"}.get(ending, "clean")
    assert torch_hooks() == before
    torch.save(model, saved := io.BytesIO())
    assert b"probe_" not in saved.getvalue()


def test_the_debugger_steps_through_the_same_lines():
    def lines_stepped(run):
        lines = []

        class Stepper(bdb.Bdb):
            def user_line(self, frame):
                lines.append((frame.f_code.co_filename, frame.f_lineno))

        def work():
            y = torch.relu(torch.ones(2))
            return torch.nn.Identity.forward(None, y + 1)

        run(lambda: Stepper().runcall(work))
        return lines

    probed("overflow_check", lambda: torch.ones(2).relu())  # A mode's first use imports a lot.
    plain = lines_stepped(lambda work: work())
    assert len(plain) == 3
    assert lines_stepped(lambda work: probed("overflow_check", work)) == plain


@pytest.mark.parametrize("task", ["checkup", "guard"])
def test_parameters_can_be_swapped_as_fsdp2_does_to_move_them(task, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    monkeypatch.setattr(torch.utils, "weakref", torch.utils.weakref)  # Put back after the test.

    def train_and_move():
        model.float()
        train(model, lambda: model(torch.randn(6, 8)))
        model.double()

    model = mlp()
    run = probed(task, train_and_move)
    assert (run.status, model[0].weight.dtype) == ("clean", torch.float64)
    assert model.float()[0].weight.dtype == torch.float32


@pytest.mark.parametrize(("task", "steps"), [("guard", []), ("overflow_check", [1])])
def test_a_device_block_ends_though_the_probes_mode_came_on_inside_it(task, steps):
    devices = []

    def work():
        model = nn.Linear(2, 2)
        with torch.device("cpu"):
            train(model, lambda: model(torch.ones(2)))
        devices.extend(type(each).__name__ for each in _get_current_function_mode_stack())

    probed(task, work, steps=steps)
    assert "DeviceContext" not in devices and _get_current_function_mode_stack() == []


def test_a_default_device_can_be_unset_after_the_probes_mode_came_on(monkeypatch):
    # In torch 2.9, `get_default_device` raises for good once a default device has been unset.
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())

    def work():
        model = nn.Linear(2, 2)
        torch.set_default_device("cpu")
        train(model, lambda: model(torch.ones(2)))
        torch.set_default_device(None)

    assert probed("guard", work).findings == []
    assert _get_current_function_mode_stack() == []


def test_the_branches_of_cond_have_their_gradients():
    weight = torch.ones(3, requires_grad=True)

    def work():
        branches = (lambda x: x * 2, lambda x: x * 3)
        torch.cond(torch.tensor(False), *branches, (weight,)).sum().backward()

    probed("overflow_check", work)
    assert weight.grad.tolist() == [3, 3, 3]
