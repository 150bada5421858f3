"""Follows a suspicious value to see whether it matters.

Two implementations may differ in an intermediate result and still agree. So a suspect is confirmed
only when its error leaves its module or ends up in a result. It is cleared if the sides meet again.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from probe_compare.tensors.align import Match
from probe_compare.tensors.measure import Measures
from probe_compare.tensors.propagation import Flow
from probe_compare.tensors.tolerance import Allowance, Context, Rounding

# How much smaller the error must become to count as gone. Where both sides ran the same ops the
# factor is larger, so that an error that a residual sum only dilutes still counts.
HEALED_IF_REWRITTEN = 20
HEALED_IF_ALIKE = 1000


@dataclass(eq=False)
class Suspect:
    """Error that shows on `row` and was made at `place`.

    `route` says where it was made:

    call         in the call itself
    unpartnered  in the calls of `chain`, which only one side runs
    own code     in a module's code between the calls of its children
    data         in the batch, or another tensor from outside the model
    unseen       in code without a record, before the call
    """

    row: int
    place: Match
    route: str
    inherited: float = 0.0
    allowed: float = 0.0
    confirmed: bool = False
    healed: bool = False
    chain: list[Match] = field(default_factory=list)


Taint = frozenset[Suspect]
CLEAN: Taint = frozenset()


class Suspects:
    """`taint[row]` holds the open suspects that a row's value comes from."""

    def __init__(self, measures: Measures, allowance: Allowance, flow: Flow) -> None:
        self._measures, self._allowance, self._flow = measures, allowance, flow
        self._alignment = measures.alignment
        self.all: list[Suspect] = []
        self.taint: dict[int, Taint] = {}

    def add(self, suspect: Suspect) -> None:
        self.all.append(suspect)
        self.taint[suspect.row] = frozenset([suspect])

    def behind(self, rows: Iterable[int]) -> Taint:
        return CLEAN.union(*(self.taint.get(row, ()) for row in rows)) if self.taint else CLEAN

    def follow(self, row: int, suspects: Taint, context: Context) -> None:
        """Clear or confirm each suspect that reaches this row, or else keep following it."""
        masked = self._measures.masked[row]
        for suspect in suspects:
            if not masked and self._heals(suspect, row, context):
                suspect.healed = True
            elif not masked and self._escapes(suspect, context.match, row):
                suspect.confirmed = True
            else:
                self.taint[row] = self.taint.get(row, CLEAN) | {suspect}

    def is_result(self, match: Match, row: int) -> bool:
        """Whether a row is a module's output, or an op's output that nothing reads.

        Rewritten code often makes flags and indices that nothing reads, so there only floats count.
        """
        if row not in match.outputs or self.in_setup(row):
            return False
        if match.call.kind == "module":
            return True
        is_float = self._allowance.eps[row] > 0
        return not self._flow.read_later[row] and (is_float or not match.rewritten)

    def in_setup(self, row: int) -> bool:
        return row < self._alignment.model_start

    def stands(self, suspect: Suspect) -> bool:
        """Whether a suspect is a cause. Asked at the step's end, when some are still open."""
        if suspect.confirmed or suspect.healed:
            return suspect.confirmed
        if suspect.place.rewritten or self.in_setup(suspect.row):
            return self._outcome_differs(suspect)
        return True

    def reordering_modules(self) -> set[str]:
        """Modules that keep values in another order inside, and return the same all the same.

        Two forms of rotary attention do: one permutes the rows of the query and key weights.
        """
        found = set()
        for suspect in self.all:
            place = suspect.place
            if place.call.phase == "forward" and self._measures.has_reordered_weight(place):
                around = self._alignment.enclosing(place)
                if outer := next((each for each in around if self._agrees(each, suspect)), None):
                    found.add(outer.call.module or "")
        return found

    def _agrees(self, module: Match, suspect: Suspect) -> bool:
        errors = self._measures.error[module.outputs]
        errors = errors[~np.isnan(errors)]
        limit = min(suspect.allowed, self._measures.error[suspect.row] / HEALED_IF_REWRITTEN)
        return bool(len(errors) and errors.max() <= limit)

    def _outcome_differs(self, suspect: Suspect) -> bool:
        measures = self._measures
        in_model = self._alignment.per_row(lambda match: match.call.module is not None, bool)
        results = in_model & (self._alignment.either("phase") == "forward") & (measures.eps > 0)
        results &= self._alignment.is_output & (measures.numel > 1) & ~np.isnan(measures.error)
        if not results[suspect.row + 1 :].any():
            return False
        last = np.flatnonzero(results)[-1]
        eps = max(measures.eps[last], measures.mixed_eps)
        precision = Rounding.of(eps, self._allowance.options.tolerance)
        return bool(measures.error[last] > 5 * precision.smooth(suspect.inherited))

    def _heals(self, suspect: Suspect, row: int, context: Context) -> bool:
        error = self._measures.error
        if self._measures.numel[row] <= 1:  # A loss hardly moves when its terms change places.
            return False
        if self._allowance.options.exact:
            return not error[row] and (suspect.place.rewritten or self.in_setup(suspect.row))
        unused = suspect.route != "call" and row in self._alignment.match_of(suspect.row).outputs
        factor = HEALED_IF_REWRITTEN if suspect.place.rewritten or unused else HEALED_IF_ALIKE
        clean = self._allowance.rounding(row, context).smooth(suspect.inherited)
        return bool(error[row] <= min(clean, error[suspect.row] / factor))

    def _escapes(self, suspect: Suspect, match: Match, row: int) -> bool:
        here, there = match.call, suspect.place.call
        if not self._measures.error[row]:
            return False
        if here.kind == "module":
            return row in match.outputs
        if self.in_setup(suspect.row):
            return not self.in_setup(row)
        home = self._alignment.home
        moved_on = (home(here), here.phase) != (home(there), there.phase)
        return moved_on or self.is_result(match, row)
