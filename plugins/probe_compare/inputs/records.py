"""One side of a comparison: its tensors as columns, a step at a time, grouped into calls."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from probe_runner.plugin import OpInfo, op_info, parse_record, parse_slot

# Besides the columns that are listed below, `shape` holds tuples.
Columns = dict[str, np.ndarray]
Shape = tuple[int, ...]
T = TypeVar("T")

TEXTS = ("phase", "name", "op", "module", "kind", "file", "slot", "dtype", "hash", "saved")
COUNTS = ("step", "seq", "line", "numel", "num_nan", "num_inf", "num_neg_inf", "num_zero")
STATISTICS = ("min", "max", "mean", "norm")
FLAGS = ("parameter", "uninitialized")
SKETCH_SIZE = 64

# Two implementations use either op of each pair for the same purpose, so they are paired.
_PAIRED_WITH = {
    "mm": "matmul", "bmm": "matmul", "view": "reshape", "unsafe_view": "reshape",
    "safe_softmax": "softmax",
}  # fmt: skip


class Recording(Protocol):
    """A tensor_check run or an msprobe dump."""

    path: Path
    ranks: list[int]
    step_count: int
    kinds: set[str]
    statistics_only: bool

    def steps(self, rank: int) -> Iterator[Columns]:
        """Each step's tensors in turn. Every column ends with a blank, which index -1 reads."""

    def facts(self) -> dict[str, Any]:
        """Its environment and config."""


@dataclass(eq=False, slots=True)
class RecordedCall:
    """One call of one side. `inputs` and `outputs` index the columns of its step.

    op       equal for calls that may be paired
    info     the core's facts about the op. There are none for a `custom` call
    custom   a module or an autograd function, whose name says nothing about what it computes
    module   the path as the candidate spells it
    shape    that of the first output
    """

    name: str
    kind: str
    op: str
    info: OpInfo
    custom: bool
    module: str | None
    phase: str
    inputs: range
    outputs: range
    shape: Shape | None
    site: tuple[str | None, int]
    is_backward: bool
    forward: "RecordedCall | None" = None

    @property
    def only_moves(self) -> bool:
        """Whether it is a view or a copy. An error in its result was usually made before it."""
        return self.info.role in ("view", "copy")


@dataclass
class Step:
    columns: Columns
    calls: list[RecordedCall] = field(default_factory=list)

    @property
    def number(self) -> int:
        return int(self.columns["step"][0])

    def only_copies(self, call: RecordedCall) -> bool:
        """Whether a call hands on its first input, at most in another dtype or other memory."""
        if call.info.role not in ("view", "copy", "import") or not call.inputs:
            return False
        hashes, first = self.columns["hash"], call.inputs.start
        return self.columns["shape"][first] == call.shape and (
            call.info.role == "copy" or hashes[first] == hashes[call.outputs.start]
        )


def with_calls(columns: Columns, kinds: set[str], renamed: Callable[[str], str]) -> Step:
    """Group a step's tensors into calls of these kinds, and link each backward to its forward."""
    step, forwards = Step(columns), {}
    for call in _calls(columns, renamed):
        if call.kind not in kinds:
            continue
        if not call.is_backward:
            forwards[call.name] = call
        elif call.kind != "kernel":
            call.forward = forwards.get(parse_record(call.name).forward)
        step.calls.append(call)
    return step


def _calls(columns: Columns, renamed: Callable[[str], str]) -> Iterator[RecordedCall]:
    seq = columns["seq"][:-1]
    starts = np.flatnonzero(np.diff(seq, prepend=-1))
    ends = np.append(starts[1:], len(seq))
    is_input = mapped(lambda slot: not parse_slot(slot).is_result, columns["slot"][:-1], np.int64)
    splits = starts + np.add.reduceat(is_input, starts)
    shapes = columns["shape"][np.where(splits < ends, splits, -1)]
    names, kinds, ops, phases = (columns[key][starts] for key in ("name", "kind", "op", "phase"))
    distinct: dict[Any, Any] = {}
    places = zip(columns["file"][starts], scalars(columns["line"][starts]), strict=True)
    sites = (distinct.setdefault(place, place) for place in places)
    modules = mapped(lambda path: path and renamed(path), columns["module"][starts])
    bounds = zip(scalars(starts), scalars(splits), scalars(ends), strict=True)
    for name, kind, op, module, phase, (start, split, end), shape, site in zip(
        names, kinds, ops, modules, phases, bounds, shapes, sites, strict=True
    ):
        family, is_backward, _, _ = parse_record(name)
        op, info, custom = _operation(op, family)
        inputs, outputs = range(start, split), range(split, end)
        yield RecordedCall(
            name, kind, op, info, custom, module, phase, inputs, outputs, shape, site, is_backward
        )


@cache
def _operation(op: str, family: str) -> tuple[str, OpInfo, bool]:
    """The `op`, `info` and `custom` of a call."""
    info = op_info(op, family)
    if family in ("Module", "Autograd", "Triton"):
        return f"{family}.{op}", info, True  # The prefix keeps a class `mul` apart from the op.
    name = _PAIRED_WITH.get(info.name, info.name)
    return f"foreach_{name}" if info.per_item else name, info, False


def by_step(
    streams: Sequence[Iterable[T] | None], step_of: Callable[[T], int]
) -> Iterator[tuple[int, dict[int, T]]]:
    """Each step, with its item from every stream that has one, under that stream's index."""
    tagged = [zip(itertools.repeat(index), each or ()) for index, each in enumerate(streams)]
    merged = heapq.merge(*tagged, key=lambda item: step_of(item[1]))
    for step, items in itertools.groupby(merged, lambda item: step_of(item[1])):
        yield step, dict(items)


def mapped(function: Callable[[Any], Any], values: np.ndarray, dtype: Any = object) -> np.ndarray:
    """Apply a function once for each distinct value."""
    items = values.tolist()
    results = {item: function(item) for item in set(items)}
    return np.fromiter(map(results.__getitem__, items), dtype, len(items))


def scalars(values: np.ndarray) -> Any:
    """A view that is as quick to index as a list, without a Python object for each value."""
    return values.data


def joined(pieces: Sequence[Columns]) -> Columns:
    """Join the pieces of a step, and end each column with a blank. The pieces are emptied."""
    columns = {}
    for key in list(pieces[0]):
        first = pieces[0][key]
        blank = np.full((1, *first.shape[1:]), None if first.dtype == object else 0, first.dtype)
        columns[key] = np.concatenate([*(piece.pop(key) for piece in pieces), blank])
    return columns
