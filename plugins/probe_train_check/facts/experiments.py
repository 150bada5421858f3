"""Reruns of a recorded forward pass on changed inputs, within a budget of time and memory."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probe_runner.observing import Site, Skip, map_leaves, scratch_models, tensors_in
from probe_train_check.facts.forward import LOSSES, Forward, Recorded, Slot

MAX_PASSES = 20
# As a share of the largest output. Rounding in float32 stays a hundred times below it.
LIMIT = 1e-4
# Larger values are masks, and would hide any change in the others.
_MASK_VALUE = 9e3
_SAMPLE = 4096
_HALF = {torch.float16, torch.bfloat16}

Changes = Mapping[Slot, Tensor]
# The part of a tensor that a change must not reach, once for each way to read its axes.
Watched = Callable[[Tensor], list[Tensor]]


@dataclass
class Outcome:
    """What the last call returned, and what it gave its loss functions."""

    outputs: list[Tensor]
    scored: list[Tensor]
    drew: bool
    is_half: bool

    def predictions(self) -> list[Tensor]:
        return [x for x in (*self.outputs, *self.scored) if x.is_floating_point() and x.dim()]


@dataclass
class Leak:
    """`module` is the first whose input was unchanged and whose output was not."""

    gap: float
    module: nn.Module | None
    site: Site
    is_half: bool


@dataclass
class Budget:
    passes: float = MAX_PASSES


class Experiment:
    """Some of a forward's calls: one module's, or all of them up to a loss."""

    def __init__(self, forward: Forward, calls: Sequence[Recorded], budget: Budget) -> None:
        forward.require_whole()
        self._forward, self._calls, self._budget = forward, calls, budget
        self._models = [each.func for each in calls if each.site is not None]
        everything = [each.func for each in forward.calls if each.site is not None]
        self._cost = _weights_in(self._models) / max(_weights_in(everything), 1)
        half = sum(
            x.numel() for model in self._models for x in model.parameters() if x.dtype in _HALF
        )
        self._widen = forward.size + 4 * half <= forward.budget
        self._uses_half = bool(half or any(forward.autocast.values()))
        self.has_run = False

    @cached_property
    def baseline(self) -> Outcome:
        return self.run({})

    def run(self, changes: Changes, hook: Callable[..., None] | None = None) -> Outcome:
        try:
            outcome = self._run(changes, hook)
        except Skip:
            if self.has_run or not (self._widen and self._uses_half):
                raise
            self._widen = False  # Some fused kernels take only half precision.
            outcome = self._run(changes, hook)
        self.has_run = True
        return outcome

    def _run(self, changes: Changes, hook: Callable[..., None] | None) -> Outcome:
        if self._budget.passes < self._cost:
            raise Skip(f"the {MAX_PASSES} forward passes for all experiments were used up")
        self._budget.passes -= self._cost
        forward = self._forward
        with scratch_models(
            self._models,
            [each.arguments for each in self._calls],
            autocast=forward.autocast,
            widen=self._widen,
            weights=forward.weights(self._models),
        ) as guard:
            for module in {id(x): x for model in self._models for x in model.modules()}.values():
                if hook is not None:
                    module.register_forward_hook(hook, with_kwargs=True)
            outputs, scored = self._play(changes)
        return Outcome(outputs, scored, guard.drew, not _HALF.isdisjoint(guard.dtypes))

    def _play(self, changes: Changes) -> tuple[list[Tensor], list[Tensor]]:
        numbers = {call: number for number, call in enumerate(self._forward.calls)}
        made: dict[int, list[Tensor]] = {}

        def fill(slot: Any) -> Any:
            if not isinstance(slot, Slot):
                return slot
            if slot not in changes and slot.source is not None and slot.source[0] in made:
                return made[slot.source[0]][slot.source[1]]
            value = changes.get(slot, slot.value)
            assert value is not None
            return value.float() if self._widen and value.dtype in _HALF else value.clone()

        losses = _LossInputs()
        for call in self._calls:
            args, kwargs = map_leaves(call.arguments, fill)
            with losses if call is self._calls[-1] else contextlib.nullcontext():
                result = call.func(*args, **kwargs)
            made[numbers[call]] = tensors_in(args[0] if call.op == "__setitem__" else result)
        return made[numbers[call]], losses.inputs

    def confirm(self, gap: float, one: Changes, other: Changes, watched: Watched) -> Leak:
        """Run both sides again, to see that the model repeats itself and where the leak begins."""
        traces = [_Trace(watched), _Trace(watched)]
        again = self.run(one, traces[0].hook)
        self.run(other, traces[1].hook)
        if not one and any(
            distance(first, second) > LIMIT
            for first, second in zip(self.baseline.predictions(), again.predictions(), strict=False)
        ):
            raise Skip("it gives different results for the same input")
        module = next(traces[0].origins(traces[1]), None)
        sites = [each.site for each in self._calls if each.site is not None and each.learns]
        return Leak(gap, module, self._forward.sites.get(id(module), sites[-1]), again.is_half)


class _LossInputs(TorchFunctionMode):
    def __init__(self) -> None:
        self.inputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in LOSSES:
            self.inputs += tensors_in((args, kwargs))[:1]
        return func(*args, **(kwargs or {}))


class _Trace:
    """A sample of the watched part of each module's first input and output."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._calls: list[tuple[nn.Module, list[Tensor], list[Tensor]]] = []

    def hook(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self._calls.append((module, self._sample((args, kwargs)), self._sample(result)))

    def _sample(self, value: Any) -> list[Tensor]:
        parts = [part.flatten() for each in tensors_in(value)[:1] for part in self._watched(each)]
        # An odd stride does not keep to the same features of each position.
        return [part[:: len(part) // _SAMPLE | 1].float().clone() for part in parts]

    def origins(self, other: "_Trace") -> Iterator[nn.Module]:
        for (module, *mine), (twin, *theirs) in zip(self._calls, other._calls, strict=False):
            before, after = map(least_distance, mine, theirs)
            if module is twin and None not in (before, after) and before <= LIMIT < after:  # type: ignore[operator]
                yield module


def _weights_in(models: list[nn.Module]) -> int:
    return sum(each.numel() for model in models for each in model.parameters())


def distance(one: Tensor, other: Tensor) -> float:
    """The largest difference, as a share of the largest value."""
    if one.shape != other.shape or not one.numel():
        return 0.0
    one, other = one.float(), other.float()
    size = torch.maximum(one.abs(), other.abs())
    is_masked = ~(size < _MASK_VALUE)
    if bool(is_masked.all()):  # Then the values themselves are large.
        is_masked = ~size.isfinite()
    largest = size.masked_fill(is_masked, 0).max()
    return float(((one - other).abs().masked_fill(is_masked, 0).max() / largest).nan_to_num())


def least_distance(one: list[Tensor], other: list[Tensor]) -> float | None:
    """Equal sizes can leave open which axis is which. A leak must then show in every reading."""
    return min(map(distance, one, other), default=None)


def as_grid(tensor: Tensor, rows: int, columns: int) -> list[Tensor]:
    """Each way to read a tensor as [rows, columns, ...]."""
    shape, grids = tuple(tensor.shape), []
    if shape[:2] == (rows, columns):
        grids.append(tensor)
    if shape[:2] == (columns, rows):
        grids.append(tensor.transpose(0, 1))
    if len(shape) == 3 and shape[::2] == (rows, columns):
        grids.append(tensor.transpose(1, 2))
    if not grids and shape[:1] == (rows * columns,):
        grids.append(tensor.unflatten(0, (rows, columns)))
        grids.append(tensor.unflatten(0, (columns, rows)).transpose(0, 1))
    return grids
