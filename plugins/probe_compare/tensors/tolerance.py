"""Decides whether a row's error is more than rounding and the call's inputs can explain.

Every error is relative: |a - b| / max(|a|, |b|).
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from probe_compare.inputs.records import scalars
from probe_compare.options import Options
from probe_compare.tensors.align import Match
from probe_compare.tensors.measure import FP32_EPS, NONFINITE, SHAPE, UNRELATED, Measures, epsilon
from probe_compare.tensors.traits import FEW, Traits

# Past this error, near-ties go the other way too often to count: argmax, top-k, routing.
TIES_FLIP = 1e-4
# An error of up to this many times what rounding-sized noise made is rounding too.
NOISE_MARGIN = 3


class Rounding(NamedTuple):
    """`floor` is what one op may add by itself, and `gain` how far it may magnify an error."""

    eps: float
    floor: float
    gain: float

    @classmethod
    def of(cls, eps: float, tolerance: float | None) -> "Rounding":
        # Half-precision kernels accumulate in float32 and round once. Others round at every sum.
        floor, gain = (3 * eps, 6.0) if eps > FP32_EPS else (256 * eps, 32.0)
        return cls(eps, floor if tolerance is None else tolerance, gain)

    def smooth(self, inherited: float) -> float:
        return self.floor + self.gain * inherited

    def cancelling(self, inherited: float, shrink: float) -> float:
        """For a result `shrink` times smaller than its terms, which keeps their absolute error."""
        return self.gain / 3 * (inherited + self.eps / 2) * shrink


def floors(eps: np.ndarray, options: Options) -> np.ndarray:
    """The floor for each of these precisions. Integers, and exact comparisons, have none."""
    distinct, inverse = np.unique(eps, return_inverse=True)
    values = [Rounding.of(each, options.tolerance).floor for each in distinct]
    return np.where((eps > 0) & (not options.exact), np.array(values)[inverse], 0)


def flips(inherited: float, numel: int) -> float:
    """The error if a share `inherited` of the values cross a kink, such as ReLU's at zero."""
    chance_of_one = inherited * numel
    return 4 * math.sqrt(inherited) + (5 / math.sqrt(numel) if chance_of_one > 1e-5 else 0)


# A call that is not known to cancel is allowed only as much cancellation error as float32 makes.
# Allowing that of half precision would excuse any small output, right or wrong.
OPAQUE_NOISE = 1e-4

_rounding = cache(Rounding.of)


@dataclass(slots=True)
class Context:
    """What a value was computed from.

    `inherited` is the largest error that went in, and `forward_error` that of the forward pass
    for a gradient. `operands` are the rows that went in. `opaque` code was not observed op by op,
    and `composite` code is that of a module with children, which may hold attention or routing.
    """

    match: Match
    inherited: float
    forward_error: float
    operands: range
    opaque: bool
    composite: bool = False


class Allowance:
    def __init__(self, measures: Measures, options: Options) -> None:
        self.measures, self.options = measures, options
        self.mixed_eps = measures.mixed_eps
        self.basis, self.shapes = measures.basis, measures.alignment.either("shape")
        self.error, self.eps = scalars(measures.error), scalars(measures.eps)
        self.size_gap, self.rms, self.numel = measures.size_gap, measures.rms, measures.numel
        self.parameter, self.traits = measures.parameter, Traits(measures)

    def rounding(self, row: int, context: Context) -> Rounding:
        """Tolerances follow the lowest precision involved."""
        eps = max([self.eps[row], *self.eps[context.operands.start : context.operands.stop]])
        return _rounding(
            max(eps, self.mixed_eps) if context.opaque else eps, self.options.tolerance
        )

    def plain(self, row: int, context: Context) -> float:
        """The error of a well-conditioned operation."""
        if self.options.exact:
            return math.inf if context.inherited else 0.0
        if self.basis[row] in (SHAPE, NONFINITE):
            return math.inf if self._already_apart(row, context) else 0.0
        return self.rounding(row, context).smooth(context.inherited)

    def amplified(self, row: int, context: Context) -> bool:
        """Whether cancellation, a steep function or a flipped tie explains a larger error."""
        if self.options.exact or self.basis[row] == NONFINITE:
            return False
        if self.basis[row] == SHAPE:
            return context.opaque and self._routed(row, context)
        if not self.eps[row] or context.match.call.info.rounds:
            return self._flipped(row, context)
        smooth = self._ill_conditioned(row, context)
        return self.error[row] <= smooth or self._kinked(row, context, smooth)

    def steepness(self, match: Match) -> float:
        """How far an exponential magnifies relative error: by the size of its argument."""
        info = self.traits.of(match)
        if not info.exponentiates:
            return 1.0
        size = max(self._largest_rms((match.forward or match).inputs), 1.0)
        # Attention exponentiates the product of two inputs.
        return size**2 if info.contracts else size

    def _already_apart(self, row: int, context: Context) -> bool:
        if self.measures.broke_down(row):
            return any(self.basis[operand] == NONFINITE for operand in context.operands)
        return context.inherited >= UNRELATED / 2

    def _routed(self, row: int, context: Context) -> bool:
        """Whether a flipped tie may have sent a few tokens to another expert of a mixture."""
        a, b = self.measures.shapes_of(row)
        few_moved = a and b and a[1:] == b[1:] and abs(a[0] - b[0]) <= 2 + a[0] / 10
        return (
            bool(few_moved)
            and context.inherited > TIES_FLIP
            and context.match.call.kind == "module"
        )

    def _flipped(self, row: int, context: Context) -> bool:
        if context.inherited > TIES_FLIP:
            return True
        inherited = max(context.inherited, context.forward_error)
        return inherited > 0 and self.error[row] <= flips(inherited, self.numel[row])

    def _ill_conditioned(self, row: int, context: Context) -> float:
        precision, inherited = self.rounding(row, context), context.inherited
        steepness = self.steepness(context.match) if context.operands else 1
        if steepness > 1 and not self._resized_by_module(row, context):
            inherited = (inherited + precision.eps / 4) * steepness
        return precision.smooth(inherited) + self._cancelled(row, context, precision)

    def _resized_by_module(self, row: int, context: Context) -> bool:
        """Whether a module that may hold attention changed its result's norm, as a fault does.

        Steep attention picks other values of the same size. The traits of a module are a guess,
        so they excuse only an error of that kind.
        """
        call = context.match.call
        if not call.custom or call.is_backward or not self.traits.of(context.match).contracts:
            return False
        return self.size_gap[row] > self.plain(row, context) + self.error[row] ** 2 / 2

    def _cancelled(self, row: int, context: Context, precision: Rounding) -> float:
        call, numel = context.match.call, self.numel[row]
        if not self.rms[row] or not context.operands or call.op in ("mul", "div"):
            return 0.0
        terms = max(self.numel[operand] for operand in context.operands)
        in_backward = call.phase == "backward"
        sums = numel < terms and (in_backward or call.info.sums or call.op == "einsum")
        shrink = self._largest_rms(context.operands) / self.rms[row]
        shrink *= math.sqrt(terms / numel) if sums else 1
        # A bias's gradient is a plain sum. It is mathematically zero if a normalisation follows,
        # and for attention's keys, so that all of it is rounding error.
        is_bias = in_backward and numel < terms and len(self.shapes[row]) < 2
        if numel <= FEW or is_bias or self.traits.of(context.match).cancels:
            return precision.cancelling(context.inherited, shrink)
        return min(precision.cancelling(context.inherited, shrink), OPAQUE_NOISE * shrink)

    def _kinked(self, row: int, context: Context, smooth: float) -> bool:
        """Whether values that crossed a kink explain the error.

        They leave the tensor's norm nearly as it is, while a wrong formula changes it.
        """
        error, numel = self.error[row], self.numel[row]
        if context.match.call.phase == "backward":
            allowed = flips(context.forward_error, numel)
        elif context.composite and context.inherited > TIES_FLIP:
            allowed = 2 * math.sqrt(context.inherited)
        else:
            return False
        return error <= smooth + allowed and self.size_gap[row] <= smooth + error**2 / 2

    def _largest_rms(self, rows: range) -> float:
        sizes = (self.rms[row] for row in rows if self.eps[row] and not self.parameter[row])
        return max((size for size in sizes if size > 0), default=0.0)


def allow_tf32(measures: Measures, matmul_precision: str) -> None:
    """On a GPU, a float32 result may have been computed with float16's precision.

    cuDNN does so by default, and matrix products when `matmul_precision` lets them.
    """
    traits = Traits(measures)

    def may_use_tf32(match: Match) -> bool:
        info = traits.of(match)
        return (
            info.convolves or matmul_precision != "highest" and (info.multiplies or info.contracts)
        )

    coarse = measures.alignment.per_row(may_use_tf32, bool) & (measures.eps == FP32_EPS)
    measures.eps[coarse & ~measures.parameter] = epsilon("float16")
