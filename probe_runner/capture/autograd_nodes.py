"""Remembers which forward call made each autograd node, to place a backward kernel."""

import torch

from probe_runner.capture.events import Call

next_node_number = torch.autograd._get_sequence_nr

_GENERATION = 5_000
_LONGEST_STEP = 500_000


class NodeOwners:
    """Maps a node's sequence number to its call.

    Entries move from a young dict to an old one and are then dropped, which bounds the memory.
    """

    def __init__(self) -> None:
        self._young: dict[int, Call] = {}
        self._old: dict[int, Call] = {}
        self._writer: Call | None = None
        self._next = 0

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

    def owner(self, number: int) -> Call | None:
        return self._young.get(number) or self._old.get(number)

    def age(self) -> None:
        # Age by size and not by step: when each call of a model counts as a step, a backward can
        # come many steps after its forward.
        if len(self._young) > _GENERATION:
            self._old, self._young = self._young, {}


def _needs_gradient(call: Call) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for _, tensor in call.inputs)
