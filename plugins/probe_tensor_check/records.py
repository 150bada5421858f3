"""What is kept of a call until its summaries are complete, and the tables that it ends in."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from probe_runner.observing import Call, Session, Summary, pieces, unobserved
from probe_runner.plugin import dtype_info

COLUMNS = {
    "step": "int", "seq": "int", "phase": "str", "name": "str", "op": "str", "module": "str",
    "kind": "str", "family": "str", "is_backward": "bool",
    "parent": "str", "file": "str", "line": "int",
    "slot": "str", "parameter": "bool", "uninitialized": "bool", "saved": "str",
    "num_overflow": "int", "num_underflow": "int",
    "device": "str", "dtype": "str", "shape": "ints", "numel": "int",
    "num_nan": "int", "num_inf": "int", "num_neg_inf": "int", "num_zero": "int",
    "min": "float", "max": "float", "mean": "float", "norm": "float",
    "hash": "str", "sketch": "bytes",
}  # fmt: skip

# The counts and ranges are sums over the whole run, so they are written no more often than this.
INTERVAL_SECONDS = 5.0

_NOTHING_COUNTED = (None, None)

CALL_COLUMNS = {"op": "str", "phase": "str", "inputs": "str", "outputs": "str", "calls": "int"}
RANGE_COLUMNS = {"module": "str", "phase": "str", "dtype": "str", "low": "float", "high": "float"}


@dataclass(slots=True)
class Operand:
    """One tensor of a call. `summary` and `lost` may wait on its device until the step ends."""

    slot: str
    parameter: bool
    summary: Any = None
    uninitialized: bool = False
    saved: str | None = None
    lost: Any = None
    excused: bool = False  # Its NaN and Inf stay inside one of torch's formulas.
    # On a device, it is `uninitialized` only if the two summaries of each pair turn out equal.
    unless_changed: Sequence[tuple[Any, Any]] = ()

    @property
    def is_non_finite(self) -> bool:
        bad = self.summary.num_nan or self.summary.num_inf
        return bool(bad) and not (self.uninitialized or self.excused)


@dataclass(slots=True)
class CallRecord:
    seq: int
    call: Call
    inputs: list[Operand]
    outputs: list[Operand]
    formula: Hashable | None = None
    has_infinite_argument: bool = False  # Known only in `mode=abort`.

    def rows(self, operands: list[Operand]) -> list[tuple[Any, ...]]:
        call, site = self.call, self.call.site
        head = (
            call.step, self.seq, call.phase, call.name, call.op, call.module,
            call.kind, call.family, call.is_backward,
            call.parent and call.parent.name, site.file, site.line,
        )  # fmt: skip
        return [
            head + (each.slot, each.parameter, each.uninitialized, each.saved)
            + (each.lost or _NOTHING_COUNTED) + each.summary
            for each in operands
        ]  # fmt: skip


def blank_summary(like: torch.Tensor | Summary) -> Summary:
    """Stands for unwritten memory, so that two equal runs have equal records."""
    kind = str(like.device), dtype_info(like.dtype).name, tuple(like.shape), math.prod(like.shape)
    return Summary(*kind, 0, 0, 0, 0, None, None, None, None, "", bytes(256))


def count_lost(values: torch.Tensor, target_dtype: str) -> torch.Tensor | None:
    """How many finite values would round past the target's range, and how many to zero.

    The two counts stay on the tensor's device. None for what is not a float.
    """
    if not values.is_floating_point():
        return None
    target = dtype_info(target_dtype)
    half_step = math.ldexp(0.25, math.frexp(target.largest)[1] - target.fraction_bits)
    with unobserved():
        counts = values.new_zeros(2, dtype=torch.int64)
        for piece in pieces(values):
            sizes = (piece if piece.dtype is torch.float64 else piece.float()).abs()
            too_large = (sizes >= target.largest + half_step) & (sizes < math.inf)
            too_small = (sizes <= target.smallest / 2) & (sizes > 0)
            counts += torch.stack([too_large.count_nonzero(), too_small.count_nonzero()])
        return counts


class SumTables:
    """Counts calls by dtype, and each module's range of values, whichever rows the mode keeps."""

    def __init__(self, session: Session) -> None:
        self._call_table = session.table("calls", CALL_COLUMNS)
        self._range_table = session.table("ranges", RANGE_COLUMNS)
        self._calls: dict[tuple[Any, ...], int] = {}
        self._ranges: dict[tuple[str | None, str, str], list[float]] = {}
        self._due = 0.0

    def add(self, record: CallRecord) -> None:
        call = record.call
        key = call.op, call.phase, _dtypes(record.inputs), _dtypes(record.outputs)
        self._calls[key] = self._calls.get(key, 0) + 1
        if call.phase == "optimizer":  # Half of a step's calls, whose ranges no chart shows.
            return
        for operand in record.outputs:
            summary = operand.summary
            overflowed = summary.num_inf > summary.num_neg_inf  # -Inf is most often a mask.
            has_range = overflowed or summary.norm and "float" in summary.dtype
            if operand.uninitialized or not has_range:
                continue
            bounds = self._ranges.setdefault(
                (call.module, call.phase, summary.dtype), [math.inf, 0.0]
            )
            if overflowed:
                bounds[1] = math.inf
            else:
                # A typical size is the root mean square of the values other than zero.
                typical = summary.norm / math.sqrt(summary.numel - summary.num_zero)
                bounds[:] = min(bounds[0], typical), max(bounds[1], summary.max, -summary.min)

    def write_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        for (op, phase, inputs, outputs), count in self._calls.items():
            self._call_table.append((op, phase, _listed(inputs), _listed(outputs), count))
        for key, bounds in self._ranges.items():
            self._range_table.append((*key, *bounds))
        self._calls, self._ranges = {}, {}
        self._due = time.monotonic() + INTERVAL_SECONDS


def _dtypes(operands: list[Operand]) -> frozenset[str]:
    return frozenset([operand.summary.dtype for operand in operands])


def _listed(dtypes: frozenset[str]) -> str:
    return ", ".join(sorted(dtypes))
