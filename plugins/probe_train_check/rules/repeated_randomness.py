"""A shuffle that gives the same order in each epoch, or a seed that is set inside the loop."""

import random
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

from probe_runner.observing import FunctionCall, Site, weights_of
from probe_runner.plugin import op_info
from probe_train_check.facts.batches import Epoch, digest
from probe_train_check.facts.gradients import Applied
from probe_train_check.facts.marks import Marks
from probe_train_check.facts.modes import DROPPING, drops
from probe_train_check.rule import OCCURRENCES, Rule, listed

# A smaller dataset can come in the same order twice by chance.
MIN_SAMPLES = 16
# torch's state is read for this many updates after each seeding.
UPDATES_AFTER_SEED = 4
MAX_STATES = 256


@dataclass
class _Generator:
    """One library's global generator.

    `states` maps an optimizer and a state to the first step that had both. Two models that train
    side by side may well be given the same random numbers.
    """

    name: str
    read: Callable[[Applied], Hashable]
    previous: Hashable = None
    states: dict[Hashable, int] = field(default_factory=dict)
    repeats: list[str] = field(default_factory=list)
    first_repeat: int | None = None

    def repeats_itself(self, applied: Applied, was_drawn_from: bool) -> bool:
        """True once, at the third repeat. A state that merely stays the same is unused."""
        current, step = self.read(applied), applied.update.step
        is_used, self.previous = was_drawn_from or current != self.previous, current
        state = id(applied.update.optimizer), current
        if state not in self.states and len(self.states) < MAX_STATES:
            self.states[state] = step
        elif state in self.states and is_used and len(self.repeats) < OCCURRENCES:
            self.repeats.append(f"step {step} as step {self.states[state]}")
            self.first_repeat = self.first_repeat or step
            return len(self.repeats) == OCCURRENCES
        return False


class RepeatedRandomness(Rule):
    kind = "repeated_randomness"
    purpose = "Each epoch is shuffled anew, and no seed makes training repeat its random numbers."
    reason = "Fewer than two updates ran."
    ops = None

    def start(self) -> None:
        self._torch = _Generator("torch", _torch_state)
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._orders: dict[tuple[str | None, int | None], tuple[Hashable, int]] = {}
        self._drawn: Marks[bool] = Marks()
        self._trained_on_draw = False
        self._seeded_at: Site | None = None
        self._updates_to_watch = 0
        # Their `seed` is not followed: numba and pickle know those functions by their identity.
        self._others = [
            _Generator("NumPy", lambda _: digest(np.random.get_state(legacy=False))),
            _Generator("Python", lambda _: hash(random.getstate()[1])),
        ]
        for owner in (torch, torch.random):
            self.loop.follow(owner, "manual_seed", before=self._seeded)
        # `fork_rng` ends with this, which undoes any seed inside it.
        self.loop.follow(torch, "set_rng_state", before=lambda *_, **__: self._forget_draws())
        self.loop.follow(nn.Module, "load_state_dict", before=self._weights_loaded)

    def _weights_loaded(self, model: nn.Module, *_: object, **__: object) -> None:
        """A sweep may keep its optimizer and only reload the weights. A target network has none."""
        held = {id(x) for optimizer in self._optimizers for x in weights_of(optimizer)}
        if any(id(each) in held for each in model.parameters()):
            self._run_began()

    def _run_began(self) -> None:
        """Another run, as in a sweep, may well repeat the random numbers of the last."""
        self._orders.clear()
        for generator in (self._torch, *self._others):
            generator.states.clear()

    def _seeded(self, *_: object, **__: object) -> None:
        self._seeded_at, self._updates_to_watch = self.session.site(), UPDATES_AFTER_SEED

    def _forget_draws(self) -> None:
        self._drawn.clear()
        self._trained_on_draw = False

    def function_ran(self, call: FunctionCall) -> None:
        """Right after a seed, see whether random numbers are drawn and then trained on."""
        is_due = self._updates_to_watch == UPDATES_AFTER_SEED and self.loop.updates
        if is_due and (_draws(call) or self._drawn.among(call)):
            self._drawn.pass_on(call, True)

    def backward_begins(self, roots: list[Tensor]) -> None:
        self._trained_on_draw |= any(map(self._drawn.get, roots))
        if any(each not in self._optimizers for each in self.session.optimizers()):
            self._optimizers.update(self.session.optimizers())
            self._run_began()

    def updated(self, applied: Applied) -> None:
        if self.loop.updates > 1:
            self.checked = self.checked or "No seed brought back an earlier random state."
        if self._updates_to_watch and self._seeded_at is not None:
            self._updates_to_watch -= 1
            if self._torch.repeats_itself(applied, self._trained_on_draw) and not self._has_high():
                self._report_seed("high", self._torch, self._seeded_at, "")
        for generator in self._others:
            # One helper often seeds all three generators, and that is one fault.
            if generator.repeats_itself(applied, False) and not self.findings:
                excuse = " That is deliberate if those steps are meant to get the same data."
                self._report_seed("medium", generator, applied.site, excuse)
        self._forget_draws()

    def _has_high(self) -> bool:
        return any(each.severity == "high" for each in self.findings.values())

    def _report_seed(self, severity: str, generator: _Generator, site: Site, excuse: str) -> None:
        self.fail(
            severity,
            site,
            f"A seed inside the loop makes training repeat {generator.name}'s random numbers: "
            f"{listed(generator.repeats)}.{excuse}",
            "Seed once, before the loop. For fixed samples in an evaluation, use a generator of "
            "its own, or torch.random.fork_rng().",
            step=generator.first_repeat,
            key="seed",
        )

    def batch_drawn(self, epoch: Epoch, batch: Any) -> None:
        memo = epoch.memos.get(self)
        if epoch.batches == 1:
            memo = epoch.memos[self] = _shuffler(epoch.loader), []
        if memo is None or memo[0] is None:
            return
        sampler, order = memo
        if isinstance(sampler, DistributedSampler):
            order[:] = order or [sampler.seed, sampler.epoch]
        elif epoch.batches <= 2:
            order.append(digest(batch))
        if epoch.trained:
            del epoch.memos[self]
            self._check_order(epoch, sampler, tuple(order))

    def _check_order(self, epoch: Epoch, sampler: Any, order: tuple[Hashable, ...]) -> None:
        is_distributed = isinstance(sampler, DistributedSampler)
        if not is_distributed and (order[0] == order[1] or len(sampler) < MIN_SAMPLES):
            return
        # A loader may be built anew for each epoch, so it is known by its line and its data.
        place, identity = (epoch.site.file, epoch.site.line), (id(epoch.loader.dataset), order)
        earlier, step = self._orders.get(place, (None, 0))
        self._orders[place] = identity, epoch.step
        if earlier is not None:
            self.checked = "Each epoch is shuffled anew, and no seed brought back an earlier state."
        if earlier is not None and earlier != identity:
            self.retract(place)  # The script does call set_epoch, and only began one epoch twice.
        if earlier != identity or self._has_high():
            return
        epochs = f"The epochs from step {step} and from step {epoch.step} have the same order"
        if is_distributed:
            message = f"{epochs}: the DistributedSampler's epoch was {order[1]} in both."
            remedy = "Call sampler.set_epoch(epoch) at the start of each epoch."
            self.fail("high", epoch.site, message, remedy, step=epoch.step, key=place)
        else:
            was_seeded = self._updates_to_watch and getattr(sampler, "generator", None) is None
            site = self._seeded_at if was_seeded else None
            message = (
                f"{epochs}, although the DataLoader shuffles: its generator had the same state."
            )
            remedy = "Seed once, before the loop, or add the epoch's number to the seed."
            self.fail("high", site or epoch.site, message, remedy, step=epoch.step, key="seed")


def _shuffler(loader: DataLoader[Any]) -> object:
    """The loader's sampler, inside any wrappers, if it shuffles."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(4):
        if isinstance(sampler, DistributedSampler):
            return sampler if sampler.shuffle else None
        if isinstance(sampler, RandomSampler | WeightedRandomSampler):
            return sampler
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return None


def _draws(call: FunctionCall) -> bool:
    if call.op in DROPPING:
        return drops(call)
    return op_info(call.op, "Torch").random and call.kwargs.get("generator") is None


def _torch_state(applied: Applied) -> Hashable:
    devices = {each.device for each in applied.parameters if each.device.type != "cpu"}
    states = [torch.get_device_module(each).get_rng_state(each) for each in devices]
    return digest([torch.get_rng_state(), *states])
