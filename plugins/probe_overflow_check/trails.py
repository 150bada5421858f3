"""Where each bad value was born, and the calls that it has passed through since.

A `Birth` is the call that made a bad value, and a `Trail` is its way from there to one tensor.
`Labels` keeps the trails by storage, so that views and tensors saved for backward have them too.
"""

import inspect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from probe_overflow_check.causes import Diagnosis
from probe_overflow_check.operands import Bad, blamed_op, covers_storage
from probe_overflow_check.repro import Reproducer
from probe_overflow_check.upstream import Hop
from probe_runner.observing import Call, StorageMap

MAX_TRAILS = 8
HOPS_AT_EACH_END = 8

# The file, line, op and phase. The calls that share them get one finding between them.
OpSite = tuple[str | None, int | None, str, str]

_birth_numbers = itertools.count()


class Kind(IntEnum):
    """How a bad value came about. The kind most likely to be at fault comes first."""

    ACCIDENT = 0  # A kernel computed it.
    DATA = 1  # It was already bad when it entered torch.
    RECEIVED = 2  # Another rank sent it.
    DELIBERATE = 3  # The script asked for it, as for a mask of -inf.
    UNINITIALISED = 4


@dataclass(eq=False)
class Birth:
    """The first appearance of a bad value. It becomes an origin if the value reaches a sink.

    routine      healthy scripts make such values too, as with missing labels or a mask's log
    operands, diagnosis, reproducer, upstream  the evidence, if any was collected
    garbage      for uninitialised memory, how many NaN and how many Inf it held
    for_backward it is in a side result that only the kernel's own backward reads
    is_partial   the tensor that it was born in had finite values too
    peaks        by module, the largest true value where an overflow of float16 came near the limit
    left_right_result  a run in a wider dtype showed that it did no harm
    instruction  the bytecode offset in the user's frame, which tells apart the calls of one line
    absorbed_by  the first kernel that took the value in and gave only finite results
    internal     one call of the user's, or one backward node, both made and absorbed it
    in_model     a model's code made it, in a run that has had no backward
    sent         a collective sent it to other ranks
    """

    kind: Kind
    call: Call
    bad: Bad
    routine: bool = False
    operands: list[dict[str, Any]] | None = None
    diagnosis: Diagnosis | None = None
    reproducer: Reproducer | None = None
    upstream: list[Hop] = field(default_factory=list)
    garbage: tuple[int, int] | None = None
    for_backward: bool = False
    is_partial: bool = False
    peaks: dict[str, float] = field(default_factory=dict)
    left_right_result: bool = False
    instruction: int | None = None
    absorbed_by: Call | None = None
    internal: bool = False
    in_model: bool = False
    sent: bool = False
    reached_sink: bool = False
    order: int = field(default_factory=_birth_numbers.__next__)

    def absorb(self, call: Call) -> None:
        born, self.absorbed_by = self.call, call
        if born.site is not call.site:
            return
        if self.instruction is not None:
            self.internal = self.instruction == running_instruction(call)
        else:
            self.internal = born.forward is call.forward

    @property
    def is_empty_ratio(self) -> bool:
        """Whether it is 0/0 or a statistic of too few values, which a metric may leave as NaN."""
        is_ratio = self.call.info.name in ("div", "std", "var") or self.call.info.averages
        return is_ratio and self.kind is Kind.ACCIDENT and self.bad == Bad.NAN

    @property
    def phase(self) -> str:
        imported = self.kind is Kind.DATA or self.call.info.role == "import"
        return "data" if imported else self.call.phase

    @property
    def op_site(self) -> OpSite:
        return self.call.site.file, self.call.site.line, blamed_op(self.call), self.phase


def running_instruction(call: Call) -> int | None:
    """The bytecode offset at which the call's line is now, or None if it is not running."""
    frame = inspect.currentframe()
    while frame is not None and call.site.stack:
        if (frame.f_lineno, frame.f_code.co_name) == call.site.stack[0][1:]:
            return frame.f_lasti
        frame = frame.f_back
    return None


class Trail(NamedTuple):
    """A bad value's way from its birth to one tensor.

    left_out      how many hops were dropped from the middle of a long trail
    computed      whether it went through arithmetic, and was not only copied or moved
    was_gradient  whether it has been part of a gradient
    """

    birth: Birth
    hops: tuple[Call, ...] = ()
    left_out: int = 0
    computed: bool = False
    was_gradient: bool = False

    def through(self, call: Call, computes: bool) -> "Trail":
        hops, left_out = self.hops, self.left_out
        if not _same_hop(hops[-1] if hops else self.birth.call, call):
            hops += (call,)
        if len(hops) > 2 * HOPS_AT_EACH_END:
            hops, left_out = hops[:HOPS_AT_EACH_END] + hops[HOPS_AT_EACH_END + 1 :], left_out + 1
        was_gradient = self.was_gradient or call.phase == "backward"
        return Trail(self.birth, hops, left_out, self.computed or computes, was_gradient)


def _same_hop(first: Call, second: Call) -> bool:
    same_record = first.parent is second.parent and first.parent and first.parent.kind == "api"
    return bool(same_record) or (first.site, first.op) == (second.site, second.op)


class Labels:
    """The trails of each storage that may hold bad values.

    The values may lie in another view of the storage, or have been overwritten, so read a tensor
    before trusting its label. `survived` has the sites whose values once did no harm for a step.
    """

    def __init__(self) -> None:
        self._trails: StorageMap[list[Trail]] = StorageMap()
        self.survived: set[OpSite] = set()

    def __bool__(self) -> bool:
        return len(self._trails) > 0

    def get(self, values: torch.Tensor) -> list[Trail]:
        return self._trails.get(values) or []

    def put(self, values: torch.Tensor, trails: list[Trail]) -> None:
        """Label what was just written. If that is part of a storage, the old trails stay too."""
        if not covers_storage(values):
            trails = trails + self.get(values)
        if trails:
            self._trails[values] = self.ranked(trails)
        else:
            self._trails.pop(values)

    def alive(self) -> list[Trail]:
        return [trail for trails in self._trails.values() for trail in trails]

    def ranked(self, trails: Iterable[Trail]) -> list[Trail]:
        """The likeliest culprits first, with one trail for each kind and site."""
        best: dict[tuple[Kind, OpSite, bool], Trail] = {}
        for trail in sorted(trails, key=self._suspicion):
            birth = trail.birth
            best.setdefault((birth.kind, birth.op_site, birth.call.selected), trail)
        return list(best.values())[:MAX_TRAILS]

    def _suspicion(self, trail: Trail) -> tuple[int, bool, bool, int]:
        birth = trail.birth
        # Of the collectives that wrote to one buffer, only the last can have left this value.
        order = -birth.order if birth.kind is Kind.RECEIVED else birth.order
        return birth.kind, birth.routine, birth.op_site in self.survived, order
