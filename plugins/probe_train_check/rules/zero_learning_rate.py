"""A schedule that never leaves zero, or reaches it long before the end."""

import weakref
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from probe_runner.observing import Site
from probe_runner.plugin import counted
from probe_train_check.facts.gradients import Applied
from probe_train_check.rule import Rule

MIN_UPDATES = 10
# A decay never reaches 0, but below this rate an update is lost in a weight's rounding.
NEGLIGIBLE_RATE = 1e-12
# The end of a long cosine schedule gets that low too, for a far smaller share of the updates.
MIN_NEGLIGIBLE_SHARE = 0.1


@dataclass
class _Standstill:
    """An optimizer's latest updates, all at a rate of 0 or nearly. `rate` is the last one."""

    site: Site
    step: int
    from_start: bool
    is_scheduled: bool
    updates: int = 0
    rate: float = 0.0


class ZeroLearningRate(Rule):
    kind = "zero_learning_rate"
    purpose = f"No optimizer ends with {MIN_UPDATES} or more updates at a learning rate of 0."
    reason = "No update had a rate above 0, and there were too few to tell that from a warm-up."

    def start(self) -> None:
        self._scheduled_at: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
        self._latest: weakref.WeakKeyDictionary[Optimizer, _Standstill | None]
        self._latest = weakref.WeakKeyDictionary()
        self._standstills: dict[int, _Standstill] = {}
        self.loop.follow(LRScheduler, "__init__", after=self._scheduler_built)

    def _scheduler_built(self, _: None, scheduler: LRScheduler, *__: object, **___: object) -> None:
        # A trainer's own wrapper around the optimizer may be what the scheduler was given.
        optimizer = getattr(scheduler.optimizer, "optimizer", scheduler.optimizer)
        self._scheduled_at[optimizer] = self.session.site()

    def updated(self, applied: Applied) -> None:
        optimizer = applied.update.optimizer
        standstill = self._latest.get(optimizer)
        if (rate := _highest_rate(optimizer)) >= NEGLIGIBLE_RATE:
            self.checked = "The learning rate is above 0."
            self._standstills.pop(id(standstill), None)
            self._latest[optimizer] = None
            return
        if standstill is None:
            site = self._scheduled_at.get(optimizer, applied.site)
            from_start, is_scheduled = (
                optimizer not in self._latest,
                optimizer in self._scheduled_at,
            )
            standstill = _Standstill(site, applied.update.step, from_start, is_scheduled)
            self._latest[optimizer] = self._standstills[id(standstill)] = standstill
        standstill.updates, standstill.rate = standstill.updates + 1, rate

    def review(self) -> None:
        self.retract()
        for each in self._standstills.values():
            is_tail = each.rate and each.updates < MIN_NEGLIGIBLE_SHARE * self.loop.updates
            if each.updates >= MIN_UPDATES and not is_tail:
                self._report(each)

    def _report(self, standstill: _Standstill) -> None:
        step, count = standstill.step, standstill.updates
        rate = f"below {NEGLIGIBLE_RATE:g}" if standstill.rate else "0"
        severity, message = "high", f"The learning rate was {rate}"
        remedy = "Call scheduler.step() after each optimizer.step(), and check the rate."
        if not standstill.from_start:
            message += f" in the last {counted(count, 'update')}, from step {step} on."
            remedy = "Give the schedule as many steps as scheduler.step() is called."
        elif self.checked and not standstill.is_scheduled:
            severity = "medium"
            message += f" in all {counted(count, 'update')} of this optimizer, while another "
            message += "learnt. That is deliberate if its weights are to stay fixed."
        else:
            message += f" in all {counted(count, 'update')}, so nothing was learnt."
        self.fail(severity, standstill.site, message, remedy, step=step, count=count)


def _highest_rate(optimizer: Optimizer) -> float:
    """An optimizer that chooses its own rate has none in its groups, and counts as learning."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return max((1.0 if rate is None else abs(float(rate)) for rate in rates), default=1.0)
