"""task.fix: hands the user's code the result of a rerun in higher precision.

The result is rounded back to its dtype, which the code after it expects. Its unrounded twin is
remembered for the next fixed call, or a chain of calls would lose its bits between them as before.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from probe_free_benchmark.subject import Subject, is_float, raised
from probe_free_benchmark.trials import skipping_errors
from probe_runner.observing import (
    Call,
    Skip,
    isolated,
    map_leaves,
    tensors_in,
    write_count,
)


class Fixer:
    """`whole_numbers` gives the exact values of a tensor that holds rounded ones, or None."""

    def __init__(self, whole_numbers: Callable[[Tensor], Tensor | None]) -> None:
        self._whole_numbers = whole_numbers
        self._twins = WeakIdKeyDictionary()

    def prepare(self, subject: Subject) -> list[Tensor] | None:
        """Copy the inputs of a call that is about to overwrite them. None for any other call."""
        if not subject.rerun.writes or subject.is_module:
            return None
        with isolated({}):
            return [self._finest(tensor).clone() for tensor in subject.rerun.originals]

    def fix(
        self, call: Call, subject: Subject, results: list[Tensor], prepared: list[Tensor] | None
    ) -> None:
        precision = subject.wider
        if precision is None or not subject.is_portable() or subject.rerun.sparse_grad:
            raise Skip("it cannot be run in a higher precision")
        with skipping_errors(), isolated(dict.fromkeys(subject.rerun.autocast)):
            sources = self._sources(subject) if prepared is None else prepared
            inputs = [each.to(raised(each.dtype, precision), copy=True) for each in sources]
            twins = subject.run(inputs, precision)
            fixed = {
                id(result): self._replacement(subject, result, twin)
                for result, twin in zip(results, twins, strict=True)
                if is_float(result)
            }
        call.result = map_leaves(call.result, lambda value: fixed.get(id(value), value))

    def follow(self, call: Call) -> None:
        """Carry twins through a call that is not rerun because it only moves or picks values."""
        for result in tensors_in(call.result):
            if (exact := self._whole_numbers(result)) is not None:
                result.data.copy_(exact)  # A narrow `arange` is not even the nearest values.
                self._remember(result, exact)
                return
        moves = call.info.role in ("view", "copy", "move") or call.info.selects
        if not moves or call.written:
            return
        tensors = tensors_in((call.args, call.kwargs))
        if not any(tensor in self._twins for tensor in tensors):
            return
        with skipping_errors(), isolated({}):
            args, kwargs = map_leaves((call.args, call.kwargs), self._finest)
            twins = tensors_in(call.func(*args, **kwargs))
            for result, twin in zip(tensors_in(call.result), twins, strict=True):
                self._remember(result, twin)

    def _sources(self, subject: Subject) -> list[Tensor]:
        sources = [self._finest(tensor) for tensor in subject.rerun.originals]
        for number, original in enumerate(subject.rerun.originals if subject.rerun.writes else ()):
            if not original.requires_grad and sources[number] is original:
                sources[number] = subject.inputs[number]  # As it was before a module updated it.
            elif subject.rerun.was_overwritten(number):
                raise Skip("it overwrites its input")
        return sources

    def _replacement(self, subject: Subject, result: Tensor, twin: Tensor) -> Tensor:
        if any(result is original for original in subject.rerun.originals):
            # Write through `.data`: autograd may have saved the tensor, and would refuse a change.
            result.data.copy_(twin.detach())
            fixed = result
        elif subject.rerun.hides_backward:
            fixed = result.clone()  # Only the user's own graph has the custom backward.
            fixed.detach().copy_(twin.detach())
            return fixed
        else:
            fixed = torch.empty_like(result).copy_(twin)
        self._remember(fixed, twin)
        return fixed

    def _remember(self, tensor: Tensor, twin: Tensor) -> None:
        if twin is not tensor and twin.dtype != tensor.dtype and is_float(twin):
            self._twins[tensor] = twin, write_count(tensor)

    def _finest(self, value: Any) -> Any:
        """A tensor's twin, while it still has the same values. Anything else stays itself."""
        entry = self._twins.get(value) if isinstance(value, Tensor) else None
        if entry is None:
            return value
        twin, writes = entry
        if writes != write_count(value) or twin.requires_grad != value.requires_grad:
            return value
        # Some writes are not counted, such as batch norm's and those through `.data`.
        return twin if torch.equal(twin.detach().to(value.dtype), value) else value
