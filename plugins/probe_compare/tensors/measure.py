"""How far apart the two tensors of each row are."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from probe_compare.inputs.records import STATISTICS, Shape, mapped
from probe_compare.inputs.saved_tensors import SavedTensors
from probe_compare.tensors.align import Alignment, Match
from probe_runner.plugin import (
    dtype_info,
    is_mask_constant,
    parse_slot,
)

CHUNK = 16384
UNRELATED = 1.0
TINY = 1e-30

# What `basis` says an error was measured on.
HASH, SAVED, SKETCH, STATS, MASK, SHAPE, NONFINITE = (
    "hash", "saved tensors", "sketch", "statistics", "mask", "shape", "nan or inf",
)  # fmt: skip

FP32_EPS = dtype_info("float32").eps
# A sketch is kept in float32, so float64 runs are resolved no finer than this allows.
SKETCH_EPS = 2.0**-28

# No model computes with values of this size, so a lower value than minus this is a mask.
_HUGE = 1e8
_NONFINITE_COUNTS = ("num_nan", "num_inf", "num_neg_inf")


@dataclass
class Measures:
    """One value per row. `error` is relative, and NaN where there is nothing to compare.

    `size_gap` is the relative difference of the norms. `eps` is that of the coarser dtype.
    A `masked` row holds a mask constant, whose size hides the error of the other values.
    `noise` is the error that rounding-sized noise made, or 0 if that was not measured.
    """

    alignment: Alignment
    error: np.ndarray
    basis: np.ndarray
    identical: np.ndarray
    size_gap: np.ndarray
    norm: np.ndarray
    numel: np.ndarray
    eps: np.ndarray
    masked: np.ndarray
    cosine: np.ndarray
    largest_error: np.ndarray
    noise: np.ndarray

    @property
    def statistics_only(self) -> bool:
        return not all("sketch" in step.columns for step in (self.alignment.a, self.alignment.b))

    def broke_down(self, row: int) -> bool:
        """Whether just one side has NaN or +Inf, which no amount of drift excuses."""
        nan, inf, negative = (self.alignment.at(row, key) for key in _NONFINITE_COUNTS)
        a, b = (nan[side] + inf[side] - negative[side] > 0 for side in (0, 1))
        return bool(a != b)

    def has_reordered_weight(self, match: Match) -> bool:
        return bool((self.transposed[match.inputs] & self.parameter[match.inputs]).any())

    def shapes_of(self, row: int) -> tuple[Shape, Shape]:
        return self.alignment.at(row, "shape")

    @cached_property
    def rms(self) -> np.ndarray:
        """The size of a typical value. In a masked tensor it is estimated from the maximum."""
        unmasked = abs(self.alignment.either("max")) / 4
        return np.where(self.masked, unmasked, self.norm / np.sqrt(np.maximum(self.numel, 1)))

    @cached_property
    def transposed(self) -> np.ndarray:
        """Rows whose axes are in different orders. With sketches, only they use statistics."""
        return (self.basis == STATS) & (not self.statistics_only)

    @cached_property
    def parameter(self) -> np.ndarray:
        return np.logical_or(*self.alignment.both("parameter"))

    @cached_property
    def parameter_gradient(self) -> np.ndarray:
        slots, found = self.alignment.either("slot").tolist(), np.zeros(len(self.error), bool)
        parameter = self.parameter.tolist()
        for match in self.alignment.matches:
            inputs = match.forward.inputs if match.forward else ()
            of_parameters = [_gradient_slot(slots[row]) for row in inputs if parameter[row]]
            for row in match.outputs if of_parameters else ():
                found[row] = slots[row] in of_parameters
        return found

    @cached_property
    def mixed_eps(self) -> float:
        """The coarsest precision that one side uses where the other does not."""
        a, b = self.alignment.both("dtype")
        paired = ~np.isnan(self.error)
        one_sided = map(epsilon, set(a.tolist()) ^ set(b.tolist()))
        return max([self.eps[paired & (a != b)].max(initial=0), *one_sided])

    @cached_property
    def value_ids(self) -> tuple[np.ndarray, ...]:
        """For each side, a number that equal tensors share, and -1 for no tensor."""
        sides = zip(self.alignment.both("hash"), self.alignment.both("uninitialized"), strict=True)
        return tuple(np.where(blank, -1, pd.factorize(hashes)[0]) for hashes, blank in sides)


def measure(alignment: Alignment, saved: SavedTensors | None) -> Measures:
    """`saved` is None when a side holds statistics alone."""
    with np.errstate(all="ignore"):
        return _Measuring(alignment, saved).result()


def epsilon(dtype: str | None) -> float:
    return dtype_info(dtype).eps


def sketches(alignment: Alignment, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A short vector for each side of each row. Sums and distances match the tensors'."""
    sides = ((alignment.a.columns, alignment.index_a), (alignment.b.columns, alignment.index_b))
    if all("sketch" in columns for columns, _ in sides):
        a, b = (
            columns["sketch"][columns["sketch_row"][indices[rows]]]
            * columns["norm"][indices[rows], None]
            for columns, indices in sides
        )
        return a, b
    a, b = (
        np.stack(
            [
                c["mean"][indices[rows]] * np.sqrt(c["numel"][indices[rows]]),
                c["norm"][indices[rows]],
            ],
            1,
        )
        for c, indices in sides
    )
    return a, b


def undo_loss_scale(alignment: Alignment) -> float | None:
    """Divide one side's gradients by the power of two that a GradScaler put on them, if any."""
    matches = [match for match in alignment.matches if match.call.is_backward and match.paired]
    rows = [match.inputs.start for match in matches[:16] if match.inputs]
    sides = (alignment.a, alignment.index_a), (alignment.b, alignment.index_b)
    a, b = (step.columns["norm"][indices[rows]] for step, indices in sides)
    if not (usable := (a > 0) & (b > 0)).any():
        return None
    power = float(np.median(np.log2(b[usable]) - np.log2(a[usable])))
    step, scale = alignment.b if power > 0 else alignment.a, 2.0 ** min(abs(round(power)), 64)
    # A sum in place of a mean can be a power of two as well, so look for evidence of a scaler too.
    unscales = any("unscale" in call.op for call in step.calls if not call.custom)
    has_scaler = unscales or "float16" in step.columns["dtype"]
    if abs(power - round(power)) > 0.05 or scale < 128 or not (has_scaler or scale == 65536):
        return None
    backwards = (call for call in step.calls if call.is_backward)
    indices = [index for call in backwards for index in range(call.inputs.start, call.outputs.stop)]
    for key in STATISTICS:
        step.columns[key][indices] /= scale
    step.columns["saved"][indices] = None
    return scale


class _Measuring:
    def __init__(self, alignment: Alignment, saved: SavedTensors | None) -> None:
        self.alignment = alignment
        self.both = alignment.both
        self.saved = saved
        size = len(alignment.index_a)
        self.error, self.cosine, self.largest = (np.full(size, math.nan) for _ in range(3))
        self.basis = np.full(size, None, object)
        self.norm = np.fmax(*self.both("norm"))
        self.numel = np.maximum(*self.both("numel"))
        self.dtype_eps = [mapped(epsilon, dtypes, float) for dtypes in self.both("dtype")]
        self.open = self._comparable()

    def result(self) -> Measures:
        identical = self.open & np.equal(*self.both("hash")) & (self.saved is not None)
        self._settle(identical, 0.0, HASH)
        self._settle(np.not_equal(*self.both("numel")), UNRELATED, SHAPE)
        masked = self._settle_masks()
        self._settle(self._nonfinite_differ(), UNRELATED, NONFINITE)
        if self.saved is not None:
            self._settle_by_values(self.saved)
        statistics_error = self._statistics_error()
        self._settle(self.open, statistics_error, STATS)
        self._excuse_other_layouts(statistics_error)
        if self.saved is not None:  # Hashes that differ prove an error, however small.
            # Transposed integers are exempt, since any error in integers counts as other tokens.
            differs = ~identical & pd.notna(self.basis)
            differs &= (self.basis != STATS) | (np.maximum(*self.dtype_eps) > 0)
            self.error[differs] = np.fmax(self.error[differs], TINY)
        a, b = self.both("norm")
        size_gap = np.nan_to_num(abs(a - b) / self.norm)
        return Measures(
            self.alignment, self.error, self.basis, identical, size_gap, self.norm, self.numel,
            self._eps(), masked, self.cosine, self.largest, np.zeros(len(self.error)),
        )  # fmt: skip

    def _settle(self, where: np.ndarray, error: np.ndarray | float, basis: str) -> None:
        where = where & self.open
        self.error[where] = error[where] if isinstance(error, np.ndarray) else error
        self.basis[where] = basis
        self.open = self.open & ~where

    def _comparable(self) -> np.ndarray:
        paired = (self.alignment.index_a >= 0) & (self.alignment.index_b >= 0)
        a, b = self.both("dtype")
        # A mask of booleans and one of floats say the same thing in ways that cannot be compared.
        is_float = (self.dtype_eps[0] > 0) | (self.dtype_eps[1] > 0)
        two_forms = ((a == "bool") | (b == "bool")) & is_float
        unwritten = np.logical_or(*self.both("uninitialized"))
        for row in np.flatnonzero(b == "uint8").tolist():
            unwritten[row] |= self.alignment.match_of(row).call.info.has_workspace
        # Where the code differs, two calls of one op with other sizes serve other purposes.
        unlike = paired & np.not_equal(*self.both("numel"))
        for row in np.flatnonzero(unlike).tolist():
            unlike[row] = self.alignment.match_of(row).rewritten
        return paired & ~two_forms & ~unwritten & ~unlike

    def _eps(self) -> np.ndarray:
        eps = np.maximum(*self.dtype_eps)
        estimated = (eps > 0) & ((self.basis == SKETCH) | (self.basis == STATS))
        return np.where(estimated, np.maximum(eps, SKETCH_EPS), eps)

    def _settle_masks(self) -> np.ndarray:
        """Compare masks by the share that they hide, since the constant varies with the dtype."""
        lows, means, infinite = self.both("min"), self.both("mean"), self.both("num_neg_inf")
        highs, norms = self.both("max"), self.both("norm")
        huge = [
            _holds_mask(lows[side], highs[side], means[side], norms[side] / np.sqrt(self.numel))
            for side in (0, 1)
        ]
        a, b = (
            infinite[side] / np.maximum(self.numel, 1)
            + np.where(huge[side], means[side] / lows[side], 0)
            for side in (0, 1)
        )
        both_mask = (a > 0) & (b > 0) & np.equal(*self.both("num_nan"))
        constants_differ = (huge[0] != huge[1]) | (huge[0] & (abs(lows[0] / lows[1] - 1) > 1e-6))
        gap = abs(a - b) / np.maximum(a, b)
        self._settle(both_mask & constants_differ, np.where(gap > 0.005, np.sqrt(gap), 0), MASK)
        return huge[0] | huge[1]

    def _nonfinite_differ(self) -> np.ndarray:
        a, b = (np.stack(side) for side in zip(*map(self.both, _NONFINITE_COUNTS), strict=True))
        if self.saved is None:  # msprobe shows only whether there are any.
            return (a.sum(0) > 0) != (b.sum(0) > 0)
        return (a != b).any(0)

    def _settle_by_values(self, saved: SavedTensors) -> None:
        in_order = self.open & ~self._transposed()
        a, b = self.both("saved")
        for row in np.flatnonzero(in_order & pd.notna(a) & pd.notna(b)):
            self.error[row], self.cosine[row], self.largest[row] = saved.compare(a[row], b[row])
            self.basis[row], self.open[row] = SAVED, False
        rows, distance = np.flatnonzero(in_order & self.open), np.zeros(len(self.open))
        for start in range(0, len(rows), CHUNK):
            chunk = rows[start : start + CHUNK]
            difference = np.subtract(*sketches(self.alignment, chunk)) / self.norm[chunk, None]
            distance[chunk] = np.sqrt(np.einsum("ij,ij->i", difference, difference))
        # The norms are exact, and no two tensors are closer than their norms.
        least = abs(np.subtract(*self.both("norm"))) / self.norm
        self._settle(in_order, np.fmax(distance, least), SKETCH)

    def _transposed(self) -> np.ndarray:
        """Rows whose axes are in another order, so that positions cannot be compared."""
        a, b = self.both("shape")
        transposed = self.open & (a != b)
        for row in np.flatnonzero(transposed):
            axes_a, axes_b = _axes(a[row]), _axes(b[row])
            transposed[row] = axes_a != axes_b and sorted(axes_a) == sorted(axes_b)
        return transposed

    def _excuse_other_layouts(self, statistics_error: np.ndarray) -> None:
        """Compare a tensor on statistics if the sides keep its values in another order on purpose.

        That is so if it has another shape, as an image and its patches have, or if it belongs to a
        square weight that one side stores transposed.
        """
        reordered = (self.error > UNRELATED / 2) & (statistics_error < 0.1)
        reordered &= (self.basis != SHAPE) & (self.basis != NONFINITE)
        excused = reordered.copy()
        for row in np.flatnonzero(reordered).tolist():
            a, b = map(_axes, self.alignment.at(row, "shape"))
            excused[row] = a != b
        weights = reordered & np.logical_or(*self.both("parameter")) & ~self.alignment.is_output
        if matches := {self.alignment.match_of(row) for row in np.flatnonzero(weights).tolist()}:
            excused |= weights | reordered & self.alignment.per_row(
                lambda match: match.forward in matches or match.call.phase == "optimizer", bool
            )
        self.error[excused], self.basis[excused] = statistics_error[excused], STATS

    def _statistics_error(self) -> np.ndarray:
        gap = {key: abs(np.subtract(*self.both(key))) for key in STATISTICS}
        peak = np.fmax.reduce([abs(values) for key in ("min", "max") for values in self.both(key)])
        rms = self.norm / np.sqrt(self.numel)
        gaps = [gap["norm"] / self.norm, gap["mean"] / rms, gap["min"] / peak, gap["max"] / peak]
        error = np.nan_to_num(np.fmax.reduce(gaps), posinf=UNRELATED)
        # msprobe takes the statistics of integers in float32.
        return np.where((np.maximum(*self.dtype_eps) == 0) & (error < 1e-5), 0, error)


def _axes(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _gradient_slot(slot: str) -> str:
    role, key = parse_slot(slot)
    return f"parameter_grad.{key}" if role == "parameter" else f"output.{key}"


def _holds_mask(low: np.ndarray, high: np.ndarray, mean: np.ndarray, rms: np.ndarray) -> np.ndarray:
    """Which tensors hold a mask constant, and not just low values such as log-likelihoods."""
    found = is_mask_constant(low) & (high < -0.1 * low)
    low, high, mean, rms = low[found], high[found], mean[found], rms[found]
    # If every value is either `low` or close to zero, the mean square is `mean * low`.
    two_levels = (abs(rms**2 / (mean * low) - 1) < 0.05) & (high > 0.1 * low)
    # A tensor of one value has no second level, so the value must be one that a person chose.
    exponent = np.log10(-low)
    chosen = (abs(exponent - exponent.round()) < 0.005) | (low == -dtype_info("float16").largest)
    found[found] = two_levels | (chosen & (high == low)) | (low < -_HUGE)
    return found
