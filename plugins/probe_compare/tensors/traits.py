"""What a call does to the errors that it is given.

For one of torch's ops, the core knows. A module or a custom autograd function can have any name,
so its traits are read from the tensors that it took and returned.
"""

import math
from dataclasses import replace
from functools import cache
from typing import Any

from probe_compare.inputs.records import RecordedCall
from probe_compare.tensors.align import Match
from probe_compare.tensors.measure import Measures
from probe_runner.plugin import OpInfo

# A result with so few values is often near zero by chance.
FEW = 16

# The positions at which an op takes a tensor that it adds to its result, such as a bias. Kernels
# order their arguments differently from torch.nn.functional.
_OFFSETS = {
    "addmm": (0,), "baddbmm": (0,), "addmv": (0,), "linear": (2,), "layer_norm": (3,),
    "group_norm": (3,), "batch_norm": (1, 4), "instance_norm": (1, 4), "cudnn_batch_norm": (2, 3),
}  # fmt: skip
_KERNEL_OFFSETS = _OFFSETS | {"group_norm": (2,), "batch_norm": (2, 3)}


def is_offset(call: RecordedCall, slot: str) -> bool:
    """Whether an input is added to the result, so that its absolute error is what counts."""
    return _is_offset(call.op, call.kind == "kernel", slot)


@cache
def _is_offset(op: str, is_kernel: bool, slot: str) -> bool:
    if "bias" in slot or "running_mean" in slot or op in ("add", "sub"):
        return True
    offsets = _KERNEL_OFFSETS if is_kernel else _OFFSETS
    positions = (2,) if op.startswith("conv") else offsets.get(op, ())
    return any(slot == f"input.{position}" for position in positions)


class Traits:
    def __init__(self, measures: Measures) -> None:
        self._measures, self._alignment = measures, measures.alignment
        self._inferred: dict[Match, OpInfo] = {}

    def of(self, match: Match) -> OpInfo:
        if not match.call.custom:
            return match.call.info
        forward = match.forward or match
        if forward not in self._inferred:
            self._inferred[forward] = self._infer(forward)
        return self._inferred[forward]

    def drops(self, match: Match) -> bool:
        """Whether a forward call applies or draws a random mask."""
        if not match.call.custom:
            return match.call.info.drops or match.call.op in (
                "bernoulli",
                "multinomial",
                "gumbel_softmax",
            )
        inputs, outputs = self._floats(match.inputs), self._floats(match.outputs)
        if not inputs or not outputs or not self._same_size(inputs[0], outputs[0]):
            return False
        sides = [side for side, call in enumerate((match.a, match.b)) if call]
        return all(self._dropped(inputs[0], outputs[0], side) for side in sides)

    def _infer(self, match: Match) -> OpInfo:
        measures, unknown = self._measures, match.call.info
        floats, outputs = self._floats(match.inputs), self._floats(match.outputs)
        inputs = [row for row in floats if not measures.parameter[row]]
        if (
            match.call.is_backward
            or not inputs
            or not outputs
            or self._alignment.has_children(match)
        ):
            return unknown
        ranks = [len(self._value(row, "shape")) for row in floats if measures.parameter[row]]
        attends = self._may_attend(inputs, outputs[0], ranks)
        if attends or max(ranks, default=0) >= 2:
            # Only a convolution has weights of three axes, and a recurrent layer several matrices.
            convolves = max(ranks, default=0) > 2 or ranks.count(2) > 1
            return replace(
                unknown,
                multiplies=True,
                convolves=convolves,
                contracts=attends,
                exponentiates=attends,
            )
        if not ranks and self._is_loss(match, inputs[0], outputs[0]):
            return replace(unknown, is_loss=True, cancels=True, exponentiates=True)
        if not self._same_size(inputs[0], outputs[0]):
            return unknown
        return replace(
            unknown,
            cancels=self._normalises(outputs[0], has_weights=bool(ranks)),
            exponentiates=not ranks and self._saturates(outputs[0]),
        )

    def _may_attend(self, inputs: list[int], output: int, ranks: list[int]) -> bool:
        """Attention takes queries, keys and values, apart or packed, or makes them itself."""
        numel = self._measures.numel
        # They exceed 1 wherever attention is steep. Masks, sines and gates do not.
        apart = sum(self._value(row, "max") > 1 for row in inputs) >= 3
        packed = not ranks and numel[inputs[0]] == 3 * numel[output]
        return bool(apart or packed or ranks.count(2) > 1)

    def _is_loss(self, match: Match, first_input: int, output: int) -> bool:
        """A loss takes a prediction and a target, and gives a few values or one for each label."""
        numel = self._measures.numel
        labels = [row for row in match.inputs if not self._measures.eps[row]]
        few = numel[output] <= FEW or any(numel[row] == numel[output] for row in labels)
        return bool(len(match.inputs) > 1 and few and numel[output] < numel[first_input])

    def _normalises(self, output: int, has_weights: bool) -> bool:
        """A normalisation returns values of size 1, which its weights may then scale."""
        rms = self._measures.rms[output]
        return bool(rms > 0.1 if has_weights else abs(rms - 1) < 0.1)

    def _saturates(self, output: int) -> bool:
        """Softmax, sigmoid and tanh stay within -1 and 1, and their logarithms below 0."""
        low, high = self._value(output, "min"), self._value(output, "max")
        return bool(high <= 0 or (low >= -1 and high <= 1))

    def _dropped(self, before: int, after: int, side: int) -> bool:
        """Dropout zeroes a share p of the values, and divides the others by 1 - p."""

        def values(column: str) -> tuple[float, float]:
            return self._alignment.at(before, column)[side], self._alignment.at(after, column)[side]

        norms, zeros = values("norm"), values("num_zero")
        if not all(norm > 0 for norm in norms):
            return False
        growth = norms[1] / norms[0]
        if self._measures.statistics_only:
            # No zeros were counted. Dropout raises the extremes by the square of the norm's growth.
            peaks = [new / old for old, new in (values("min"), values("max")) if old]
            alike = self._measures.size_gap[after] < 0.1
            return bool(alike and growth > 1 and max(peaks, default=0) > growth**1.5)
        nonzero = self._measures.numel[before] - zeros[0]
        share = (zeros[1] - zeros[0]) / max(nonzero, 1)
        if not 0 < share < 1:
            return False
        # The log of the norm grows by `expected`. Zeroing alone, as in ReLU, would shrink it.
        expected, chance = -math.log1p(-share) / 2, 3 * math.sqrt(share / nonzero)
        return abs(math.log(growth) - expected) <= expected + chance

    def _same_size(self, one: int, other: int) -> bool:
        return bool(self._measures.numel[one] == self._measures.numel[other])

    def _floats(self, rows: range) -> list[int]:
        return [row for row in rows if self._measures.eps[row]]

    def _value(self, row: int, column: str) -> Any:
        return self._alignment.either_at(row, column)
