"""The candidate's error may be at most a small multiple of the error that is to be expected.

That is the reference's own error in the same dtype. It can be zero by luck, so it is never taken
as less than one rounding of the result, nor than half of what moving the inputs by one float does.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from probe_op_check.worker.inputs import Inputs

DRAWS = 16
# With no reference there is no telling how much rounding the operator's inner steps must add.
UNREFERENCED_MARGIN = 4
# How far cancellation may magnify rounding. A layer norm of one element multiplies it by 316.
MAX_CANCELLATION = 2048
# A result this much smaller than the inputs may be all that is left after terms cancel.
VANISHING = 1e-3

Tensors = Mapping[str, Any]


class AccuracyCheck:
    """One output or gradient against its true value."""

    def __init__(
        self, actual: torch.Tensor, truth: torch.Tensor, inputs: Inputs, multiple: float
    ) -> None:
        self.actual = _real(actual)
        self.truth = _real(truth)
        self.multiple = multiple
        self.ignored = torch.zeros_like(self.truth, dtype=torch.bool)
        self._distance = _distance(self.actual, self.truth)
        self._eps = self.expected = 0.0
        self.largest = math.inf
        if actual.is_floating_point() or actual.is_complex():
            limits = torch.finfo(inputs.dtype), torch.finfo(actual.dtype)
            self._eps = max(each.eps for each in limits)
            self.largest = min(each.max for each in limits)
            self.ignore(self.truth.isfinite() & (self.truth.abs() > self.largest))
            # An operator may add in any order, as long as it does so in float32 or better.
            summing = min(self._eps, torch.finfo(torch.float32).eps) * math.sqrt(inputs.elements)
            rounding = max(self._eps / 2, summing) * self.scale
            self.expected = max(rounding, *(each.tiny for each in limits))

    @property
    def scale(self) -> float:
        return self._most(self.truth.abs().nan_to_num(0, 0))

    @property
    def error(self) -> float:
        return self._most(self._distance)

    @property
    def allowed(self) -> float:
        return self.multiple * self.expected

    @property
    def passes(self) -> bool:
        return self.error <= self.allowed

    @property
    def is_overflow(self) -> bool:
        """Whether it is float16, and all that is wrong is elements that are not finite."""
        finite = self._distance.masked_fill(~self.actual.isfinite(), 0)
        return self.largest == torch.finfo(torch.float16).max and self._most(finite) <= self.allowed

    def ignore(self, elements: torch.Tensor) -> None:
        self.ignored |= elements

    def expect_rounding_of(self, size: float) -> None:
        self.expected = max(self.expected, self._eps / 2 * size)

    def learn(self, sample: Any, share: float = 1.0) -> None:
        """Allow a share of a trusted result's error, and ignore the elements where it overflows."""
        if torch.is_tensor(sample) and (sample := _real(sample)).shape == self.truth.shape:
            distance = _distance(sample, self.truth)
            self.ignore(distance.isinf())
            self.expected = max(self.expected, share * self._most(distance))

    def learn_noise(self, sample: Any) -> None:
        """Allow for how much the candidate's result moves when its inputs are nudged.

        Rounding error moves with the inputs, while the error of a wrong formula stays.
        """
        if torch.is_tensor(sample) and (sample := _real(sample)).shape == self.truth.shape:
            scatter = self._most(_distance(sample, self.actual).nan_to_num(0, 0))
            limit = MAX_CANCELLATION * self._eps * max(self.scale, 1) / self.multiple
            self.expected = max(self.expected, min(scatter / 2, limit))

    def worst(self) -> dict[str, Any]:
        distance = self._distance.masked_fill(self.ignored, 0)
        index = tuple(map(int, torch.unravel_index(distance.argmax(), distance.shape)))
        return {
            "index": list(index),
            "actual": self.actual[index].item(),
            "expected": self.truth[index].item(),
            "error": self.error,
            "allowed": self.allowed,
            "wrong_elements": int((distance > self.allowed).sum()),
            "elements": distance.numel(),
        }

    def _most(self, values: torch.Tensor) -> float:
        return values.masked_fill(self.ignored, 0).max().item() if values.numel() else 0.0


def allowed_multiple(inputs: Inputs, phase: str, has_reference: bool) -> float:
    """The tolerance, widened on long axes as far as torch's own kernels differ there."""
    longest = max((size for shape in inputs.shapes for size in shape), default=0)
    growth = max(longest / 5, 1) ** (0.25 if phase == "forward" else 0.5)
    return inputs.subject.options.tolerance * growth * (1 if has_reference else UNREFERENCED_MARGIN)


def first_wrong(
    comparisons: Mapping[str, AccuracyCheck],
    trusted: Callable[[int], Tensors],
    candidate: Callable[[int], Tensors] | None,
    is_tiny: bool,
) -> str | None:
    """The first slot whose error no draw of nearby inputs explains. Most cases need no draw.

    In a tiny case or a vanishing result, terms may cancel exactly in the reference and only nearly
    in the candidate. There the candidate's own scatter is allowed too. Larger cases stay strict.
    """
    doubtful = {slot: each for slot, each in comparisons.items() if not each.passes}
    for draw in range(1, DRAWS + 1):
        if not doubtful:
            break
        samples = trusted(draw)
        cancelling = [slot for slot, x in doubtful.items() if is_tiny or x.scale < VANISHING]
        own_samples = candidate(draw) if candidate and cancelling else {}
        for slot, comparison in doubtful.items():
            comparison.learn(samples.get(slot), share=0.5)
            comparison.learn_noise(own_samples.get(slot) if slot in cancelling else None)
        doubtful = {slot: each for slot, each in doubtful.items() if not each.passes}
    return min(doubtful, key=lambda slot: doubtful[slot].is_overflow, default=None)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.double()


def _distance(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Zero where both hold NaN or the same infinity, and infinite where only one does."""
    same = (one == other) | (one.isnan() & other.isnan())
    return (one - other).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
