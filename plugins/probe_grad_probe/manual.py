"""Records the parameters that no optimizer holds, which a script may update by hand.

No event marks such an update. Gradients are read after the backward pass, and again when the step
ends, by which time they have been clipped or reduced, unless they have been cleared.
"""

import itertools
from functools import partial
from typing import Any

import torch

from probe_grad_probe.parameters import Parameters
from probe_grad_probe.records import GradientTables, Snapshot, gradient_of
from probe_grad_probe.tables import MANUAL
from probe_runner.observing import Session


class ManualUpdates:
    def __init__(self, session: Session, parameters: Parameters, output: GradientTables) -> None:
        self._session = session
        self._parameters = parameters
        self._output = output
        self._step = 0
        self._leaves: list[torch.Tensor] = []
        self._waiting: list[tuple[Snapshot, torch.Tensor | None]] = []
        self._leaf_numbers = itertools.count()
        # `torch.autograd.grad` sets no `.grad`, so hooks catch the gradients until a pass sets one.
        self._sets_grads = False
        self._hooks: list[Any] = []
        self._hooked: dict[int, torch.Tensor] = {}

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        if self._weights_moved():
            self.write_waiting()
        self.remove_hooks()
        if self._parameters.any_held:
            return
        tensors = self._parameters.model_parameters()
        self._leaves = [] if tensors else self._name_leaves(roots)
        tensors = tensors or self._leaves
        alone = not self._sets_grads and self._session.world_size == 1
        if alone and len(self._unheld(tensors)) == len(tensors):
            self._hooks = [
                tensor.register_hook(partial(self._hooked.__setitem__, id(tensor)))
                for tensor in tensors
                if tensor.requires_grad and not torch.nn.parameter.is_lazy(tensor)
            ]

    def after_backward(self) -> None:
        tensors = self._unheld(self._parameters.model_parameters() or self._leaves)
        self._sets_grads |= any(gradient_of(tensor) is not None for tensor in tensors)
        waiting = []
        for tensor in tensors:
            if entry := self._parameters.watched(tensor):
                snapshot, gradient = Snapshot(self._session, entry, tensor), gradient_of(tensor)
                gradient = self._hooked.get(id(tensor)) if gradient is None else gradient
                if self._output.read(snapshot, gradient):
                    waiting.append((snapshot, gradient))
        if _any_gradient(waiting) or not _any_gradient(self._waiting):
            self._waiting, self._step = waiting, self._session.step
        self.remove_hooks()

    def write_waiting(self, step: int | None = None) -> None:
        """Write the last backward's snapshots, now that the script has had time to apply them."""
        waiting, self._waiting = self._waiting, []
        waiting = [each for each in waiting if not each[0].entry.held]
        for snapshot, earlier in waiting:
            self._read_again(snapshot, earlier)
        snapshots = [snapshot for snapshot, _ in waiting]
        if snapshots:
            skipped = _was_skipped(self._session, snapshots)
            self._output.write(snapshots, self._step, optimizer=MANUAL, skipped=skipped)

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._hooked.clear()

    def _read_again(self, snapshot: Snapshot, earlier: torch.Tensor | None) -> None:
        now = gradient_of(snapshot.parameter)
        gradient = earlier if now is None else now
        begun = None if gradient is None else self._session.readings.summary(gradient)
        if begun is None or snapshot.gradient is None:
            return
        before, after = self._session.readings.finish([snapshot.gradient, begun])
        if after.num_zero == after.numel > before.num_zero:
            self._session.note(
                "Gradients outside an optimizer were zeroed in place, so they are recorded as the "
                "backward pass left them, without any clipping or reduction that followed."
            )
        elif after.hash != before.hash:
            self._output.read(snapshot, gradient)

    def _weights_moved(self) -> bool:
        counts = [snapshot.count_lost_updates() for snapshot, _ in self._waiting]
        return any(lost < tried for tried, lost in self._session.readings.fetch(counts))

    def _unheld(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = [tensor for tensor in tensors if not self._parameters.is_held(tensor)]
        held = self._parameters.in_optimizers() if tensors else set()
        return [tensor for tensor in tensors if id(tensor) not in held]

    def _name_leaves(self, roots: list[torch.Tensor]) -> list[torch.Tensor]:
        """Name the graph's leaves, unless an optimizer holds some: the others are then inputs."""
        leaves = _leaves(roots)
        if self._parameters.in_optimizers() & set(map(id, leaves)):
            return []
        for leaf in leaves:
            if not self._parameters.knows(leaf):
                self._parameters.name_loose(leaf, f"tensor{next(self._leaf_numbers)}")
        return leaves


def _any_gradient(waiting: list[tuple[Snapshot, torch.Tensor | None]]) -> bool:
    return any(gradient is not None for _, gradient in waiting)


def _was_skipped(session: Session, snapshots: list[Snapshot]) -> bool:
    """Whether there were non-finite gradients, and none of them reached its weights."""
    snapshots = [snapshot for snapshot in snapshots if snapshot.gradient is not None]
    gradients = session.readings.finish([snapshot.gradient for snapshot in snapshots])
    spoilt = [
        session.readings.summary(snapshot.parameter)
        for snapshot, gradient in zip(snapshots, gradients, strict=True)
        if gradient.num_nan or gradient.num_inf
    ]
    weights = session.readings.finish([each for each in spoilt if each is not None])
    return bool(weights) and not any(each.num_nan or each.num_inf for each in weights)


def _leaves(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    """The leaves of the autograd graph, which are the parameters of a script without modules."""
    nodes: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)
    return [node.variable for node in nodes if node.name().endswith("AccumulateGrad")]
