"""Loops of many shapes. Each can be replayed at any step, and a fault in it is traced.

A loop passes some tensor through `hazard`, which takes the log of 0 at the step that it is told.
"""

import inspect
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from support import probed

STEPS, BAD_STEP = 4, 2
LOOPS = []


def hazard(x, is_bad):
    return x + torch.log(x.square() * (not is_bad) + (not is_bad))


HAZARD_LINE = inspect.getsourcelines(hazard)[1] + 1


def loop(function):
    LOOPS.append(function)
    return function


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 4))


class Moody(nn.Module):
    """Draws from every generator, and keeps state of every kind."""

    def __init__(self):
        super().__init__()
        self.linear, self.generator = nn.Linear(4, 4), torch.Generator().manual_seed(1)
        self.calls, self.hidden = 0, torch.zeros(4)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        noise = random.random() + np.random.rand() + torch.rand(4, generator=self.generator)
        y = self.linear(x) * noise / self.calls + self.hidden + self.mean
        self.hidden, self.mean = y.detach().mean(0), self.mean * 0.5 + y.detach().std(0)
        self.penalty = y.square().mean()
        return y


@loop
def stateful(bad):
    model = Moody()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(STEPS):
        first = model(torch.randn(6, 4))
        loss = hazard(model(first), step == bad).mean() + model.penalty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@loop
def accumulation_with_autocast_and_clipping(bad):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    batches = iter(DataLoader(TensorDataset(torch.randn(64, 4)), 4, shuffle=True))
    for step in range(STEPS):
        for part in range(2):
            [x] = next(batches)
            x += torch.randn_like(x)
            with torch.autocast("cpu", torch.bfloat16):
                loss = hazard(F.dropout(model(model(x))), step == bad and part).float().mean()
            loss /= 2
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        schedule.step()
        model.zero_grad()
    return model


@loop
def adversarial(bad):
    maker, critic = network(), nn.Linear(4, 1)
    for_maker, for_critic = (torch.optim.Adam(each.parameters()) for each in (maker, critic))
    for step in range(STEPS):
        fake = maker(torch.randn(6, 4))
        for_critic.zero_grad()
        (critic(fake.detach()).mean() - critic(torch.randn(6, 4)).mean()).backward()
        for_critic.step()
        for_maker.zero_grad()
        for_critic.zero_grad()
        hazard(critic(fake), step == bad).mean().backward()
        for_maker.step()
    return maker


@loop
def two_optimizers_for_one_backward(bad):
    model = network()
    optimizers = [torch.optim.SGD(model[i:j].parameters(), 0.1) for i, j in ((0, 2), (2, 4))]
    for step in range(STEPS):
        model.zero_grad()
        hazard(model(torch.randn(6, 4)), step == bad).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


@loop
def checkpointed(bad):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        x = checkpoint(model[2:], model[:2](torch.randn(6, 4)), use_reentrant=False)
        x = checkpoint(lambda y: F.dropout(y).tanh(), x, use_reentrant=True)
        optimizer.zero_grad()
        hazard(x, step == bad).mean().backward()
        optimizer.step()
    return model


@loop
def scaled(bad):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(STEPS):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = hazard(model(torch.randn(6, 4)), step == bad).float().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    return model


@loop
def closure_with_a_gradient_penalty(bad):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(STEPS):

        def closure(is_bad=step == bad):
            optimizer.zero_grad()
            x = torch.randn(6, 4).requires_grad_()
            [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            hazard(slope, is_bad).square().mean().backward()

        optimizer.step(closure)
    return model


@loop
def updated_by_hand_with_an_average(bad):
    model, average = network(), network()
    for step in range(STEPS):
        model.zero_grad()
        hazard(model(torch.randn(6, 4)), step == bad).mean().backward()
        with torch.no_grad():
            for weight, mean in zip(model.parameters(), average.parameters(), strict=True):
                weight -= 0.1 * weight.grad
                mean.data.lerp_(weight, 0.1)
    return nn.ModuleList([model, average])


@loop
def no_modules_and_a_reused_batch(bad):
    weight, batch, queue = (
        torch.randn(4, 4, requires_grad=True),
        torch.zeros(6, 4),
        torch.ones(3, 4),
    )
    optimizer = torch.optim.SGD([weight], 0.01)
    for step in range(STEPS):
        batch.normal_()
        y = batch @ weight * queue.mean(0)
        queue[step % 3].add_(y.detach().mean(0))
        optimizer.zero_grad()
        hazard(y, step == bad).mean().backward()
        optimizer.step()
    return nn.ParameterList([weight.detach(), queue])


class Cache:
    def __init__(self):
        self.keys = []


class Attends(nn.Linear):
    def forward(self, x, cache):
        cache.keys.append(super().forward(x))
        return sum(cache.keys)


@loop
def with_a_cache_and_evaluation(bad):
    model = Attends(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(STEPS):
        cache = Cache()
        model(torch.randn(6, 4), cache)
        optimizer.zero_grad()
        hazard(model(torch.randn(6, 4), cache), step == bad).mean().backward()
        optimizer.step()
        with torch.inference_mode():
            for _ in range(2):
                model(torch.randn(6, 4), Cache()).mean().item()
    return model


@loop
def scored_before_it_is_trained(bad):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(STEPS):
        x = torch.randn(6, 4)
        with torch.no_grad():
            advantage = hazard(model(x), step == bad)
        optimizer.zero_grad()
        (model(x) * advantage).mean().backward()
        optimizer.step()
    return model


@loop
def observations_in_reused_numpy_memory(bad):
    model, observed = nn.Linear(4, 4), np.ones((6, 4), "float32")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(STEPS):
        model.bias.requires_grad_(step > 0)
        loss = 0
        for time in range(3):
            observed[:] = np.random.rand(6, 4)
            loss += model(hazard(torch.from_numpy(observed), step == bad and time == 1)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def seeded(train, bad, results):
    def work():
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = train(bad)
        results.append([*model.state_dict().values(), torch.get_rng_state()])
        results[-1].append(torch.tensor([random.random(), np.random.rand()]))

    return work


@pytest.mark.parametrize("train", LOOPS)
def test_a_replay_at_every_step_matches_the_run_and_leaves_it_alone(train):
    results = []
    seeded(train, None, results)()
    run = probed("guard", seeded(train, None, results), {"verify_replay": True})
    [verified] = run.findings
    assert verified.kind == "replay_verified" and verified.details["replays"] >= STEPS
    assert all(torch.equal(bare, guarded) for bare, guarded in zip(*results, strict=True))


@pytest.mark.parametrize("train", LOOPS)
def test_a_fault_is_traced_and_its_capsule_replays(train):
    run = probed("guard", seeded(train, BAD_STEP, []))
    replayed = probed("overflow_check", seeded(train, None, []), replay=run.path)
    assert replayed.report["error"] is None
    step = probed("overflow_check", seeded(train, BAD_STEP, [])).findings[0].step
    for found in (run.findings[0], replayed.findings[0]):
        assert (found.op, found.step, found.line) == ("log", step, HAZARD_LINE)
    assert run.findings[0].details["same_loss"] and run.report["stopped"]


class Momentum(nn.Module):
    """Its forward writes to a weight, to a large buffer and to `.data`."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("bank", torch.zeros(70_000, 4))

    def forward(self, x):
        self.key.weight.lerp_(self.query.weight.detach(), 0.1)
        self.key.bias.data = self.key.bias.data * 0.9
        self.bank[:6].lerp_(self.key(x), 0.5)
        return self.query(x) - self.bank[:6]


def test_a_replay_for_a_harmless_inf_takes_back_what_the_forward_wrote():
    def train(bad):
        model, best = Momentum(), torch.tensor(float("inf"))
        optimizer = torch.optim.SGD(model.query.parameters(), 0.1)
        for _ in range(2):
            loss = model(torch.randn(6, 4)).square().mean()
            best.item()
            loss.backward()
            optimizer.step()
        return model

    results = []
    seeded(train, None, results)()
    run = probed("guard", seeded(train, None, results))
    assert run.status == "clean" and "harmless" in run.notes[0]
    assert all(torch.equal(bare, guarded) for bare, guarded in zip(*results, strict=True))


def test_a_trial_update_of_lbfgs_spoils_no_weight():
    def train(bad):
        models.append(nn.Linear(4, 4))
        optimizer = torch.optim.LBFGS(models[-1].parameters(), max_iter=2)
        for step in range(STEPS):

            def closure(is_bad=step == bad):
                optimizer.zero_grad()
                loss = hazard(models[-1](torch.ones(6, 4)), is_bad).square().mean()
                loss.backward()
                return loss

            optimizer.step(closure)

    models = []
    run = probed("guard", lambda: train(BAD_STEP))
    assert all(each.isfinite().all() for each in models[0].parameters())
    assert probed("guard", lambda: train(None), replay=run.path).findings[0].op == "log"
