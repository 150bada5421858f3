"""Follows tensors from call to call by their hashes, and tracks the error that each call gets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from probe_compare.inputs.records import scalars
from probe_compare.tensors.align import Match
from probe_compare.tensors.measure import MASK, UNRELATED, Measures
from probe_compare.tensors.tolerance import TIES_FLIP, Allowance, Context
from probe_compare.tensors.traits import is_offset


@dataclass
class Flow:
    """`earlier_a[row]` is the last row before it with the same baseline value, or -1.

    A row is `repeated` if an earlier row holds the same two tensors. `read_later` says that one
    of its tensors appears on a later row.
    """

    earlier_a: Any
    earlier_b: Any
    repeated: Any
    read_later: Any

    def sources(self, row: int) -> list[int]:
        return [each for each in (self.earlier_b[row], self.earlier_a[row]) if each >= 0]


def follow(measures: Measures) -> Flow:
    a, b = measures.value_ids
    earlier_a, earlier_b = _earlier(a), _earlier(b)
    pairs = 2 * (a * (b.max(initial=0) + 1) + b) + _order_in_doubt(measures)
    pairs[np.isnan(measures.error)] = -1
    read_later = np.zeros(len(a) + 1, bool)
    read_later[earlier_a] = read_later[earlier_b] = True
    repeated = _earlier(pairs) >= 0
    return Flow(*map(scalars, (earlier_a, earlier_b, repeated, read_later)))


def _order_in_doubt(measures: Measures) -> np.ndarray:
    """Transposed rows that must be judged again once a reshape gives both sides one shape.

    A transposed result of arithmetic means that the models use different layouts on purpose, such
    as batch first and time first. Their tokens and targets are then rightly transposed too. Any
    other transposed tensor may come from a forgotten transpose.
    """
    alignment, transposed = measures.alignment, measures.transposed
    if not transposed.any():
        return transposed
    computes = alignment.per_row(lambda match: not match.call.only_moves, bool)
    by_design = transposed & computes & alignment.is_output & ~measures.parameter_gradient
    return transposed & ~by_design & ((measures.eps > 0) | ~by_design.any())


def _earlier(ids: np.ndarray) -> np.ndarray:
    order = np.argsort(ids, kind="stable")
    same = (ids[order[1:]] == ids[order[:-1]]) & (ids[order[1:]] >= 0)
    earlier = np.full(len(ids), -1)
    earlier[order[1:][same]] = order[:-1][same]
    return earlier


class Inheritance:
    """`carried[row]` is the error that a row passes on to the calls that read it.

    A `hidden` row has no error that can be measured, and takes that of what it was made from.
    `ambient` is the largest error so far, which is what code without a record may have been given.
    `drift` is the error that weights and state bring along from earlier steps.
    """

    def __init__(self, measures: Measures, allowance: Allowance, drift: float) -> None:
        self._measures, self._allowance, self._drift = measures, allowance, drift
        self._alignment = measures.alignment
        self._slots = self._alignment.either("slot")
        # A single different index selects unrelated values, so any error in integers is total.
        other_indices = (measures.eps == 0) & (measures.error > 0)
        self.carried = scalars(np.where(other_indices, UNRELATED, np.nan_to_num(measures.error)))
        self.hidden = scalars(measures.masked | np.isnan(measures.error))
        self.spreads = (measures.eps > 0) & (measures.numel > 1)
        self.spreads &= ~measures.parameter & ~measures.parameter_gradient
        self.spreads[: self._alignment.model_start] = False
        self.ambient = self.forward_error = 0.0
        self.flipped = False
        self._trains = any(match.call.is_backward for match in self._alignment.matches)

    def accept(self, row: int) -> None:
        """Count this row's error as explained, so that later calls may inherit it."""
        error = self._measures.error[row]
        if not self._allowance.eps[row] and error > 0:
            self.flipped = True
        if self._measures.basis[row] == MASK:
            self.carried[row] = max(self.carried[row], error)
        if self.spreads[row]:
            self.ambient = max(self.ambient, self.carried[row])

    def pass_through(self, row: int, context: Context) -> None:
        """Give a hidden output the error of its call's inputs, and the call's own rounding."""
        self.carried[row] = context.inherited
        if not self._allowance.options.exact:
            rounded = max(context.inherited, self._allowance.eps[row] / 4)
            self.carried[row] = rounded * self._allowance.steepness(context.match)

    def upstream(self, sources: list[int]) -> float:
        if not sources:
            return max(self.ambient, self._drift)
        known = max(self.carried[source] for source in sources)
        # Where only one side is seen to make a value, the other may have made it from anything.
        unsure = len(sources) == 1 or self._measures.statistics_only
        return max(known, self.ambient) if unsure else known

    def of_arrival(self, match: Match, row: int, sources: list[int]) -> Context:
        """The context of an input that no paired call has made."""
        inherited, forward_error = self.upstream(sources), max(self.forward_error, self._drift)
        if match.call.phase == "backward":
            inherited = max(inherited, forward_error)
        elif not self._allowance.eps[row] and not sources:
            # Drifting weights cannot change the input tokens, unless the model generates them.
            generated = not self._trains and self._drift > TIES_FLIP
            inherited, forward_error = self.ambient, self._drift if generated else 0.0
        return Context(match, inherited, forward_error, range(0), True, match.call.kind == "module")

    def of_call(self, match: Match) -> Context:
        call, inherited = match.call, self._largest_error(match, match.inputs)
        forward_error = self._forward_error(match, inherited)
        composite = self._alignment.has_children(match)
        replaced = call.kind != "module" and not match.same_op
        if composite or replaced or self._measures.statistics_only:
            inherited = max(inherited, self.ambient, self._drift)
        elif (
            call.kind == "module"
            and self._drift > inherited
            and self._allowance.traits.of(match).cancels
        ):
            inherited = self._drift  # A normalisation's running statistics drift, unrecorded.
        opaque = call.custom or replaced
        inherited = max(inherited, forward_error)
        return Context(match, inherited, forward_error, match.inputs, opaque, composite)

    def _forward_error(self, match: Match, inherited: float) -> float:
        if match.call.kind == "kernel":  # A backward kernel takes the saved tensors as inputs.
            return inherited
        if match.forward:
            return self._largest_error(match.forward, match.forward.rows)
        return self.forward_error if match.call.is_backward else 0.0

    def _largest_error(self, match: Match, rows: range) -> float:
        """The largest error among these rows. A small bias's counts in proportion to its size."""
        largest, rms = 0.0, self._measures.rms
        for row in rows:
            error = self.carried[row]
            if error > largest and row in match.inputs and self._is_offset(match, row):
                error *= min(rms[row] / rms[match.outputs.start], 1)
            largest = max(largest, error)
        return largest

    def _is_offset(self, match: Match, row: int) -> bool:
        if match.call.is_backward or not match.outputs or self.hidden[row]:
            return False
        sized = self._measures.rms[match.outputs.start] > 0 and self._allowance.eps[row] > 0
        return sized and is_offset(match.call, self._slots[row])
