"""Remembers which forward call made each autograd node, to place a backward kernel."""

import threading
from typing import Any

import torch

from probe_runner.capture.events import Call

next_node_number = torch.autograd._get_sequence_nr

_GENERATION = 5_000
_LONGEST_STEP = 500_000
_OWNER = "probe_runner"


class NodeOwners:
    """Maps a node's sequence number to its call.

    Entries move from a young dict to an old one and are then dropped, which bounds the memory.

    An accelerator's backward runs on a thread that numbers its own nodes from 0. It makes nodes
    under checkpointing and `create_graph=True`, and those carry their call in their `metadata`.
    Keeping the backward on the script's thread would change the order in which gradients are added.
    """

    def __init__(self) -> None:
        self._young: dict[int, Call] = {}
        self._old: dict[int, Call] = {}
        self._writer: Call | None = None
        self._next = 0
        self._has_marked = False
        self._unmarked: dict[int, tuple[Call, list[torch.Tensor]]] = {}  # By thread.

    def claim(self, call: Call) -> None:
        """Called at each kernel. Autograd makes a kernel's node just before running it."""
        upto = next_node_number()
        if upto != self._next:
            self._assign(call, upto)
        self._writer = call if call.written else None

    def _assign(self, call: Call, upto: int) -> None:
        # A kernel that writes to a view gets further nodes after it has run.
        if self._writer is None or _needs_gradient(call):
            self._young.setdefault(upto - 1, call)
        # A larger gap means that the nodes were made by another thread, or while we did not watch.
        if 0 < upto - self._next < 64:
            for number in range(self._next, upto):
                self._young.setdefault(number, self._writer or call)
        self._next = upto
        if len(self._young) > _LONGEST_STEP:
            self.age()

    def give(self, number: int, call: Call) -> None:
        self._young[number] = call

    def mark_later(self, call: Call) -> None:
        """For a call on a backward thread. Its results get their node only after it returns."""
        self.mark()
        if _needs_gradient(call):
            self._unmarked[threading.get_ident()] = call, [tensor for _, tensor in call.outputs]

    def mark(self) -> None:
        """Put the call that `mark_later` was last given on its nodes."""
        if self._unmarked and (waiting := self._unmarked.pop(threading.get_ident(), None)):
            self._mark(*waiting)

    def mark_all(self) -> None:
        """Called when a backward has ended, so that no other thread is in the middle of a call."""
        while self._unmarked:
            self._mark(*self._unmarked.popitem()[1])

    def _mark(self, call: Call, results: list[torch.Tensor]) -> None:
        self._has_marked = True
        for result in results:
            # Writing to a view gives its base a new node too.
            written = [result._base] if call.info.in_place and result._base is not None else []
            for tensor in (result, *written):
                if tensor.grad_fn is not None:
                    metadata: Any = tensor.grad_fn.metadata
                    metadata.setdefault(_OWNER, call)

    def owner(self, node: Any) -> Call | None:
        if self._has_marked and (call := node.metadata.get(_OWNER)):
            return call
        number = node._sequence_nr()
        return self._young.get(number) or self._old.get(number)

    def age(self) -> None:
        # Age by size and not by step: when each call of a model counts as a step, a backward can
        # come many steps after its forward.
        if len(self._young) > _GENERATION:
            self._old, self._young = self._young, {}


def _needs_gradient(call: Call) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in call.inputs)
