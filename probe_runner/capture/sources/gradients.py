"""Backward records of modules and API calls, from hooks on the autograd nodes that each made.

torch's own backward hooks wrap tensors, which changes what a model computes (`q is k` turns false)
and breaks in-place ops. Hooks on nodes only look. They hold no node and no forward tensor, or the
graph would never be freed.
"""

from functools import partial
from typing import Any, NamedTuple

import torch

from probe_runner.capture.autograd_nodes import next_node_number
from probe_runner.capture.events import Call, result_slots
from probe_runner.capture.tracker import Tracker
from probe_runner.ops.names import parse_slot
from probe_runner.tensors.access import readable, unobserved

_AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

Gradients = tuple[torch.Tensor | None, ...]


class Tap(NamedTuple):
    """The position of a slot's gradient among the gradients of an autograd node.

    `shape` is set if the slot is a view and the node belongs to its base. The base's gradient is
    then reshaped to it.
    """

    position: int
    slot: str
    shape: torch.Size | None


class InputEdges:
    """Where a call's inputs join the graph, noted before an in-place op can move them."""

    def __init__(self, call: Call) -> None:
        self.first_node = next_node_number()
        self.order: list[str] = []
        self._slots: dict[Any, tuple[str, torch.Size | None]] = {}
        for slot, tensor in call.inputs:
            if tensor.requires_grad:
                self._add(_gradient_slot(slot), tensor)

    @staticmethod
    def of(call: Call) -> "InputEdges | None":
        if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
            return None
        return InputEdges(call)

    def _add(self, slot: str, tensor: torch.Tensor) -> None:
        self.order.append(slot)
        edge = _edge(tensor) or id(tensor)
        if edge not in self._slots or self._slots[edge][1] is not None:
            self._slots[edge] = slot, None
        # Writing to a view bypasses the view's node, and sends the gradient to its base.
        if base_edge := _base_edge(tensor):
            self._slots.setdefault(base_edge, (slot, tensor.shape))

    def slot(self, node: Any, number: int) -> tuple[str, torch.Size | None] | None:
        return self._slots.get(
            id(node.variable) if type(node) is _AccumulateGrad else (node, number)
        )

    def is_inside(self, node: Any) -> bool:
        return type(node) is not _AccumulateGrad and node._sequence_nr() >= self.first_node


class _Record:
    """Collects one call's gradients during a backward."""

    __slots__ = ("forward", "order", "exits", "waiting", "call", "inputs", "outputs")

    def __init__(self, forward: Call, order: list[str]) -> None:
        self.forward = forward
        self.order = order
        self.exits = self.waiting = 0
        self.call: Call | None = None
        self.inputs: dict[str, torch.Tensor] = {}
        self.outputs: dict[str, torch.Tensor] = {}


class GradientRecords:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._open: dict[_Record, None] = {}

    def follow(self, call: Call, edges: InputEdges) -> None:
        """Hook the nodes by which gradients enter and leave a call that has just returned."""
        entries = _entries(call, edges)
        if not entries:
            if call.kind == "module":
                self._follow_identity(call, edges)
            return
        record = _Record(call, edges.order)
        for node, taps in entries.items():
            node.register_prehook(partial(self._hook, self._enter, record, taps))
        for node, taps in _exits(list(entries), edges).items():
            node.register_hook(partial(self._hook, self._leave, record, taps))
            record.exits += 1

    def _follow_identity(self, call: Call, edges: InputEdges) -> None:
        """A module that returns its input has no node, and passes on the gradient that it gets."""
        for slot, tensor in result_slots(call.result)[:1]:
            if (edge := _edge(tensor)) and (source := edges.slot(*edge)):
                record = _Record(call, edges.order)
                taps = [Tap(edge[1], _incoming_slot(slot), None), Tap(edge[1], source[0], None)]
                edge[0].register_prehook(partial(self._hook, self._pass_through, record, taps))

    def _hook(
        self, action: Any, record: _Record, taps: list[Tap], gradients: Gradients, *_: Gradients
    ) -> None:
        tracker = self._tracker
        if tracker.watching and not tracker.thread.busy:
            tracker.guarded(action, record, taps, gradients)

    def _enter(self, record: _Record, taps: list[Tap], gradients: Gradients) -> None:
        if record.call is None:
            record.call = self._tracker.backward_of(record.forward)
            self._tracker.select(record.call, record.call)
            record.waiting = record.exits
            self._open[record] = None
        for tap in taps if record.call.selected else ():
            if tap.slot not in record.inputs and (gradient := _take(gradients, tap)) is not None:
                record.inputs[tap.slot] = gradient

    def _leave(self, record: _Record, taps: list[Tap], gradients: Gradients) -> None:
        if record.call is None:
            return
        for tap in taps if record.call.selected else ():
            if (gradient := _take(gradients, tap)) is not None:
                earlier = record.outputs.get(tap.slot)
                record.outputs[tap.slot] = gradient if earlier is None else _sum(earlier, gradient)
        record.waiting -= 1
        if record.waiting == 0:
            self._finish(record)

    def _pass_through(self, record: _Record, taps: list[Tap], gradients: Gradients) -> None:
        record.exits = 1
        self._enter(record, taps[:1], gradients)
        self._leave(record, taps[1:], gradients)

    def _finish(self, record: _Record) -> None:
        if record.forward.kind == "module":
            # A child with an unused output waits for nodes that will never run.
            for child in [each for each in self._open if _runs_in(each.forward, record.forward)]:
                self._emit(child)
        self._emit(record)

    def finish_all(self, emit: bool) -> None:
        for record in reversed(list(self._open)):
            self._emit(record, emit)

    def _emit(self, record: _Record, emit: bool = True) -> None:
        call, inputs, outputs = record.call, record.inputs, record.outputs
        record.call, record.inputs, record.outputs = None, {}, {}
        del self._open[record]
        if call is not None and inputs and emit:
            call._inputs = sorted(inputs.items())
            call._outputs = [(slot, outputs[slot]) for slot in record.order if slot in outputs]
            self._tracker.bus.before_record(call)
            self._tracker.bus.after_record(call)
            call.release()


def _entries(call: Call, edges: InputEdges) -> dict[Any, list[Tap]]:
    entries: dict[Any, list[Tap]] = {}
    for slot, tensor in call.outputs:
        if not tensor.requires_grad:
            continue
        # Hook a view's base too: a later in-place op takes the view's node out of the graph.
        for edge, shape in ((_edge(tensor), None), (_base_edge(tensor), True)):
            if edge and edges.is_inside(edge[0]):
                tap = Tap(edge[1], _incoming_slot(slot), tensor.shape if shape else None)
                entries.setdefault(edge[0], []).append(tap)
    return entries


def _exits(pending: list[Any], edges: InputEdges) -> dict[Any, list[Tap]]:
    """The call's nodes that send gradients out of it, each with the inputs that it feeds."""
    exits: dict[Any, list[Tap]] = {}
    visited = set(pending)
    while pending:
        node = pending.pop()
        for position, (target, number) in enumerate(node.next_functions):
            if target is None:
                continue
            source = edges.slot(target, number)
            if source is not None:
                exits.setdefault(node, []).append(Tap(position, *source))
            elif not edges.is_inside(target):
                exits.setdefault(node, [])
            elif target not in visited:
                visited.add(target)
                pending.append(target)
    return exits


def _edge(tensor: torch.Tensor) -> tuple[Any, int] | None:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # A view that autograd can no longer follow. Using it would raise too.
        return None
    return None if node is None else (node, tensor.output_nr)


def _base_edge(tensor: torch.Tensor) -> tuple[Any, int] | None:
    """The edge of a view's base, if the view only reshapes it."""
    base = tensor._base
    if base is None or type(tensor) is not torch.Tensor or tensor.is_nested or base.is_nested:
        return None
    if tensor.layout is not torch.strided or base.layout is not torch.strided:
        return None
    alike = base.numel() == tensor.numel() and base.dtype == tensor.dtype
    return _edge(base) if alike and base.is_contiguous() and tensor.is_contiguous() else None


def _take(gradients: Gradients, tap: Tap) -> torch.Tensor | None:
    gradient = gradients[tap.position]
    if gradient is None or tap.shape is None:
        return gradient
    if type(gradient) is not torch.Tensor or gradient.layout is not torch.strided:
        return None
    with unobserved():
        return gradient.reshape(tap.shape)


def _sum(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    with unobserved():
        terms = [readable(each.to_dense() if each.is_sparse else each) for each in (first, second)]
        if terms[0] is None or terms[1] is None or terms[0].shape != terms[1].shape:
            return first
        return terms[0] + terms[1]


def _runs_in(call: Call, outer: Call) -> bool:
    parent = call.parent
    while parent is not None and parent is not outer:
        parent = parent.parent
    return parent is outer


def _gradient_slot(slot: str) -> str:
    role, key = parse_slot(slot)
    return f"parameter_grad.{key}" if role == "parameter" else f"output.{key}"


def _incoming_slot(slot: str) -> str:
    return f"input.{parse_slot(slot).key}"
