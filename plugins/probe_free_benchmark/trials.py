"""Reruns a call on perturbed inputs, and measures how far its results and gradients move.

A quick comparison costs one rerun. Only if it looks bad does a careful one follow, against a fresh
unperturbed run, and then that figure is the one that counts.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from probe_free_benchmark.perturbations import (
    UNCHANGED,
    InexactOnly,
    Perturbation,
    with_random_signs,
)
from probe_free_benchmark.subject import Subject, is_float, raised
from probe_runner.observing import Skip, isolated, with_float64
from probe_runner.plugin import dtype_info

Pair = tuple[Tensor, Tensor]

# Small enough for a difference to stay in the processor's cache.
_CHUNK = 1 << 16
# On a device each part costs launches, and `dot` takes fewer than 2 ** 31 values.
_DEVICE_CHUNK = 1 << 22
_JUMP_SHARE = 0.02
_JUMP_FROM = 16

Gradients = Mapping[int, Tensor]


class Trial:
    """One rerun of a call on perturbed inputs, and its backward. Raises Skip if it fails."""

    def __init__(self, subject: Subject, perturbation: Perturbation, differentiable: bool) -> None:
        self._subject, self._perturbation = subject, perturbation
        precision = perturbation.precision(subject)
        autocast = dict.fromkeys(subject.rerun.autocast) if precision else subject.rerun.autocast
        with skipping_errors(), isolated(autocast), torch.set_grad_enabled(differentiable):
            self.inputs = [perturbation.apply(subject, each) for each in range(len(subject.inputs))]
            given = self._as_leaves() if differentiable else self.inputs
            results = subject.run(given, precision)
            self._results = [perturbation.aligned(each.detach()) for each in results]
            self._roots = {
                number: (get_gradient_edge(result), result.device, result.dtype)
                for number, result in enumerate(results)
                if result.requires_grad
            }

    def take_results(self) -> list[Tensor]:
        """Hand over the results, so that a trial that waits for its backward does not hold them."""
        results, self._results = self._results, []
        return results

    def _as_leaves(self) -> list[Tensor]:
        for tensor, needed in zip(self.inputs, self._subject.rerun.needs_grad, strict=True):
            tensor.requires_grad_(needed)
        return (
            [tensor.clone() for tensor in self.inputs]
            if self._subject.rerun.writes
            else self.inputs
        )

    def unperturbed(self, number: int) -> Tensor:
        """A stand-in for an original input, which differs from it by an epsilon at most."""
        return self._perturbation.aligned(self.inputs[number].detach())

    def gradients(self, upstream: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """The gradients of the inputs, given those of the results. Both are keyed by position."""
        subject, aligned = self._subject, self._perturbation.aligned
        numbers = [number for number, needed in enumerate(subject.rerun.needs_grad) if needed]
        with skipping_errors(), isolated(dict.fromkeys(subject.rerun.autocast)):
            roots, given = [], []
            for number in upstream.keys() & self._roots.keys():
                edge, device, dtype = self._roots[number]
                roots.append(edge)
                given.append(
                    aligned(upstream[number]).to(device, dtype, copy=subject.rerun.runs_user_code)
                )
            if not roots:
                raise Skip("its backward is a custom function's or a checkpoint's")
            leaves = [self.inputs[number] for number in numbers]
            with subject.rerun.guarded(given):
                found = torch.autograd.grad(roots, leaves, given, allow_unused=True)
            return {
                number: aligned(gradient.to_dense())
                for number, gradient in zip(numbers, found, strict=True)
                if gradient is not None
            }


@contextlib.contextmanager
def skipping_errors() -> Iterator[None]:
    """Perturbed inputs may leave an op's domain, and not every op exists in every dtype."""
    try:
        yield
    except Skip:
        raise
    except Exception as error:
        raise Skip(f"its rerun raised {type(error).__name__}") from None


class Change(NamedTuple):
    """Euclidean norms of a difference and of the original, and how many elements differ."""

    error: float
    size: float
    elements: int = 0

    def bits(self, precision: str) -> float:
        """log2 of the relative change in epsilons, from none up to all that the dtype has."""
        if not self.error:
            return 0.0
        mantissa = dtype_info(precision).fraction_bits
        lost = math.log2(self.error) - math.log2(self.size) + mantissa
        return min(max(lost, 0.0), mantissa + 1.0)


def comparable(originals: Sequence[Tensor], results: Sequence[Tensor]) -> list[Pair]:
    if [each.shape for each in originals] != [each.shape for each in results]:
        raise Skip("its rerun gave a result of another shape")
    pairs = [
        (old.detach(), new.to(old.device))
        for old, new in zip(originals, results, strict=True)
        if is_float(old) and old.numel()
    ]
    if not pairs:
        raise Skip("it gives no values that can be compared")
    return pairs


def worst(changes: Sequence[Change]) -> Change:
    return max(changes, key=lambda change: change.error / change.size)


def pooled(changes: Sequence[Change]) -> Change:
    """Treat them as one vector, to which a gradient that is zero by symmetry adds little."""
    errors, sizes, counts = zip(*changes, strict=True)
    return Change(math.hypot(*errors), math.hypot(*sizes), sum(counts))


def quick_change(old: Tensor, new: Tensor, precision: str) -> Change:
    """As `exact_change`, but it counts no elements, and uses float32 if the squares fit in it."""
    if old.is_complex() or new.is_complex():
        return exact_change(old, new, precision)
    dtype = raised(new.dtype, "float32")
    error = size = torch.zeros((), dtype=dtype, device=old.device)
    for old_part, new_part in _parts(old, new):
        old_part = old_part.to(dtype)
        difference = new_part - old_part
        error, size = error + difference.dot(difference), size + old_part.dot(old_part)
    squares = torch.stack([error, size]).tolist()
    if not (math.isfinite(squares[0]) and 1e-20 < squares[1] < math.inf):
        return exact_change(old, new, precision)
    return Change(math.sqrt(squares[0]), max(math.sqrt(squares[1]), _floor(old, precision)))


def exact_change(old: Tensor, new: Tensor, precision: str, *, jumps: bool = False) -> Change:
    """Over the elements that are finite in both. With `jumps`, the largest few are left out."""
    errors, sizes, count, all_nan, all_inf = [], [], 0, True, True
    for parts in _parts(old, new):
        old_part, new_part = (x.to(raised(x.dtype, "float64")) for x in map(with_float64, parts))
        finite = old_part.isfinite() & new_part.isfinite()
        if finite.all():
            all_nan = all_inf = False
        else:
            all_nan &= bool(old_part.isnan().all())
            all_inf &= not old_part.is_complex() and bool(old_part.isposinf().all())
            old_part, new_part = old_part[finite], new_part[finite]
        error = (new_part - old_part).abs()
        if jumps and len(error) >= _JUMP_FROM:
            error[error.topk(math.ceil(_JUMP_SHARE * len(error))).indices] = 0
        errors.append(_norm(error))
        sizes.append(_norm(old_part.abs()))
        count += int(error.count_nonzero())
    if all_nan or all_inf:
        raise Skip("its result is not finite, which overflow_check traces")
    return Change(math.hypot(*errors), max(math.hypot(*sizes), _floor(old, precision)), count)


def _parts(old: Tensor, new: Tensor) -> Iterator[Pair]:
    """Flat parts of both, so that neither is ever converted or copied to the host whole."""
    if not old.is_contiguous():  # Read both in the order of memory, which often saves a copy.
        order = sorted(range(old.dim()), key=old.stride, reverse=True)
        old, new = old.permute(order), new.permute(order)
    chunk = _CHUNK if old.is_cpu else _DEVICE_CHUNK
    return zip(old.reshape(-1).split(chunk), new.reshape(-1).split(chunk), strict=True)


def _floor(tensor: Tensor, precision: str) -> float:
    """The least size to divide by. Smaller values have underflowed, which is another fault."""
    return dtype_info(precision).smallest_normal * math.sqrt(max(tensor.numel(), 1))


def _norm(magnitudes: Tensor) -> float:
    largest = float(magnitudes.max()) if magnitudes.numel() else 0.0
    return largest and largest * float(torch.linalg.vector_norm(magnitudes / largest))


class Movement(NamedTuple):
    """`is_zero` tells that the result is exactly zero, and rightly so: it has no bits to lose."""

    change: Change
    is_zero: bool = False


def quick_forward(subject: Subject, results: Sequence[Tensor], trial: Trial) -> Movement:
    pairs = comparable(results, trial.take_results())
    return Movement(worst([quick_change(old, new, subject.precision) for old, new in pairs]))


def careful_forward(subject: Subject, perturbation: Perturbation) -> Movement:
    of_gradient = subject.kind == "kernel" and "_backward" in subject.info.name
    if of_gradient:
        # The real upstream gradient may cancel by symmetry, so it is given random signs.
        subject = copy.copy(subject)
        subject.inputs = [with_random_signs(subject.inputs[0]), *subject.inputs[1:]]
    baseline = Trial(subject, UNCHANGED, differentiable=False)
    trial = Trial(subject, _inexact_only(perturbation), differentiable=False)
    pairs = comparable(baseline.take_results(), trial.take_results())
    if of_gradient:
        return _careful_gradients(subject, perturbation, pairs)
    if subject.info.free_signs:
        pairs = [(old.abs(), new.abs()) for old, new in pairs]
    jumps = subject.rerun.runs_user_code and perturbation is not UNCHANGED
    changes = [exact_change(old, new, subject.precision, jumps=jumps) for old, new in pairs]
    change = worst(changes)
    is_zero = not pairs[changes.index(change)][0].any()
    return Movement(change, is_zero and perturbation.is_noise and not subject.inexact)


class GradientComparison:
    """Compares a call's gradients. `real` are those that the user's backward gave its inputs.

    Its own baseline starts from the upstream gradient under random signs. The real one often lies
    where the derivative is zero by symmetry, as after a normalisation, and what is left of it then
    is noise. An unstable derivative is unstable with any signs.
    """

    def __init__(self, subject: Subject, upstream: Gradients, real: Gradients) -> None:
        self._subject, self._upstream, self._real = subject, upstream, real

    def quick(self, perturbation: Perturbation, trial: Trial | None) -> Movement:
        """`trial` is the one that checked the forward, if it was kept."""
        if trial is not None:
            pairs = _paired(self._real, trial.gradients(self._upstream))
        else:
            pairs = self._against_baseline(perturbation)
        return Movement(pooled([quick_change(*pair, self._subject.precision) for pair in pairs]))

    def careful(self, perturbation: Perturbation) -> Movement:
        pairs = self._against_baseline(_inexact_only(perturbation))
        return _careful_gradients(self._subject, perturbation, pairs)

    def _against_baseline(self, perturbation: Perturbation) -> list[Pair]:
        baseline = self._baseline  # First, since a module's rerun keeps its first branches.
        trial = Trial(self._subject, perturbation, differentiable=True)
        return _paired(baseline, trial.gradients(self._scrambled))

    @cached_property
    def _scrambled(self) -> Gradients:
        return {number: with_random_signs(each) for number, each in self._upstream.items()}

    @cached_property
    def _baseline(self) -> Gradients:
        return Trial(self._subject, UNCHANGED, differentiable=True).gradients(self._scrambled)


def _paired(old: Gradients, new: Gradients) -> list[Pair]:
    numbers = [number for number in old if number in new]
    return comparable([old[each] for each in numbers], [new[each] for each in numbers])


def _careful_gradients(subject: Subject, perturbation: Perturbation, pairs: list[Pair]) -> Movement:
    # A module's rerun keeps its branches. In another call, noise may push an input across a kink.
    jumps = not subject.is_module and perturbation is not UNCHANGED
    changes = [exact_change(old, new, subject.precision, jumps=jumps) for old, new in pairs]
    return Movement(pooled(changes), not any(old.any() for old, _ in pairs))


def _inexact_only(perturbation: Perturbation) -> Perturbation:
    return InexactOnly(perturbation) if perturbation.is_noise else perturbation
