"""Optimizer steps, with their closures, and the steps that are skipped."""

import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from probe_runner.capture.events import MasterCopy, Update, weights_of
from probe_runner.capture.graph_recording import is_tracing
from probe_runner.capture.import_hook import AfterImport
from probe_runner.capture.patches import wrap
from probe_runner.capture.tracker import Tracker
from probe_runner.capture.trainers import TRAINERS, Trainer, inner_optimizer
from probe_runner.tensors.access import readable, unobserved


@dataclass
class _Running:
    """The outermost step in progress. A wrapper's inner optimizer is a part of it."""

    optimizer: Optimizer
    frame: FrameType
    update: Update | None = None
    thread: int = field(default_factory=threading.get_ident)


@dataclass
class _TrainerStep:
    """A trainer's step in progress. The updates inside it do not end the step."""

    optimizer: Optimizer
    copies: Sequence[MasterCopy] = ()
    updated: bool = False


class OptimizerSource:
    def __init__(self, tracker: Tracker, earlier: list[Optimizer]) -> None:
        self._tracker = tracker
        self._running: _Running | None = None
        self._trainer_step: _TrainerStep | None = None
        self._setting_up = False
        self._earlier = [weakref.ref(optimizer) for optimizer in earlier]
        tracker.optimizers.update({id(each): each for each in earlier})

    def install(self, undo: ExitStack) -> None:
        undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        undo.callback(register_optimizer_step_post_hook(self._after_step).remove)
        wrap(undo, Optimizer, "__init__", self._init_wrapper)
        wrap(undo, torch.amp.GradScaler, "step", self._scaler_wrapper)
        wrap(undo, Optimizer, "zero_grad", self._clearing_wrapper)
        wrap(undo, torch.nn.Module, "zero_grad", self._clearing_wrapper)
        for trainer in TRAINERS:
            hook = AfterImport(trainer.module, partial(self._wrap_trainer, trainer, undo))
            undo.callback(hook.remove)
            hook.install()

    def model_called(self, module: torch.nn.Module) -> None:
        self._forget_failed_step()
        if not self._earlier:
            return
        # An optimizer from before the probe counts only if it trains a model that runs under it.
        own = {id(parameter) for parameter in module.parameters()}
        for reference in list(self._earlier):
            if any(id(parameter) in own for parameter in weights_of(reference())):
                self._tracker.add_optimizer(reference())
                self._earlier.remove(reference)

    def _ignored(self) -> bool:
        return is_tracing() or self._tracker.thread.busy or not self._tracker.running

    def _init_wrapper(self, original: Callable[..., None]) -> Callable[..., None]:
        def initialise(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not self._ignored():
                self._tracker.add_optimizer(optimizer)

        return initialise

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._ignored() or self._setting_up:
            return None
        self._forget_failed_step()
        if self._running is not None:
            return None
        running = self._running = _Running(optimizer, sys._getframe(1))
        self._tracker.thread.optimizing = True
        self._tracker.add_optimizer(optimizer)
        if self._trainer_step is None:
            self._tracker.guarded(self._update_begins, optimizer)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._around(kwargs["closure"], running)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._around(args[1], running), *args[2:]), kwargs
        self._tracker.guarded(self._gradients_ready, running)
        return None

    def _update_begins(self, optimizer: Optimizer) -> None:
        self._tracker.clock.update_begins(id(optimizer), set(map(id, weights_of(optimizer))))

    def _around(self, closure: Callable[..., Any], running: _Running) -> Callable[..., Any]:
        """Lightning and LBFGS run forward and backward inside the step, through its closure."""

        def run_closure(*args: Any, **kwargs: Any) -> Any:
            self._tracker.thread.optimizing = False
            loss = closure(*args, **kwargs)
            self._tracker.thread.optimizing = True
            self._tracker.guarded(self._gradients_ready, running)
            return loss

        return run_closure

    def _gradients_ready(self, running: _Running, skipped: bool = False) -> Update:
        if running.update is not None:
            return running.update
        tracker, optimizer = self._tracker, running.optimizer
        # A GradScaler leaves these on a fused optimizer, which then skips by itself.
        found_inf = getattr(optimizer, "found_inf", None)
        scale = getattr(optimizer, "grad_scale", None)
        if tracker.watching and isinstance(found_inf, torch.Tensor):
            is_paused = tracker.bus.is_paused
            skipped = not (is_paused and is_paused()) and bool(found_inf.any())
        hideable = not skipped and self._is_hideable(optimizer)
        update = running.update = Update(optimizer, tracker.clock.step, skipped, scale, hideable)
        if self._trainer_step is not None:
            held = set(map(id, weights_of(optimizer)))
            copies = self._trainer_step.copies
            update.copies = [each for each in copies if skipped or id(each.master) in held]
        tracker.seen += 1
        if tracker.watching:
            tracker.bus.announce_update(update)
            tracker.refresh()  # A task may have hidden the update.
        return update

    def _is_hideable(self, optimizer: Any) -> bool:
        """Whether no code of the user's runs in the update, and no name or filter depends on it."""
        tracker = self._tracker
        ends_step = tracker.settings.step_on == "auto" and len(tracker.optimizers) == 1
        ends_step &= self._trainer_step is None
        if not ends_step or tracker.filters_calls or tracker.in_backward():
            return False
        ours_only = len(_global_optimizer_pre_hooks) == len(_global_optimizer_post_hooks) == 1
        own_hooks = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
        return ours_only and not any(getattr(optimizer, name, None) for name in own_hooks)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if self._ignored():
            return
        running = self._running
        if running is not None and running.frame is sys._getframe(1):
            self._running, self._tracker.thread.optimizing = None, self._trainer_step is not None
            self._tracker.guarded(self._finish, running)

    def _finish(self, running: _Running, skipped: bool = False) -> None:
        tracker = self._tracker
        update = self._gradients_ready(running, skipped)
        tracker.updates += 1
        tracker.announce(tracker.bus.after_update, update)
        tracker.bus.stop_hiding()
        if self._trainer_step is None:
            tracker.clock.update_ends(id(running.optimizer))
        else:
            self._trainer_step.updated = True

    def _forget_failed_step(self) -> None:
        """torch runs no post-hook for a step that raises, and the script may carry on."""
        if self._running is not None and self._running.thread == threading.get_ident():
            frame: FrameType | None = sys._getframe()
            while frame is not None and frame is not self._running.frame:
                frame = frame.f_back
            if frame is None:
                self._running, self._tracker.thread.optimizing = None, False
                self._tracker.bus.stop_hiding()

    def _scaler_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        tracker = self._tracker

        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self._ignored() or not scaler.is_enabled():
                return original(scaler, optimizer, *args, **kwargs)
            updates = tracker.updates
            tracker.thread.optimizing = True
            try:
                result = original(scaler, optimizer, *args, **kwargs)
            finally:
                tracker.thread.optimizing = self._trainer_step is not None
            if tracker.updates == updates:
                tracker.guarded(self._scaler_finished, scaler, optimizer)
            return result

        return step

    def _scaler_finished(self, scaler: Any, optimizer: Optimizer) -> None:
        found = scaler._found_inf_per_device(optimizer).values()
        self._unseen_update(optimizer, any(flag.item() for flag in found))

    def _unseen_update(self, optimizer: Optimizer, skipped: bool) -> None:
        """Announce a step in which `optimizer.step` was not called."""
        if self._trainer_step is None:
            self._tracker.clock.update_begins(id(optimizer))
        self._finish(_Running(optimizer, sys._getframe()), skipped)

    def _clearing_wrapper(self, original: Callable[..., None]) -> Callable[..., None]:
        def zero_grad(holder: Any, /, *args: Any, **kwargs: Any) -> None:
            if not self._ignored() and self._tracker.clock.has_gradients:
                self._tracker.guarded(self._gradients_cleared, holder)
            return original(holder, *args, **kwargs)

        return zero_grad

    def _gradients_cleared(self, holder: Optimizer | torch.nn.Module) -> None:
        """A loop that throws non-finite gradients away, without applying them, skips a step."""
        tracker = self._tracker
        in_use = tracker.optimizers_in_use()
        if not in_use or self._running or self._trainer_step or tracker.in_backward():
            return
        tensors = weights_of(holder) if isinstance(holder, Optimizer) else list(holder.parameters())
        if _has_non_finite_gradient(tensors):
            cleared = set(map(id, tensors))
            owners = (each for each in in_use if not cleared.isdisjoint(map(id, weights_of(each))))
            self._unseen_update(next(owners, in_use[-1]), skipped=True)

    def _wrap_trainer(self, trainer: Trainer, undo: ExitStack) -> None:
        for name in trainer.classes:
            # Another version may lack it. Its steps are then followed like any other script's.
            kind = getattr(sys.modules[trainer.module], name, None)
            if hasattr(kind, trainer.method):
                wrap(undo, kind, trainer.method, partial(self._trainer_wrapper, trainer))
            if hasattr(kind, trainer.set_up):
                wrap(undo, kind, trainer.set_up, self._set_up_wrapper)

    def _set_up_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def set_up(*args: Any, **kwargs: Any) -> Any:
            self._setting_up = True
            try:
                return original(*args, **kwargs)
            finally:
                self._setting_up = False

        return set_up

    def _trainer_wrapper(self, trainer: Trainer, original: Callable[..., Any]) -> Any:
        tracker = self._tracker

        def take_step(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            optimizer = None if self._ignored() else inner_optimizer(owner)
            if optimizer is None or self._trainer_step is not None:
                return original(owner, *args, **kwargs)
            step = self._trainer_step = _TrainerStep(optimizer)
            try:
                tracker.thread.optimizing = True
                tracker.guarded(self._trainer_begins, step, trainer.copies(owner))
                result = original(owner, *args, **kwargs)
                tracker.guarded(self._trainer_ends, step)
                return result
            finally:
                self._trainer_step, tracker.thread.optimizing = None, False

        return take_step

    def _trainer_begins(self, step: _TrainerStep, copies: Iterable[MasterCopy]) -> None:
        self._tracker.clock.update_begins(id(step.optimizer))
        if self._tracker.watching:
            step.copies = list(copies)

    def _trainer_ends(self, step: _TrainerStep) -> None:
        if not step.updated:
            self._unseen_update(step.optimizer, skipped=True)
        self._tracker.clock.update_ends(id(step.optimizer))


def _has_non_finite_gradient(tensors: Iterable[torch.Tensor]) -> bool:
    read = [readable(each.grad) for each in tensors if each.grad is not None]
    gradients = [each for each in read if each is not None and each.numel()]
    with unobserved():
        largest = torch.nn.utils.get_total_norm(gradients, math.inf)
        return not math.isfinite(largest.item())
