"""What the three rules that experiment on the model have in common."""

import re
import weakref

import torch
from torch import nn

from probe_runner.observing import Skip
from probe_train_check.facts.experiments import Budget, Experiment, Leak
from probe_train_check.facts.forward import Forward, Recorded
from probe_train_check.rule import Rule

_TOO_SHORT = "No forward and backward pass of a model was seen from the third step on."
_ROUNDING = " It ran in half precision, where rounding alone can do this to a mixture of experts."
_ROUTING = re.compile("moe|expert|router|sparsemlp", re.IGNORECASE)


class LeakRule(Rule):
    """A subclass says in `why_not` when it does not apply, and overrides `try_model`."""

    why_not: str
    gap = _TOO_SHORT
    _had_whole_forward = False

    def start(self) -> None:
        self.reason = self.why_not
        self.settled: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def forward_recorded(self, forward: Forward, budget: Budget) -> None:
        if self._had_whole_forward and forward.gap:
            return
        if not self._had_whole_forward:
            self.gap, self._had_whole_forward = "", not forward.gap
        try:
            forward.require_whole()
            self.try_forward(forward, budget)
        except Skip as skip:
            self._skipped(skip)
        except torch.OutOfMemoryError:  # The script's own step has fitted, and must go on.
            self._skipped(Skip("the device had no memory left for it"))

    def try_forward(self, forward: Forward, budget: Budget) -> None:
        for call in forward.models():
            if call.func not in self.settled:
                try:
                    if self.try_model(call, Experiment(forward, [call], budget)):
                        self.settled.add(call.func)
                except Skip as skip:
                    self.settled.add(call.func)
                    self._skipped(skip)

    def try_model(self, call: Recorded, experiment: Experiment) -> bool:
        """Return whether that settles it. Otherwise a later batch may suit it better."""
        raise NotImplementedError

    def _skipped(self, skip: Skip) -> None:
        self.gap = f"The experiment on a copy of the model was skipped: {skip}."

    def leaks(self, severity: str, leak: Leak, message: str, remedy: str) -> None:
        path = self.path(leak.module)
        if path:
            message += f" It begins in {path} ({type(leak.module).__name__})."
        if severity == "high" and _ROUTING.search(type(leak.module).__name__):
            severity = "medium"
            message += " That is deliberate if experts have a capacity, or choose their tokens."
        elif leak.is_half:
            severity, message = "medium", message + _ROUNDING
        self.fail(
            severity, leak.site, message, remedy, step=self.session.step, module=path, gap=leak.gap
        )
