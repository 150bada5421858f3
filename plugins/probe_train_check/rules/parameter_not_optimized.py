"""A layer that was left out of the optimizer, or was made or replaced after it."""

import weakref

from torch import Tensor
from torch.optim import Optimizer

from probe_runner.observing import Site, readable, summarize, weights_of
from probe_runner.plugin import counted
from probe_train_check.facts.gradients import Applied
from probe_train_check.facts.marks import Marks
from probe_train_check.rule import OCCURRENCES, Rule, listed


class ParameterNotOptimized(Rule):
    kind = "parameter_not_optimized"
    purpose = "Each parameter that gets gradients is updated."
    reason = f"Fewer than {OCCURRENCES} updates ran."

    def start(self) -> None:
        self._built_at: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
        self._stepped: weakref.WeakKeyDictionary[Optimizer, Site] = weakref.WeakKeyDictionary()
        self._updated: Marks[bool] = Marks()
        self._reported: Marks[bool] = Marks()
        self._first_values: Marks[tuple[int, str | None]] = Marks()
        self.loop.follow(Optimizer, "__init__", after=self._optimizer_built)

    def _optimizer_built(self, _: None, optimizer: Optimizer, *__: object, **___: object) -> None:
        self._built_at[optimizer] = self.session.site()

    def updated(self, applied: Applied) -> None:
        update = applied.update
        self._stepped[update.optimizer] = self._built_at.get(update.optimizer, applied.site)
        for parameter in (*applied.parameters, *(copy.parameter for copy in update.copies)):
            if not self._updated.get(parameter):
                self._updated[parameter] = True

    def _left_out(self) -> list[Tensor]:
        """Those with gradients and no update that have not changed since they were first seen."""
        held = {id(each) for optimizer in self._stepped for each in weights_of(optimizer)}
        left = []
        for parameter in self.loop.ledger.parameters():
            steps = self.loop.ledger.account(parameter).steps
            if not steps or id(parameter) in held or self._updated.get(parameter):
                continue
            if readable(parameter) is None:  # Such as FSDP2's gathered copy, once it is freed.
                continue
            values = summarize(parameter, fused=False).hash
            first = self._first_values.get(parameter)
            if first is None:
                self._first_values[parameter] = steps, values
            elif values != first[1]:
                self._updated[parameter] = True  # An average, or an update written by hand.
            elif values and steps >= max(OCCURRENCES, first[0] + 1):
                left.append(parameter)
        return left

    def review(self) -> None:
        if not self._stepped:  # The optimizers are gone, and the last verdict stands.
            return
        left = self._left_out()
        if self.loop.updates < OCCURRENCES:
            return
        self.checked = "Every parameter with a gradient is updated."
        if left or self._reported:  # The verdict on a model that is gone stands too.
            self.retract()
        if left:
            self._report(left)

    def _report(self, left: list[Tensor]) -> None:
        names = self.names(left)
        self._reported.clear()
        self._reported[left[0]] = True
        steps = self.loop.ledger.account(left[0]).steps
        message = f"{listed(names)} got gradients in {counted(steps, 'step')} and never changed"
        severity, site = "medium", next(iter(self._stepped.values()))
        remedy = "Give them to the optimizer, or freeze them with requires_grad_(False)."
        idle = [x for x in self.session.optimizers() if id(left[0]) in map(id, weights_of(x))]
        if idle:
            site = self._built_at.get(idle[0], site)
            message += ": their optimizer took no step. That is deliberate if its turn comes later."
            remedy = "Call step() on that optimizer too."
        elif orphans := self._orphans(self.loop.ledger.account(left[0]).first_step):
            severity, site = "high", self._stepped[orphans[0]]
            message += f". The optimizer holds {counted(orphans[1], 'tensor')} that no model uses."
            remedy = "Build the optimizer after the model's last change, copy or move."
        else:
            message += ": no optimizer holds them. That is deliberate if they are to stay fixed."
        module = names[0].rpartition(".")[0]
        self.fail(severity, site, message, remedy, module=module, parameters=names)

    def _orphans(self, step: int) -> tuple[Optimizer, int] | None:
        """An optimizer with trainable tensors of no model, without a gradient from `step` on."""
        in_models = set(map(id, self.session.parameters().values()))
        for optimizer in self._stepped:
            unused = [
                each
                for each in weights_of(optimizer)
                if each.requires_grad
                and id(each) not in in_models
                and self.loop.ledger.account(each).last_step < step
            ]
            if unused:
                return optimizer, len(unused)
        return None
