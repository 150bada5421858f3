"""Follows the parameters: how they start, how they move, and which get gradients."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from probe_compare.options import Options
from probe_compare.tensors.measure import FP32_EPS, SHAPE, Measures, sketches
from probe_compare.tensors.tolerance import TIES_FLIP, Rounding
from probe_compare.tensors.traits import is_offset

# Past this error in the gradients, updates may differ in any way.
CHAOS = 0.3
# Below this error in the gradients, a single matrix's update is evidence enough.
CALM = 0.05
# A matrix with this error was initialised differently. Drift does not get so far.
UNRELATED_WEIGHTS = 0.5


class Moves:
    """`a` and `b` are sketches of the updates, one row for each of the parameters' `rows`."""

    def __init__(self, measures: Measures, rows: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
        self.measures, self.rows = measures, rows
        size_a, size_b, self.distance = (np.linalg.norm(each, axis=1) for each in (a, b, a - b))
        self.size = np.maximum(size_a, size_b)
        with np.errstate(all="ignore"):
            self.error, self.growth = self.distance / self.size, np.log(size_b / size_a)
        self.noise = np.maximum(measures.eps[rows], FP32_EPS) * measures.norm[rows]
        # The sketches of a matrix and of its transpose have nothing to do with each other.
        self.comparable = (measures.basis[rows] != SHAPE) & ~measures.transposed[rows]
        self.visible = self.comparable & (self.size > 30 * self.noise)


class UpdateJudge:
    """Judges updates by how well the gradients have agreed so far.

    Adam turns noise in a gradient into a full-size update, so once the gradients differ at all, one
    parameter proves little. A wrong optimizer moves most of them, or a whole matrix, differently.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._gradient_gap = 0.0
        self._worst_by_module: dict[str | None, float] = defaultdict(float)
        self.identical_so_far = True
        self.gradient_error = 0.0

    def take_gradients(self, measures: Measures) -> None:
        alignment = measures.alignment
        phases, differs = alignment.either("phase"), measures.error > 0
        differs[: alignment.model_start] = False
        if (differs & (phases != "optimizer")).any() or not measures.identical.any():
            self.identical_so_far = False
        rows = np.flatnonzero(differs & (phases == "backward") & alignment.is_output)
        if not rows.size:  # No gradient was recorded, or none differs: assume the forward's error.
            rows = np.flatnonzero(differs & (phases == "forward"))
        if not rows.size:
            return
        error, gap = (np.quantile(each[rows], 0.75) for each in (measures.error, measures.size_gap))
        self.gradient_error = max(self.gradient_error, error)
        self._gradient_gap = max(self._gradient_gap, gap)
        modules = alignment.per_row(lambda match: match.call.module)[rows]
        for module, error in zip(modules, measures.error[rows].tolist(), strict=True):
            self._worst_by_module[module] = max(self._worst_by_module[module], error)

    def odd(self, moves: Moves) -> np.ndarray:
        """Which of the moves differ by more than the gradients explain."""
        if self._options.exact:
            return moves.measures.error[moves.rows] > 0
        if self.identical_so_far:
            allowed = 8 * moves.noise + (self._options.tolerance or 1e-3) * moves.size
            return moves.comparable & (moves.distance > allowed)
        outvoted = self._outvoted(moves)
        return outvoted if outvoted.any() else self._far_off(moves)

    def _outvoted(self, moves: Moves) -> np.ndarray:
        """The typical parameter moved in another direction, or by another amount."""
        large = moves.measures.numel[moves.rows] >= 16
        voters = (
            moves.visible
            & self._trusted(moves, CHAOS)
            & (large | (self.gradient_error < TIES_FLIP))
        )
        if not voters.any():
            return voters
        typical, tolerance = np.median(moves.error[voters]), self._options.tolerance or 0
        # Statistics say far less about a move than a sketch does.
        margin = 5 if moves.measures.statistics_only else 1
        # A gradient error of e flips a share e of the signs, and moves Adam's update by sqrt(e).
        turned = typical > margin * (6 * math.sqrt(self.gradient_error) + 0.01) + tolerance
        chance = margin * typical / (2 * math.sqrt(voters.sum()))
        allowed_growth = 0.02 + 3 * self._gradient_gap + chance + tolerance
        resized = abs(np.median(moves.growth[voters])) > allowed_growth
        return voters & (moves.error >= typical / 2) & (turned or resized)

    def _far_off(self, moves: Moves) -> np.ndarray:
        """Matrices that moved by quite another amount, as in a parameter group of their own."""
        measures, rows = moves.measures, moves.rows
        is_matrix = np.array(
            [len(shape) > 1 for shape in measures.alignment.either("shape")[rows]], bool
        )
        far = (
            moves.visible
            & is_matrix
            & (measures.numel[rows] >= 64)
            & (abs(moves.growth) > math.log(1.6))
        )
        return far & self._trusted(moves, CALM) & (not measures.statistics_only)

    def _trusted(self, moves: Moves, limit: float) -> np.ndarray:
        alignment = moves.measures.alignment
        modules = (alignment.match_of(row).call.module for row in moves.rows)
        worst = np.array([self._worst_by_module[module] for module in modules])
        return np.maximum(worst, self.gradient_error) < limit


@dataclass
class ParameterFault:
    """Parameters that differ beyond rounding. `kind` is `weights`, `update` or `gradient`."""

    kind: str
    rows: list[int]
    total: int
    step: int
    error: float
    size_ratio: float | None = None


@dataclass
class _Snapshot:
    step: int
    index: dict[Hashable, int]
    a: np.ndarray
    b: np.ndarray


class Weights:
    """One rank's parameters. Give it each step in turn."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._last: _Snapshot | None = None
        self._known: set[Hashable] = set()
        self._updates = UpdateJudge(options)
        self.drift = 0.0

    def at_start(self, measures: Measures) -> ParameterFault | None:
        """Judge the weights that this step starts from, and so the update before it."""
        step, uses = measures.alignment.b.number, _first_uses(measures)
        rows, last = np.array(list(uses.values()), np.int64), self._last
        self._last = _Snapshot(
            step,
            dict(zip(uses, range(len(uses)), strict=True)),
            *sketches(measures.alignment, rows),
        )
        self.drift = _drift(measures, rows)
        new = [row for key, row in uses.items() if key not in self._known]
        self._known.update(uses)
        if last is None or last.step != step - 1:
            self._updates.identical_so_far = bool(measures.identical[rows].all())
            return self._differing(measures, rows, step)
        return self._moved(measures, uses, last) or self._late_starters(measures, rows, new)

    def at_end(self, measures: Measures) -> ParameterFault | None:
        """Take in this step's gradients, and judge the updates that have records of their own."""
        self._updates.take_gradients(measures)
        for before, after in _recorded_updates(measures):
            a, b = np.subtract(
                sketches(measures.alignment, after), sketches(measures.alignment, before)
            )
            if fault := self._judge(measures, after, a, b, measures.alignment.b.number):
                return fault
        return None

    def _differing(self, measures: Measures, rows: np.ndarray, step: int) -> ParameterFault | None:
        odd = [row for row in rows.tolist() if self._differs(measures, row, step)]
        worst = float(measures.error[odd].max(initial=0))
        most_or_gross = 2 * len(odd) > len(rows) or any(_unrelated(measures, each) for each in odd)
        if odd and (step == 0 or self._options.exact or most_or_gross):
            return ParameterFault("weights", odd, len(rows), step, worst)
        return None

    def _differs(self, measures: Measures, row: int, step: int) -> bool:
        error = measures.error[row]
        if self._options.exact:
            return bool(error > 0)
        eps = max(measures.eps[row], measures.mixed_eps) if step else measures.eps[row]
        floor = Rounding.of(eps, self._options.tolerance).floor
        return bool(error > floor)

    def _late_starters(
        self, measures: Measures, rows: np.ndarray, new: list[int]
    ) -> ParameterFault | None:
        odd = [row for row in new if _unrelated(measures, row)]
        if not odd or self._updates.gradient_error > CHAOS:
            return None
        error = float(measures.error[odd].max())
        return ParameterFault("weights", odd, len(rows), measures.alignment.b.number, error)

    def _moved(
        self, measures: Measures, uses: dict[Hashable, int], last: _Snapshot
    ) -> ParameterFault | None:
        keys = [key for key in uses if key in last.index]
        rows = np.array([uses[key] for key in keys], np.int64)
        earlier = [last.index[key] for key in keys]
        a, b = sketches(measures.alignment, rows)
        return self._judge(measures, rows, a - last.a[earlier], b - last.b[earlier], last.step)

    def _judge(
        self, measures: Measures, rows: np.ndarray, a: np.ndarray, b: np.ndarray, step: int
    ) -> ParameterFault | None:
        moves = Moves(measures, rows, a, b)
        if not (odd := self._updates.odd(moves)).any():
            return None
        ratio = math.exp(min(np.median(moves.growth[odd]), 700))
        error = float(np.median(moves.error[odd]))
        return ParameterFault("update", rows[odd].tolist(), len(rows), step, error, ratio)


def missing_gradients(measures: Measures) -> ParameterFault | None:
    """Modules whose parameters get a gradient on one side only: frozen, or cut off by a detach."""
    if measures.statistics_only:  # msprobe leaves some gradients out.
        return None
    alignment = measures.alignment
    rows = np.flatnonzero(measures.parameter_gradient).tolist()
    keys = [(alignment.match_of(row).call.module, measures.numel[row]) for row in rows]
    a, b = (
        {key for key, row in zip(keys, rows, strict=True) if indices[row] >= 0}
        for indices in (alignment.index_a, alignment.index_b)
    )
    odd = [
        row
        for key, row in zip(keys, rows, strict=True)
        if (key in a) != (key in b) and _both_use_parameter(measures, row)
    ]
    return (
        ParameterFault("gradient", odd, len(rows), alignment.b.number, 1.0)
        if odd and a and b
        else None
    )


def _both_use_parameter(measures: Measures, gradient: int) -> bool:
    """False if one side keeps the parameter in another module, and has its gradient there."""
    forward = measures.alignment.match_of(gradient).forward
    return any(
        measures.parameter[row]
        and measures.numel[row] == measures.numel[gradient]
        and not math.isnan(measures.error[row])
        for row in (forward.inputs if forward else ())
    )


def _first_uses(measures: Measures) -> dict[Hashable, int]:
    """A row for each parameter, under a key that stays the same from step to step."""
    alignment = measures.alignment
    is_forward = alignment.either("phase") == "forward"
    candidates = measures.parameter & is_forward & ~alignment.is_output & ~np.isnan(measures.error)
    candidates[: alignment.model_start] = False
    # A step may hold several updates, so after a backward only unseen parameters are taken.
    first_pass_end = len(is_forward) if is_forward.all() else is_forward.argmin()
    slots, (ids_a, ids_b) = alignment.either("slot"), measures.value_ids
    uses: dict[Hashable, int] = {}
    values: dict[Hashable, set[Hashable]] = defaultdict(set)
    for row in np.flatnonzero(candidates).tolist():
        call = alignment.match_of(row).call
        place, value = (call.module, call.op, slots[row]), (ids_a[row], ids_b[row])
        if value not in values[place] and (row < first_pass_end or not values[place]):
            uses[place, len(values[place])] = row
            values[place].add(value)
    return uses


def _drift(measures: Measures, rows: np.ndarray) -> float:
    """The largest error of the weights. Biases start at zero, which inflates their errors."""
    alignment = measures.alignment
    slots = alignment.either("slot")
    weights = [each for each in rows if not is_offset(alignment.match_of(each).call, slots[each])]
    return float(measures.error[weights].max(initial=0))


def _unrelated(measures: Measures, row: int) -> bool:
    is_matrix = len(measures.shapes_of(row)[1]) > 1
    return is_matrix and measures.error[row] > UNRELATED_WEIGHTS


def _trained_by_hand(measures: Measures) -> np.ndarray:
    """In a script without Parameters, the rows of in-place updates to what the forward read."""
    alignment, found = measures.alignment, np.zeros(len(measures.error), bool)
    if measures.parameter.any():
        return found
    ids = measures.value_ids[1]
    read = set(ids[(alignment.either("phase") == "forward") & ~alignment.is_output].tolist())
    for match in alignment.matches:
        if match.call.phase == "optimizer" and match.inputs and match.outputs:
            first = match.inputs.start
            in_place = match.call.info.in_place and match.call.op in ("add", "sub")
            found[[first, match.outputs.start]] = in_place and ids[first] in read
    return found


def _recorded_updates(measures: Measures) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each op that an optimizer writes parameters with, their rows before and after."""
    by_op: dict[str, list[tuple[int, int]]] = defaultdict(list)
    usable = (
        (measures.parameter | _trained_by_hand(measures)) & ~np.isnan(measures.error)
    ).tolist()
    for match in measures.alignment.matches:
        if match.call.phase == "optimizer" and not match.rewritten:
            before, after = (
                [each for each in rows if usable[each]] for rows in (match.inputs, match.outputs)
            )
            if len(before) == len(after):
                by_op[match.call.op] += zip(before, after, strict=True)
    for pairs in filter(None, by_op.values()):
        before_and_after = np.array(pairs)
        yield before_and_after[:, 0], before_and_after[:, 1]
