"""A `zero_grad` between a backward pass and the update that was to apply it."""

from torch.optim import LBFGS

from probe_runner.observing import Site
from probe_runner.plugin import counted
from probe_train_check.facts.gradients import Applied, Pass
from probe_train_check.rule import OCCURRENCES, Rule

_REMEDY = "Call zero_grad() only right after optimizer.step(), or before a step's first backward."


class DiscardedGradients(Rule):
    kind = "discarded_gradients"
    purpose = "Each backward pass is applied or read before it is cleared."
    reason = "No backward pass reached a parameter that an optimizer holds."

    def start(self) -> None:
        self._first: tuple[Pass, Site] | None = None
        self._waiting: tuple[Pass, Site] | None = None  # The first one lost since the last update.
        self._only_read: tuple[Pass, Site] | None = None
        self._lost = self._updates_after_loss = self._optimizers = 0
        self._applied_any = False

    def pass_discarded(self, lost: Pass, cleared_at: Site) -> None:
        if not lost.was_finite():  # Scripts drop such a pass on purpose.
            return
        # A layer's backward hook reads the pass too, as for a saliency map.
        if lost.read_at or any(each._backward_hooks for _, each in self.session.modules()):
            self._only_read = lost, cleared_at
        else:
            self._lost += 1
            self._waiting = self._waiting or (lost, cleared_at)

    def updated(self, applied: Applied) -> None:
        self._optimizers = max(self._optimizers, len(self.session.optimizers()))
        self._applied_any |= bool(applied.parameters)
        # Reading a gradient excuses its loss, unless the update is then left with nothing at all.
        if self._only_read and not self._waiting and not applied.parameters:
            self._lost += 1
            self._waiting = self._only_read
        # LBFGS runs the passes that it needs. Scripts call its closure once more to get the loss.
        if self._waiting and not isinstance(applied.update.optimizer, LBFGS):
            self._updates_after_loss += 1
            self._first = self._first or self._waiting
        self._waiting = self._only_read = None

    def review(self) -> None:
        passes, updates = self.loop.ledger.passes, self.loop.updates
        if passes:
            self.checked = f"{counted(passes, 'backward pass')}."
        self.retract()
        if not updates and self._waiting and self._lost >= OCCURRENCES:
            lost, site = self._waiting
            message = f"{self._count()} were cleared unused, and no optimizer ever took a step."
            remedy = "Call optimizer.step() after backward(), and before zero_grad()."
            self.fail("high", site, message, remedy, step=lost.step)
        elif self._first and self._is_recurring():
            lost, site = self._first
            # With several optimizers in turn, each one's updates are only a share of all.
            is_habit = self._updates_after_loss * (self._optimizers + 1) > updates
            message = f"{self._count()} were cleared before any optimizer had used them."
            if not is_habit:
                message += " That is deliberate if they are an epoch's leftovers, or were skipped."
            severity = "high" if is_habit else "medium"
            self.fail(
                severity,
                site,
                message,
                _REMEDY,
                step=lost.step,
                count=self._lost,
                applied_nothing=not self._applied_any,
            )

    def _is_recurring(self) -> bool:
        """A `step()` outside the loop over batches runs once for each epoch, which may be twice."""
        if self._updates_after_loss == self.loop.updates == 2:
            return self._lost > OCCURRENCES
        return self._updates_after_loss >= OCCURRENCES

    def _count(self) -> str:
        return f"{self._lost:,} of {counted(self.loop.ledger.passes, 'backward pass')}"
