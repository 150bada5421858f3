"""Gathers the facts of a training loop once, and hands each to the rules that ask for it."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.utils.data import dataloader

from probe_runner.observing import Call, FunctionCall, Session, Update, isolated, tensors_in
from probe_train_check.facts.batches import Batches
from probe_train_check.facts.experiments import Budget
from probe_train_check.facts.forward import Forward
from probe_train_check.facts.gradients import Ledger
from probe_train_check.options import Options
from probe_train_check.rule import OCCURRENCES, Rule, is_sampled
from probe_train_check.verdicts import COLUMNS, FAILED, NOT_APPLICABLE, PASSED, SKIPPED, TABLE

_EVENTS = (
    "model_ran",
    "layer_ran",
    "batch_drawn",
    "backward_begins",
    "pass_discarded",
    "clipped",
    "updated",
    "forward_recorded",
    "review",
)

# Layers that start at zero hide a leak, so the experiments wait for a few updates. A later batch
# may be the first with padding, or be for another model.
UPDATES_BEFORE_EXPERIMENTS, PASSES_BEFORE_EXPERIMENTS, RECORDED_PASSES = 2, 16, 6


class Loop:
    """Closing `undo` removes the patches that `follow` has made."""

    def __init__(
        self,
        session: Session,
        options: Options,
        rules: Iterable[type[Rule]],
        undo: contextlib.ExitStack,
    ) -> None:
        self.session = session
        self.options = options
        self.updates = 0
        self._first_step: int | None = None
        self.ledger = Ledger(
            session, partial(self._tell, "pass_discarded"), partial(self._tell, "clipped")
        )
        self.batches = Batches(session, partial(self._tell, "batch_drawn"))
        self._undo = undo
        self._backwards = self._recorded = 0
        self._reached = self._stage_start = 0  # A stage begins when new parameters get gradients.
        self._forward: Forward | None = None
        self._budget = Budget()
        self._step: int | None = None
        self._table = session.table(TABLE, COLUMNS)
        self._rules = [rule(self) for rule in rules]
        self._listeners = {event: self._overriding(event) for event in _EVENTS}
        self._by_op: dict[str, list[Callable[[FunctionCall], None]]] = {}
        self._connect()

    @property
    def first_step(self) -> int:
        return self.session.step if self._first_step is None else self._first_step

    def follow(self, owner: object, name: str, **handlers: Callable[..., None]) -> None:
        self._undo.enter_context(self.session.following(owner, name, **handlers))

    def _overriding(self, event: str) -> list[Callable[..., None]]:
        default = getattr(Rule, event)
        return [getattr(x, event) for x in self._rules if getattr(type(x), event) is not default]

    def _tell(self, event: str, *facts: Any) -> None:
        for listener in self._listeners[event]:
            listener(*facts)

    def _connect(self) -> None:
        self.session.subscribe(
            after_function=self._function_ran,
            after_module=self._module_ran,
            before_backward=self._backward_begins,
            after_backward=self._backward_ended,
            before_update=self._update_begins,
            after_update=self._update_ended,
        )
        ledger, scaler = self.ledger, torch.amp.GradScaler
        self.follow(dataloader.DataLoader, "__iter__", after=self.batches.epoch_began)
        self.follow(dataloader._BaseDataLoaderIter, "__next__", after=self.batches.batch_drawn)
        self.follow(scaler, "scale", before=lambda each, *_, **__: ledger.loss_scaled(each))
        self.follow(scaler, "unscale_", after=lambda _, __, optimizer: ledger.unscaled(optimizer))
        # `clip_grad_norm_` calls the first by name, so an alias of it is followed too.
        for place in [(clip_grad, "_clip_grads_with_norm_"), (nn.utils, "clip_grads_with_norm_")]:
            self.follow(
                *place, before=self._clip_begins, after=lambda *_, **__: ledger.clip_ended()
            )

    def _function_ran(self, call: FunctionCall) -> None:
        listeners = self._by_op.get(call.op)
        if listeners is None:
            listeners = self._by_op[call.op] = self._listeners_of(call.op)
        for listener in listeners:
            listener(call)
        if self._forward is not None:
            self._forward.function_ran(call)

    def _listeners_of(self, op: str) -> list[Callable[[FunctionCall], None]]:
        listeners = [self.ledger.function_ran]
        if op == "__getitem__":
            listeners.append(self.batches.function_ran)
        return listeners + [x.function_ran for x in self._rules if x.ops is None or op in x.ops]

    def _module_ran(self, call: Call) -> None:
        if call.phase == "backward":  # A checkpoint repeats the call.
            return
        is_outermost = _is_outermost(call)
        if self._forward is not None:
            self._forward.module_ran(call, is_outermost)
        if is_outermost and not call.func.training and not torch.is_grad_enabled():
            self._skip_evaluation()
        if is_outermost:
            has_weights = next(call.func.parameters(), None) is not None
            self._tell("model_ran" if has_weights else "layer_ran", call)

    def _backward_begins(self, roots: list[Tensor]) -> None:
        self._notice_gap()
        self.batches.backward_ran()
        self.ledger.backward_begins(roots)
        self._tell("backward_begins", roots)

    def _backward_ended(self) -> None:
        self.ledger.backward_ended()
        self._backwards += 1
        forward, self._forward = self._forward, None
        # The models must stay alive from here to the end of the experiments.
        called = [] if forward is None else [each.func for each in forward.calls]
        if forward is not None and (called or forward.gap) and all(x is not None for x in called):
            self._recorded += 1
            with isolated({"cpu": None, **dict.fromkeys(forward.autocast)}), torch.no_grad():
                self._tell("forward_recorded", forward, self._budget)
        self._record_if_due()

    def _record_if_due(self) -> None:
        if self._forward is not None or self._recorded == RECORDED_PASSES:
            return
        # A loop without an optimizer may update its weights by hand after each pass.
        updates = self.updates if self.session.optimizers() else max(self.updates, self._backwards)
        is_time = (
            updates >= UPDATES_BEFORE_EXPERIMENTS or self._backwards >= PASSES_BEFORE_EXPERIMENTS
        )
        if is_time:
            is_sharded = any(type(x).__name__ == "DTensor" for x in self.ledger.parameters())
            self._forward = Forward(
                self.options.experiment_budget_mb * 2**20, is_sharded, self.session.modules
            )

    def _skip_evaluation(self) -> None:
        """An evaluation between two steps must not fill the recording."""
        if self._forward is not None and not any(each.learns for each in self._forward.calls):
            self._forward = None
            self._record_if_due()

    def _update_begins(self, update: Update) -> None:
        update.hidden = True
        self._notice_gap()
        self.updates += 1
        self._tell("updated", self.ledger.update_begins(update))

    def _update_ended(self, update: Update) -> None:
        self.ledger.update_ended(update)
        self._record_if_due()
        if self._reached != self.ledger.reached:
            self._reached, self._stage_start = self.ledger.reached, self.updates - 1
        # A script may free its model before it ends, so a review at the end is not enough. Each
        # stage of training, such as a fold or a new head, gets early reviews of its own.
        if _is_review_due(self.updates):
            self.store_verdicts()
        elif _is_review_due(self.updates - self._stage_start):
            self._tell("review")

    def _notice_gap(self) -> None:
        step = self.session.step
        if self._step is not None and step > self._step + 1 and self.session.settings.steps:
            self.ledger.forget()
        self._first_step, self._step = self.first_step, step

    def _clip_begins(
        self, parameters: Any, max_norm: float, total_norm: Tensor, *_: Any, **__: Any
    ) -> None:
        if not self.session.watching:
            return
        # Reading a generator would use it up, so take the gradients that were read for the norm.
        is_listed = isinstance(parameters, list | tuple | Tensor)
        clipped = tensors_in(parameters) if is_listed else self.ledger.fetched()
        self.ledger.clip_begins(clipped, float(max_norm), total_norm)

    def store_verdicts(self) -> None:
        """Let the rules judge the run so far, and store where each stands."""
        self._tell("review")
        for rule in self._rules:
            self._table.append((rule.kind, rule.purpose, *_verdict(rule)))


def _is_review_due(updates: int) -> bool:
    return updates == OCCURRENCES or is_sampled(updates)


def _verdict(rule: Rule) -> tuple[str, str]:
    if rule.findings:
        return FAILED, next(iter(rule.findings.values())).message
    if rule.gap:
        return SKIPPED, rule.gap
    return (PASSED, rule.checked) if rule.checked else (NOT_APPLICABLE, rule.reason)


def _is_outermost(call: Call) -> bool:
    parent = call.parent
    while parent is not None and parent.kind != "module":
        parent = parent.parent
    return parent is None
