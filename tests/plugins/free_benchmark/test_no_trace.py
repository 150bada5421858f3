"""Reruns leave nothing behind."""

import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import probed

PERTURB = {"perturb": ["add_noise", "improve_precision"]}
TALLY = torch.zeros(())


class Tallying(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        TALLY.add_(1)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Jitter(torch.autograd.Function):
    generator = torch.Generator()

    @staticmethod
    def forward(ctx, x):
        warnings.warn("jitter", stacklevel=1)
        return x * random.uniform(1, 2) + torch.rand(x.shape, generator=Jitter.generator)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand_like(gradient)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(8, 8, max_norm=1.0)
        self.inner = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5, inplace=True), nn.Tanh())
        self.norm = nn.BatchNorm1d(8)
        self.calls = 0

    def forward(self, tokens, cache):
        self.calls += 1
        x = self.norm(self.embed(tokens))
        x = checkpoint(self.inner, x, use_reentrant=False)
        x = checkpoint(self.inner, x, use_reentrant=True)
        cache.append(x.detach())
        return Jitter.apply(Tallying.apply(x.float())) + torch.stack(cache).mean(0)


def everything_that_shows():
    torch.manual_seed(0), random.seed(0), Jitter.generator.manual_seed(0), TALLY.zero_()
    model, cache, hooks = Stateful(), [], []
    model.norm.register_forward_hook(lambda *_: hooks.append("forward"))
    model.norm.register_full_backward_hook(lambda *_: hooks.append("backward"))
    model.norm.weight.register_hook(lambda _: hooks.append("gradient"))
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(torch.arange(8), cache).square().mean()
            loss.backward()
    with torch.inference_mode():
        last = model.inner(cache[0].float())
    tensors = [*model.state_dict().values(), *(each.grad for each in model.parameters()), *cache]
    tensors += [last, TALLY, torch.get_rng_state(), Jitter.generator.get_state()]
    return [each.tolist() for each in tensors], model.calls, hooks, len(shown), random.random()


@pytest.mark.parametrize("level", ["L0", "L1", "L2", "mix"])
def test_state_hooks_generators_and_warnings_are_as_without_the_probe(level):
    bare, seen = everything_that_shows(), []
    run = probed(
        "free_benchmark", lambda: seen.extend(everything_that_shows()), PERTURB, level=level
    )
    assert tuple(seen) == bare
    assert run.status == "clean" and set(run.records.phase) == {"forward", "backward"}


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1.5

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("level", ["mix", "L2"])
def test_no_collective_is_run_again(level, group):
    counts = []

    def work():
        torch.manual_seed(0)
        model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
        before = group._get_sequence_number_for_group()
        Summed.apply(model(torch.randn(4, 8)).tanh()).square().mean().backward()
        counts.append(group._get_sequence_number_for_group() - before)

    work()
    run = probed("free_benchmark", work, level=level)
    assert counts[0] == counts[1] > 1
    assert run.findings == [] and set(run.records.phase) == {"forward", "backward"}
    assert any("communicate" in note for note in run.notes)
