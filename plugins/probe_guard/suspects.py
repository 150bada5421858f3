"""One check of a step: which of its losses, gradients, weights, buffers and outputs are bad."""

import math
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from probe_guard.scan import values_of, worst
from probe_runner.observing import Session

Role = Literal["weight", "loss", "gradient", "buffer", "output", "number", "scalar", "written"]


@dataclass
class Suspect:
    """`key` is the same in every step. `tensor` is the weight, for a gradient too.

    A `written` value is one that the script is about to write to a weight.
    """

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


class _Item(NamedTuple):
    """Something to check. A weight that the script has dropped has no `tensor` and no `values`."""

    role: Role
    key: Hashable
    tensor: torch.Tensor | None
    values: Any


class Screen:
    """Remembers what was found harmless, so that a mask does not cost a replay at each step."""

    def __init__(self, session: Session) -> None:
        self.gradient_norms: dict[Hashable, float] = {}  # By key, from the latest check of any.
        self._readings = session.readings
        self._accepted: dict[Hashable, float] = {}
        self._seen_weights: dict[int, weakref.ref[torch.Tensor]] = {}
        self._updated: dict[int, torch.Tensor] = {}

    def read_updated(self, weights: list[torch.Tensor]) -> None:
        """Begin the weights' norms for the next check. The script may drop them before that."""
        pairs = [(id(each), values) for each in weights if (values := values_of(each)) is not None]
        norms = self._readings.begin_norms([values for _, values in pairs])
        self._updated.update((key, norm) for (key, _), norm in zip(pairs, norms, strict=True))

    def read_again(self, weights: list[torch.Tensor]) -> None:
        for weight in weights:
            self._updated.pop(id(weight), None)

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
        updated, self._updated = self._updated, {}
        gradients = _items("gradient", [(-id(each), each, each.grad) for each in with_gradients])
        items = gradients + _items(
            "weight", [(id(w), w, w) for w in weights if id(w) not in updated]
        )
        items += _items("buffer", [(key, each, each) for each, _, key in buffers])
        begun = [*self._readings.begin_norms([each.values for each in items]), *updated.values()]
        extras = [each for group in scalars.values() for each in group]
        numbers = self._readings.numbers(begun + extras)
        rest = iter(numbers[len(begun) :])
        check = Check(numbers={k: [next(rest) for _ in group] for k, group in scalars.items()})
        if gradients:
            self.gradient_norms = {e.key: n for e, n in zip(gradients, numbers, strict=False)}
            check.gradient_norm = math.hypot(*numbers[: len(gradients)])
        if not math.isfinite(sum(numbers[: len(begun)])):
            earlier = {key: before for _, before, key in buffers}
            for item, norm in zip(
                items + list(map(self._updated_item, updated)), numbers, strict=False
            ):
                if suspect := self._confirmed(item, norm):
                    self._judge(suspect, earlier.get(item.key), check)
        self._remember(weights)
        return check

    def _updated_item(self, key: int) -> _Item:
        weight = self._seen_weights[key]() if key in self._seen_weights else None
        return _Item("weight", key, weight, values_of(weight))

    def _confirmed(self, item: _Item, norm: float) -> Suspect | None:
        """A norm also overflows when the values are finite and huge, so they are read again."""
        if not self.is_new(item.key, norm):
            return None
        value = norm if item.values is None else worst([item.values])
        is_new = self.is_new(item.key, value)
        return Suspect(item.role, item.key, value, item.tensor) if is_new else None

    def _remember(self, weights: list[torch.Tensor]) -> None:
        seen = self._seen_weights
        if new := [each for each in weights if not self._has_seen(each)]:
            self._seen_weights = {key: ref for key, ref in seen.items() if ref() is not None}
            self._seen_weights.update({id(each): weakref.ref(each) for each in new})

    def _has_seen(self, weight: torch.Tensor) -> bool:
        ref = self._seen_weights.get(id(weight))
        return ref is not None and ref() is weight

    def _judge(self, suspect: Suspect, before: torch.Tensor | None, check: Check) -> None:
        if self._was_always_so(suspect, before):
            self.accept(suspect)
        else:
            check.suspects.append(suspect)

    def _was_always_so(self, suspect: Suspect, before: torch.Tensor | None) -> bool:
        """What a model was built with is a mask, or else shows in the loss."""
        if suspect.role == "weight":
            return suspect.tensor is not None and not self._has_seen(suspect.tensor)
        return before is not None and str(worst([before])) == str(suspect.value)


def _items(role: Role, candidates: list[tuple[Hashable, torch.Tensor, Any]]) -> list[_Item]:
    """Each candidate is a key, a tensor to blame and a tensor to read, if that can be read."""
    items = (_Item(role, key, tensor, values_of(read)) for key, tensor, read in candidates)
    return [each for each in items if each.values is not None]
