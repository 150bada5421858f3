"""The optimizer's part in a replay: a whole update, or that of one weight on trial."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from probe_runner.capture.events import Update, weights_of
from probe_runner.capture.sites import Frame
from probe_runner.capture.tracker import Tracker
from probe_runner.taping.player import Player, replaced
from probe_runner.tensors.nested import map_leaves


class Updater:
    def __init__(self, tracker: Tracker, player: Player) -> None:
        self._tracker = tracker
        self._player = player

    def _update(self, optimizer: Optimizer, stack: Sequence[Frame]) -> None:
        """Take the optimizer's step, without the hooks that the script or a scheduler added."""
        tracker = self._tracker
        update = Update(optimizer, tracker.clock.step)
        tracker.thread.optimizing = True
        try:
            tracker.guarded(tracker.bus.announce_update, update)
            step = inspect.unwrap(type(optimizer).step)
            # LBFGS insists on a closure. One that only returns the loss makes it stop early.
            closure = inspect.signature(step).parameters.get("closure")
            needs_closure = closure is not None and closure.default is closure.empty
            arguments = [lambda: torch.zeros(())] if needs_closure else []
            with torch.no_grad():
                self._player.call(stack, step, optimizer, *arguments)
            tracker.guarded(tracker.announce, tracker.bus.after_update, update)
        except Exception as error:
            outcome = self._player.outcome
            outcome.error = outcome.error or error.with_traceback(None)
        finally:
            tracker.thread.optimizing = False

    def update_all(self, stack: Sequence[Frame], scale: float | None) -> None:
        """Finish a step for good. With a GradScaler's `scale`, it is taken off the gradients."""
        for optimizer in self._tracker.optimizers_in_use():
            weights = weights_of(optimizer)
            gradients = [each.grad for each in weights if each.grad is not None]
            if gradients:
                if scale is not None:
                    self._tracker.quietly(torch._foreach_div_, gradients, scale)
                self._update(optimizer, stack)

    def try_update(
        self,
        optimizer: Optimizer | None,
        weight: torch.Tensor,
        stack: Sequence[Frame],
        gradient: torch.Tensor | None = None,
        start: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    ) -> None:
        """Update one weight from its gradient, and put it back.

        `start` gives the copies of the weight and of its state that the update starts from.
        """

        def prepare(undo: contextlib.ExitStack) -> None:
            undo.enter_context(torch.autograd._unsafe_preserve_version_counter(weight))
            undo.callback(weight.data.copy_, weight.detach().clone())
            weight.data.copy_(start(weight.detach()))
            if gradient is not None:
                weight.grad = gradient
            if optimizer is not None:
                undo.enter_context(_narrowed(optimizer, weight, start))
            if (
                self._player.writes is not None
            ):  # An optimizer may keep its own list of the weights.
                undo.enter_context(self._player.writes)

        undo = contextlib.ExitStack()
        try:
            self._tracker.quietly(prepare, undo)
            if optimizer is not None:
                self._update(optimizer, stack)
            elif weight.grad is not None:
                with torch.no_grad():
                    self._player.call(stack, weight.sub_, weight.grad)
        finally:
            self._tracker.quietly(undo.close)


def _narrowed(optimizer: Optimizer, weight: torch.Tensor, copy: Callable[[Any], Any]) -> Any:
    """A context in which the optimizer holds only this weight, with a copy of its state."""

    def copied(value: Any) -> Any:
        return copy(value) if isinstance(value, torch.Tensor) else value

    holds = (g for g in optimizer.param_groups if any(each is weight for each in g["params"]))
    group = map_leaves(next(holds) | {"params": []}, copied) | {"params": [weight]}
    state = defaultdict(dict, {weight: map_leaves(optimizer.state.get(weight, {}), copied)})
    return replaced(optimizer, param_groups=[group], state=state)
