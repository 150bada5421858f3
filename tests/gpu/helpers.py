"""What several tests on a device need."""

import ctypes

import torch
import torch.nn.functional as F
from torch import nn

from gpu import stand_in
from probe_runner.observing import unobserved
from support import probed


def read_unseen(tensor):
    """The values on the CPU, read as a kernel does that is given only an address."""
    with unobserved():
        return _same_memory(tensor).to("cpu", copy=True)


def write_unseen(tensor, values):
    """Write a number or a CPU tensor so that no mode sees it and the version counter stays."""
    with unobserved():
        _same_memory(tensor).copy_(torch.as_tensor(values))


def _same_memory(tensor):
    storage = tensor.untyped_storage()
    if tensor.device.type == stand_in.NAME:  # As a CPU tensor, so that nothing is counted.
        memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    alias = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def transformer_step(device):
    """A two-layer transformer with 27 parameter tensors, and a function that trains it one step."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(64, 2, 128, 0.1, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(500, 64), *layers, nn.Linear(64, 500)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    tokens = torch.randint(500, (8, 64)).to(device)

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    return model, step


def step_cost(task, options=None, **settings):
    """The stand-in's counts for the transformer's second step, under a task or bare (None).

    The result also has the `run`, and the `weights` after that step.
    """
    results = []

    def train():
        model, step = transformer_step(stand_in.NAME)
        step()
        with stand_in.install().counting() as counts:
            step()
        counts.weights = [read_unseen(each) for each in model.parameters()]
        results.append(counts)

    run = train() if task is None else probed(task, train, options, **settings)
    results[0].run = run
    return results[0]
