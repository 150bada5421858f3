"""One check of a step: which of its losses, gradients, weights, buffers and outputs are bad."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

import torch

from probe_guard.scan import values_of, worst
from probe_runner.observing import Session

Role = Literal["weight", "loss", "gradient", "buffer", "output", "number", "scalar"]


@dataclass
class Suspect:
    """`key` is the same in every step. `tensor` is the weight, for a gradient too."""

    role: Role
    key: Hashable
    value: float
    tensor: torch.Tensor | None = None

    @property
    def bad(self) -> str:
        return "NaN" if math.isnan(self.value) else "Inf"

    @property
    def is_certain(self) -> bool:
        """Outputs, buffers and metrics may hold masks and sentinels, so the tracer judges those."""
        return self.role in ("weight", "loss", "gradient")


@dataclass
class Check:
    """`numbers` are the values of the scalars that were read along with the tensors."""

    suspects: list[Suspect] = field(default_factory=list)
    gradient_norm: float | None = None
    numbers: dict[str, list[float]] = field(default_factory=dict)


class Screen:
    """Remembers what was found harmless, so that a mask does not cost a replay at each step."""

    def __init__(self, session: Session) -> None:
        self._readings = session.readings
        self._accepted: dict[Hashable, float] = {}
        self._clean_weights: set[int] = set()

    def accept(self, suspect: Suspect) -> None:
        self._accepted[suspect.key] = suspect.value

    def is_new(self, key: Hashable, value: float) -> bool:
        """An accepted Inf does not excuse a NaN."""
        if math.isfinite(value):
            return False
        accepted = self._accepted.get(key)
        return accepted is None or math.isnan(value) and not math.isnan(accepted)

    def check(
        self,
        weights: list[torch.Tensor],
        with_gradients: list[torch.Tensor],
        buffers: list[tuple[torch.Tensor, torch.Tensor | None, Hashable]],
        scalars: dict[str, list[torch.Tensor]],
    ) -> Check:
        """`buffers` come with their values from the start of the step, and a key."""
        items: list[tuple[Role, Hashable, torch.Tensor]] = [
            *[("gradient", -id(each), each) for each in with_gradients],
            *[("weight", id(each), each) for each in weights],
            *[("buffer", key, each) for each, _, key in buffers],
        ]
        tensors = [each.grad for each in with_gradients] + [
            each for *_, each in items[len(with_gradients) :]
        ]
        values = list(map(values_of, tensors))
        read = [each for each in values if each is not None]
        extras = [each for group in scalars.values() for each in group]
        numbers = self._readings.numbers(self._readings.begin_norms(read) + extras)
        rest = iter(numbers[len(read) :])
        check = Check(numbers={k: [next(rest) for _ in group] for k, group in scalars.items()})
        if count := sum(each is not None for each in values[: len(with_gradients)]):
            check.gradient_norm = math.hypot(*numbers[:count])
        if not math.isfinite(sum(numbers[: len(read)])):
            earlier = {key: before for _, before, key in buffers}
            kept = [item for item, each in zip(items, values, strict=True) if each is not None]
            for (role, key, tensor), each, norm in zip(kept, read, numbers, strict=False):
                # A norm also overflows when the values are finite and huge.
                if self.is_new(key, norm) and self.is_new(key, value := worst([each])):
                    self._judge(Suspect(role, key, value, tensor), earlier.get(key), check)
        self._clean_weights = set(map(id, weights)) or self._clean_weights
        return check

    def _judge(self, suspect: Suspect, before: torch.Tensor | None, check: Check) -> None:
        if self._was_always_so(suspect, before):
            self.accept(suspect)
        else:
            check.suspects.append(suspect)

    def _was_always_so(self, suspect: Suspect, before: torch.Tensor | None) -> bool:
        """What a model was built with is a mask, or else shows in the loss."""
        if suspect.role == "weight":
            return suspect.key not in self._clean_weights
        return before is not None and str(worst([before])) == str(suspect.value)
