"""Records each parameter's gradient as its optimizer is about to apply it."""

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from probe_grad_probe.losses import Losses
from probe_grad_probe.manual import ManualUpdates
from probe_grad_probe.options import Options
from probe_grad_probe.parameters import ParameterEntry, Parameters
from probe_grad_probe.records import GradientTables, Snapshot, gradient_of
from probe_runner.observing import Session, Update, unobserved

Optimizer = torch.optim.Optimizer
# A parameter's entry, weights, gradient and learning rate.
Updated = tuple[ParameterEntry, torch.Tensor, torch.Tensor | None, float | None]


@contextlib.contextmanager
def observe(session: Session, options: Options) -> Iterator[None]:
    parameters = Parameters(session, options)
    output = GradientTables(session, options, parameters)
    updates = OptimizerUpdates(session, parameters, output)
    manual = ManualUpdates(session, parameters, output)
    session.subscribe(
        after_module=parameters.module_ran,
        before_backward=unobserved()(manual.before_backward),
        after_backward=unobserved()(manual.after_backward),
        before_update=unobserved()(updates.before),
        after_update=unobserved()(updates.after),
        step_end=unobserved()(manual.write_waiting),
    )
    losses = Losses(session)
    session.subscribe(before_backward=losses.before_backward, step_end=losses.step_end)
    hook = register_module_parameter_registration_hook(parameters.registered)
    try:
        yield
    finally:
        hook.remove()
        manual.remove_hooks()
        with unobserved():
            updates.close()
            parameters.close()


class OptimizerUpdates:
    def __init__(self, session: Session, parameters: Parameters, output: GradientTables) -> None:
        self._session = session
        self._parameters = parameters
        self._output = output
        self._numbers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._groups: WeakKeyDictionary[Optimizer, dict[int, int]] = WeakKeyDictionary()
        self._count = 0
        self._begun: dict[Optimizer, tuple[Update, list[Snapshot]]] = {}
        self._idle: dict[int, tuple[torch.Tensor, str, int, dict[str, Any]]] = {}

    def before(self, update: Update) -> None:
        if update.optimizer not in self._numbers:
            self._numbers[update.optimizer] = self._count
            self._count += 1
        updated = [each.parameter for each in update.copies] or update.parameters()
        self._learn_names(list(updated))
        snapshots = []
        for entry, weights, gradient, lr in [*self._own(update), *self._master_copies(update)]:
            self._parameters.hold(entry)
            snapshot = Snapshot(self._session, entry, weights, lr)
            if self._output.read(snapshot, gradient, update.grad_scale):
                snapshots.append(snapshot)
        self._begun[update.optimizer] = (update, snapshots)

    def _learn_names(self, tensors: list[torch.Tensor]) -> None:
        knows = self._parameters.knows
        if not all(map(knows, tensors)):
            self._parameters.model_parameters()
            # A compiled function calls its modules out of sight.
            if unknown := [t for t in tensors if not knows(t) and gradient_of(t) is not None]:
                self._parameters.model_parameters(unknown)

    def _own(self, update: Update) -> Iterator[Updated]:
        """The optimizer's tensors that stand for no other."""
        masters = {id(each.master) for each in update.copies}
        for tensor, name, lr in self._members(update.optimizer):
            named = id(tensor) not in masters and self._has_name(tensor, name, update)
            if named and (entry := self._parameters.watched(tensor)):
                yield entry, tensor, gradient_of(tensor), lr

    def _master_copies(self, update: Update) -> Iterator[Updated]:
        """A trainer's flat float32 tensors, cut into this rank's pieces of each parameter."""
        members = self._members(update.optimizer) if update.copies else ()
        rates = {id(tensor): lr for tensor, _, lr in members}
        for copy in update.copies:
            if entry := self._parameters.watched_copy(copy):
                gradient = None if update.skipped else gradient_of(copy.master)
                gradient = None if gradient is None else copy.cut_from(gradient)
                yield entry, copy.cut_from(copy.master), gradient, rates.get(id(copy.master))

    def after(self, update: Update) -> None:
        if update.optimizer in self._begun:
            _, snapshots = self._begun.pop(update.optimizer)
            self._output.write(snapshots, update.step, **self._columns(update))

    def close(self) -> None:
        """Write a step that raised, and the tensors that never had a gradient or a model."""
        for update, snapshots in list(self._begun.values()):
            for snapshot in snapshots:
                snapshot.forget_samples()
            self.after(update)
        for tensor, name, step, columns in self._idle.values():
            if not self._parameters.knows(tensor):
                self._parameters.name_loose(tensor, name)
                if entry := self._parameters.watched(tensor):
                    self._output.write([Snapshot(self._session, entry, tensor)], step, **columns)

    def _has_name(self, tensor: torch.Tensor, name: str, update: Update) -> bool:
        """A tensor that has no gradient is not named yet, since its model may be called later."""
        if self._parameters.knows(tensor):
            return True
        if gradient_of(tensor) is None:
            if not update.skipped:
                idle = tensor, name, update.step, self._columns(update)
                self._idle.setdefault(id(tensor), idle)
            return False
        self._parameters.name_loose(tensor, name)
        return True

    def _members(self, optimizer: Optimizer) -> Iterator[tuple[torch.Tensor, str, float | None]]:
        """Each tensor, the name that it gets if it is in no model, and its learning rate."""
        # A trainer may show the optimizer one group at a time, so its place is not its number.
        numbers = self._groups.setdefault(optimizer, {})
        for group in optimizer.param_groups:
            number = numbers.setdefault(id(group), len(numbers))
            lr = None if group.get("lr") is None else float(group["lr"])
            prefix = f"optimizer{self._numbers[optimizer]}.group{number}"
            given = group.get("param_names", ())
            for index, tensor in enumerate(group["params"]):
                yield (
                    tensor,
                    f"{prefix}.{given[index] if index < len(given) else f'param{index}'}",
                    lr,
                )

    def _columns(self, update: Update) -> dict[str, Any]:
        optimizer = update.optimizer
        number = self._numbers[optimizer]
        return {"op": type(optimizer).__name__, "optimizer": number, "skipped": update.skipped}
