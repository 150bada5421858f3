"""Pairs the calls of two steps by module path and position in it, and then their tensors."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from probe_compare.inputs.records import RecordedCall, Step, scalars
from probe_runner.plugin import parse_slot

# difflib is quadratic, so a long sequence is aligned a window at a time.
WINDOW = 400

Pair = tuple[RecordedCall, RecordedCall]
Token = Callable[[RecordedCall], Hashable]

# What two calls must share to be paired, from the strictest test to the loosest. Each test is
# tried on the gaps between the pairs that the stricter ones made.
_LIKENESSES: tuple[Token, ...] = (
    lambda call: (call.op, call.shape, call.site),
    lambda call: (call.op, call.shape),
    lambda call: call.op,
)


@dataclass(eq=False, slots=True)
class Match:
    """A call of the baseline (`a`), of the candidate (`b`), or one of each.

    `call` is the candidate's if there is one. `inputs` and `outputs` are rows of the alignment.
    `rewritten` says that the two sides ran different operations in this module, so the two calls
    may serve different purposes.
    """

    a: RecordedCall | None
    b: RecordedCall | None
    call: RecordedCall
    rewritten: bool
    inputs: range = range(0)
    outputs: range = range(0)
    forward: "Match | None" = None

    @property
    def paired(self) -> bool:
        return self.a is not None and self.b is not None

    @property
    def same_op(self) -> bool:
        return self.a is None or self.b is None or self.a.op == self.b.op

    @property
    def rows(self) -> range:
        return range(self.inputs.start, self.outputs.stop)


@dataclass
class Alignment:
    """One step of both sides as a table, with a row for each pair of tensors.

    Row `i` holds tensor `index_a[i]` of the baseline and tensor `index_b[i]` of the candidate. The
    index is -1 on a side that lacks the tensor. `homes` maps each module that has no partner to
    the nearest one around it that has.
    """

    a: Step
    b: Step
    matches: list[Match]
    index_a: np.ndarray
    index_b: np.ndarray
    homes: dict[str | None, str] = field(default_factory=dict)
    _either: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def owners(self) -> np.ndarray:
        """The number of each row's match."""
        ends = [match.outputs.stop for match in self.matches]
        return np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))

    @cached_property
    def is_output(self) -> np.ndarray:
        starts = np.array([match.outputs.start for match in self.matches], np.int64)
        return np.arange(len(self.owners)) >= starts[self.owners]

    @cached_property
    def model_start(self) -> int:
        """The first row of a call that is in a module or has a backward.

        The calls before it build the model or the batch.
        """
        first = next((m.inputs.start for m in self.matches if m.call.module is not None), 0)
        return min([first, *(m.forward.inputs.start for m in self.matches if m.forward)])

    @cached_property
    def parent_modules(self) -> set[str]:
        paths = {match.call.module for match in self.matches} - {None, ""}
        parts = (str(path).split(".") for path in paths)
        return {".".join(each[:depth]) for each in parts for depth in range(len(each))}

    def home(self, call: RecordedCall) -> str | None:
        return self.homes.get(call.module, call.module)

    def has_children(self, match: Match) -> bool:
        return match.call.kind == "module" and match.call.module in self.parent_modules

    def enclosing(self, match: Match) -> Iterator[Match]:
        """The module calls around a match, innermost first. Their records come after its own."""
        inner = match.call
        for outer in itertools.islice(self.matches, self.owners[match.inputs.start] + 1, None):
            call, path = outer.call, inner.module or ""
            if not path:
                return
            alike = call.kind == "module" and call.is_backward == inner.is_backward
            if alike and outer.paired and (not call.module or path.startswith(f"{call.module}.")):
                yield outer
                inner = call

    def match_of(self, row: int) -> Match:
        return self.matches[self.owners[row]]

    def per_row(self, value_of: Callable[[Match], Any], dtype: Any = object) -> np.ndarray:
        return np.fromiter(map(value_of, self.matches), dtype, len(self.matches))[self.owners]

    def both(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        return self.a.columns[column][self.index_a], self.b.columns[column][self.index_b]

    def at(self, row: int, column: str) -> tuple[Any, Any]:
        return self.a.columns[column][self.index_a[row]], self.b.columns[column][self.index_b[row]]

    def either_at(self, row: int, column: str) -> Any:
        return self.at(row, column)[bool(self.index_b[row] >= 0)]

    def either(self, column: str) -> np.ndarray:
        """The candidate's values, and the baseline's where the candidate has none."""
        if column not in self._either:
            values, lone = self.b.columns[column][self.index_b], self.index_b < 0
            values[lone] = self.a.columns[column][self.index_a[lone]]
            self._either[column] = values
        return self._either[column]


def align(a: Step, b: Step, scope_of: Token) -> Alignment:
    pairing = _Pairing(a, b)
    pairing.pair_by_position(scope_of)
    pairing.pair_backwards()
    matches = list(pairing.in_order())
    return Alignment(a, b, matches, *_rows(a, b, matches))


def by_module(call: RecordedCall) -> Hashable:
    return call.module


def by_submodule(call: RecordedCall) -> Hashable:
    """For msprobe, which cannot tell the outermost module from no module."""
    return call.module or None


def by_order(call: RecordedCall) -> Hashable:
    """For a side that knows no modules."""
    return None


@dataclass
class _Pairing:
    a: Step
    b: Step
    partner: dict[RecordedCall, RecordedCall] = field(default_factory=dict)
    rewritten: set[RecordedCall] = field(default_factory=set)
    _read: list[set[str]] = field(default_factory=list)

    def pair_by_position(self, scope_of: Token) -> None:
        def key(call: RecordedCall) -> Hashable:
            return scope_of(call), call.kind, call.phase, call.is_backward

        scopes_a, scopes_b = (
            _grouped([c for c in side.calls if not c.forward], key) for side in (self.a, self.b)
        )
        for scope, calls in scopes_a.items():
            self._pair_scope(calls, scopes_b.get(scope, []))

    def pair_backwards(self) -> None:
        """Autograd's order may differ, so a backward follows the pairing of its forward."""
        backwards_b = _grouped([call for call in self.b.calls if call.forward], _forward_of)
        backwards_a = _grouped([call for call in self.a.calls if call.forward], _forward_of)
        for forward, calls in backwards_a.items():
            pairs = list(zip(calls, backwards_b.get(self.partner.get(forward), ()), strict=False))  # type: ignore[call-overload]
            self._add(pairs, forward in self.rewritten)

    def in_order(self) -> Iterator[Match]:
        """In the candidate's order, with each lone baseline call after the pair that it follows."""
        lone_after: dict[RecordedCall | None, list[RecordedCall]] = defaultdict(list)
        previous = None
        for call in self.a.calls:
            if call in self.partner:
                previous = call
            else:
                lone_after[previous].append(call)
        yield from (Match(call, None, call, True) for call in lone_after[None])
        for call in self.b.calls:
            partner = self.partner.get(call)
            yield Match(partner, call, call, partner is None or partner in self.rewritten)
            if partner is not None and partner in lone_after:
                yield from (Match(lone, None, lone, True) for lone in lone_after[partner])

    def _pair_scope(self, a: list[RecordedCall], b: list[RecordedCall]) -> None:
        if a[0].kind == "module" or [call.op for call in a] == [call.op for call in b]:
            self._add(list(zip(a, b, strict=False)), rewritten=False)
            return
        # One side often has more casts and copies, which would shift the pairing.
        a = [call for call in a if not self.a.only_copies(call)]
        b = [call for call in b if not self.b.only_copies(call)]
        if [call.op for call in a] == [call.op for call in b]:
            self._add(list(zip(a, b, strict=True)), rewritten=False)
        else:
            self._add(list(self._alike(a, b, _LIKENESSES)), rewritten=True)

    def _alike(
        self, a: list[RecordedCall], b: list[RecordedCall], tokens: Sequence[Token]
    ) -> Iterator[Pair]:
        if len(tokens) < len(_LIKENESSES):
            # Other code takes its views in any order, such as those of queries and of keys.
            a, b = ([call for call in side if not call.only_moves] for side in (a, b))
        if not a or not b:
            return
        if not tokens:
            yield from self._replaced_results(a, b)
            return
        done_a = done_b = 0
        for i, j in _common(list(map(tokens[0], a)), list(map(tokens[0], b))):
            yield from self._alike(a[done_a:i], b[done_b:j], tokens[1:])
            yield a[i], b[j]
            done_a, done_b = i + 1, j + 1
        yield from self._alike(a[done_a:], b[done_b:], tokens[1:])

    def _replaced_results(self, a: list[RecordedCall], b: list[RecordedCall]) -> Iterator[Pair]:
        """Pair two different ops if nothing reads their results: no later call can compare them."""
        ends = [self._last_unread(side, calls) for side, calls in enumerate((a, b))]
        if ends[0] and ends[1] and ends[0].shape == ends[1].shape and ends[0].phase == "forward":
            yield ends[0], ends[1]

    def _last_unread(self, side: int, calls: list[RecordedCall]) -> RecordedCall | None:
        self._read = self._read or [_hashes_read(self.a), _hashes_read(self.b)]
        columns = (self.a, self.b)[side].columns
        last = next((call for call in reversed(calls) if call.outputs and call.inputs), None)
        if last is None or "float" not in columns["dtype"][last.outputs.start]:
            return None
        return None if columns["hash"][last.outputs.start] in self._read[side] else last

    def _add(self, pairs: list[Pair], rewritten: bool) -> None:
        for a, b in pairs:
            self.partner[a], self.partner[b] = b, a
        if rewritten:
            self.rewritten.update(a for a, _ in pairs)


def _forward_of(call: RecordedCall) -> Hashable:
    return call.forward


def _grouped(calls: list[RecordedCall], key: Token) -> dict[Hashable, list[RecordedCall]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return groups


def _hashes_read(step: Step) -> set[str]:
    hashes = step.columns["hash"].tolist()
    computing = (call for call in step.calls if call.outputs and not step.only_copies(call))
    return {hashes[index] for call in computing for index in call.inputs}


def _common(a: list[Hashable], b: list[Hashable]) -> Iterator[tuple[int, int]]:
    """The positions of a common subsequence."""
    shared = set(a) & set(b)
    at_a, at_b = ([i for i, token in enumerate(side) if token in shared] for side in (a, b))
    i = j = 0
    while i < len(at_a) and j < len(at_b):
        window_a = tuple(a[k] for k in at_a[i : i + WINDOW])
        found = _common_in_window(window_a, tuple(b[k] for k in at_b[j : j + WINDOW]))
        last = i + WINDOW >= len(at_a) and j + WINDOW >= len(at_b)
        # Pairs near the end of a window may be an effect of the cut.
        found = found if last else found[: len(found) // 2 + 1]
        yield from ((at_a[i + x], at_b[j + y]) for x, y in found)
        if last:
            return
        skip_a, skip_b = found[-1] if found else (WINDOW // 2, WINDOW // 2)
        i, j = i + skip_a + 1, j + skip_b + 1


@lru_cache(maxsize=1024)
def _common_in_window(a: tuple[Hashable, ...], b: tuple[Hashable, ...]) -> list[tuple[int, int]]:
    """The result is cached, because every layer and step brings the same sequences."""
    same = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
    same = min(len(a), len(b)) if same is None else same
    blocks = SequenceMatcher(None, a[same:], b[same:], autojunk=False).get_matching_blocks()
    rest = [(same + i + k, same + j + k) for i, j, size in blocks for k in range(size)]
    return [(i, i) for i in range(same)] + rest


def _rows(a: Step, b: Step, matches: list[Match]) -> tuple[np.ndarray, np.ndarray]:
    slots = _Slots(a, b)
    index_a, index_b = array("q"), array("q")
    match_of: dict[RecordedCall | None, Match] = {}
    for match in matches:
        start = len(index_a)
        comparable = match.call.kind == "module" or match.same_op
        slots.extend(index_a, index_b, _inputs(match.a), _inputs(match.b), comparable)
        split = len(index_a)
        if split == start + 2 and match.call.op in ("add", "mul") and _elsewhere(match):
            slots.unswap(index_a, index_b)
        comparable = comparable or not match.call.is_backward
        slots.extend(index_a, index_b, _outputs(match.a), _outputs(match.b), comparable)
        match.inputs, match.outputs = range(start, split), range(split, len(index_a))
        match_of[match.a] = match_of[match.b] = match
        if match.call.forward:
            match.forward = match_of.get(match.call.forward)
    return np.array(index_a, np.int64), np.array(index_b, np.int64)


def _elsewhere(match: Match) -> bool:
    """Whether this is a pair of forward calls on two different lines of source."""
    a, b = match.a, match.b
    return a is not None and b is not None and a.site != b.site and not a.is_backward


def _inputs(call: RecordedCall | None) -> range:
    return call.inputs if call else range(0)


def _outputs(call: RecordedCall | None) -> range:
    return call.outputs if call else range(0)


class _Slots:
    """Pairs the tensors of two calls by slot."""

    def __init__(self, a: Step, b: Step) -> None:
        self._slots = a.columns["slot"].tolist(), b.columns["slot"].tolist()
        self._shapes = a.columns["shape"], b.columns["shape"]
        self._norms = scalars(a.columns["norm"]), scalars(b.columns["norm"])

    def extend(
        self, index_a: "array[int]", index_b: "array[int]", a: range, b: range, comparable: bool
    ) -> None:
        if comparable and self._slots[0][a.start : a.stop] == self._slots[1][b.start : b.stop]:
            index_a.extend(a)
            index_b.extend(b)
            return
        partner = self._partners(a, b) if comparable and a and b else {}
        lone = [index for index in a if index not in partner.values()]
        index_a.extend([*(partner.get(index, -1) for index in b), *lone])
        index_b.extend([*b, *itertools.repeat(-1, len(lone))])

    def unswap(self, index_a: "array[int]", index_b: "array[int]") -> None:
        """One side may write `x + y` and the other `y + x`. Pair the last two by their norms."""
        (a0, a1), (b0, b1) = (
            [norms[index] for index in indices[-2:]]
            for norms, indices in zip(self._norms, (index_a, index_b), strict=True)
        )
        if 10 * (abs(a0 - b1) + abs(a1 - b0)) < abs(a0 - b0) + abs(a1 - b1):
            index_a[-2], index_a[-1] = index_a[-1], index_a[-2]

    def _partners(self, a: range, b: range) -> dict[int, int]:
        left = {self._slots[0][index]: index for index in a}
        partner = {
            index: left.pop(self._slots[1][index]) for index in b if self._slots[1][index] in left
        }
        for index in (index for index in b if index not in partner):
            slot = next((s for s in left if self._same_argument(left[s], index)), None)
            if slot is not None:
                partner[index] = left.pop(slot)
        return partner

    def _same_argument(self, a: int, b: int) -> bool:
        """Whether two slots hold one argument, which a side passes by keyword or renames."""
        slot_a, slot_b = parse_slot(self._slots[0][a]), parse_slot(self._slots[1][b])
        by_position = slot_a.position is not None and slot_b.position is not None
        same_shape = self._shapes[0][a] == self._shapes[1][b]
        return slot_a.role == slot_b.role and not by_position and same_shape
