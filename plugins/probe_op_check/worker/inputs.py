"""The seeded values of a case."""

import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from probe_op_check.cases.case import Case
from probe_op_check.cases.generate import arguments_of, shape_of, tensors_of
from probe_op_check.suite import Scalar, Tensor
from probe_op_check.worker.load import Subject

_PLACEMENTS = {"R": "Replicate()", "P": "Partial()"}


@dataclass(frozen=True)
class Inputs:
    """`values` are contiguous, and never handed to an operator, so nothing can change them.

    With `wide`, they are passed as contiguous float64. A `draw` above 0 moves each of them to a
    neighbouring float, to show how much of an error rounding alone can explain.
    """

    subject: Subject
    case: Case
    values: dict[str, Any]
    wide: bool = False
    draw: int = 0

    @classmethod
    def make(cls, subject: Subject, case: Case) -> "Inputs":
        arguments = arguments_of(subject.suite, case)
        values = {name: _value(subject, case, name, each) for name, each in arguments.items()}
        return cls(subject, case, values)

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.case.dtype)

    @property
    def device(self) -> torch.device:
        on_cpu = self.case.mesh or self.wide and not self.subject.has_float64
        return torch.device("cpu") if on_cpu else self.subject.device

    @property
    def shapes(self) -> list[torch.Size]:
        return [value.shape for value in self.values.values() if torch.is_tensor(value)]

    @property
    def elements(self) -> int:
        """How many the largest tensor has."""
        return max((shape.numel() for shape in self.shapes), default=0)

    @property
    def is_tiny(self) -> bool:
        return self.elements <= 4 or any(size <= 2 for size in self.case.sizes.values())

    @property
    def differentiable(self) -> list[str]:
        return [
            name
            for name, tensor in tensors_of(self.subject.suite, self.case).items()
            if self.subject.options.backward
            and tensor.grad
            and self.values[name].is_floating_point()
            and not self.case.of(name, "grad")
        ]

    def widened(self) -> "Inputs":
        return replace(self, wide=True)

    def nudged(self, draw: int) -> "Inputs":
        return replace(self, draw=draw)

    def tensor(self, name: str) -> torch.Tensor:
        value = self.values[name].detach()
        if value.is_floating_point():
            value = self.nudge(name, value).to(torch.float64 if self.wide else value.dtype)
        return value.to(self.device, copy=True)

    def upstream(self, slot: str, output: torch.Tensor) -> torch.Tensor:
        """A random gradient for an output, with the same values in every precision."""
        shape = (*output.shape, 2) if output.is_complex() else output.shape
        values = self.nudge(slot, self.normal(slot, shape).to(self.dtype)).double()
        values = torch.view_as_complex(values) if output.is_complex() else values
        return values.to(output.dtype).to(output.device)

    def normal(self, purpose: str, shape: Sequence[int]) -> torch.Tensor:
        generator = _generator(self.subject, self.case, purpose)
        return torch.randn(tuple(shape), generator=generator, dtype=torch.float64)

    def nudge(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """Move elements to a neighbouring float. Draw 0 leaves them as they are."""
        if not self.draw:
            return value
        # Draws come in opposite pairs, so that a tie or a threshold is seen from both sides.
        pair, opposite = divmod(self.draw + 1, 2)
        chance = self.normal(f"{name} {pair}", value.shape).float().to(value.device)
        towards = torch.where((chance > 0) ^ bool(opposite), torch.inf, -torch.inf).to(value)
        # Every second pair of draws moves only a few elements, so that one wins a tie of many.
        stays = (value == 0) | value.isinf() | (chance.abs() < (0 if pair % 2 else 1.3))
        return torch.where(stays, value, torch.nextafter(value, towards))


def laid_out(tensor: torch.Tensor, layout: str | None) -> torch.Tensor:
    """A differentiable copy with other strides. Any gaps between its elements hold other values."""
    if layout is None or tensor.ndim == 0:
        return tensor.clone()
    if layout == "transposed":
        backwards = list(reversed(range(tensor.ndim)))
        return (
            tensor.permute(backwards)
            .clone(memory_format=torch.contiguous_format)
            .permute(backwards)
        )
    filler = torch.full_like(tensor, 7)
    if layout == "strided":
        return torch.stack([tensor, filler], -1)[..., 0]
    return torch.cat([filler, tensor], -1)[..., tensor.shape[-1] :]


def describe(subject: Subject, case: Case) -> dict[str, Any]:
    """A finding's `details.case`. The lists have one entry for each tensor argument."""
    tensors = tensors_of(subject.suite, case)
    others = {k: v for k, v in arguments_of(subject.suite, case).items() if k not in tensors}
    return {
        "id": str(case),
        "inputs": list(tensors),
        "shapes": [shape_of(name, tensor, case) for name, tensor in tensors.items()],
        "dtype": case.dtype,
        "layouts": [case.of(name, "layout") or "contiguous" for name in tensors],
        "arguments": {k: repr(_value(subject, case, k, v))[:80] for k, v in others.items()},
        "mesh": list(case.mesh) or None,
        "placements": [_placement_names(case, name) for name in tensors] if case.mesh else None,
    }


def placement_codes(case: Case, name: str) -> list[str]:
    """One of R, P and S<axis> for each axis of the mesh."""
    codes = (case.of(name, "placement") or "R").split(",")
    return [*codes, "R"][: len(case.mesh)]


def _placement_names(case: Case, name: str) -> list[str]:
    return [_PLACEMENTS.get(code, f"Shard({code[1:]})") for code in placement_codes(case, name)]


def _seed(subject: Subject, case: Case, purpose: str) -> int:
    return zlib.crc32(f"{subject.seed} {sorted(case.sizes.items())} {purpose}".encode())


def _generator(subject: Subject, case: Case, purpose: str) -> torch.Generator:
    return torch.Generator().manual_seed(_seed(subject, case, purpose))


def _value(subject: Subject, case: Case, name: str, declared: Any) -> Any:
    if isinstance(declared, Tensor):
        return _tensor(
            declared, shape_of(name, declared, case), case, _generator(subject, case, name)
        )
    if isinstance(declared, Scalar):
        chance = random.Random(_seed(subject, case, name))
        if isinstance(declared.low, int) and isinstance(declared.high, int):
            return chance.randint(declared.low, declared.high)
        return chance.uniform(declared.low, declared.high)
    return declared


def _tensor(
    declared: Tensor, shape: list[int], case: Case, generator: torch.Generator
) -> torch.Tensor:
    other = "float64" if case.dtype == "float32" else "float32"
    dtype = getattr(torch, other if declared.dtype == "other" else declared.dtype or case.dtype)
    uniform = torch.rand([3, *shape], generator=generator, dtype=torch.float64)
    if bounds := _bounds(declared, dtype, case):
        values = bounds[0] + (bounds[1] - bounds[0]) * uniform[0]
    else:
        values = torch.randn(shape, generator=generator, dtype=torch.float64)
    if declared.including:
        special = torch.tensor(declared.including, dtype=torch.float64)
        values = torch.where(uniform[1] < 0.2, special[(uniform[2] * len(special)).long()], values)
    return (values if dtype.is_floating_point else values.floor()).to(dtype)


def _bounds(declared: Tensor, dtype: torch.dtype, case: Case) -> tuple[float, float] | None:
    if declared.high is not None:
        high = case.sizes[declared.high] if isinstance(declared.high, str) else declared.high
        return declared.low or 0, high
    if not dtype.is_floating_point:
        return 0, 2 if dtype == torch.bool else 10
    # All of one size and sign, so that the rounding errors of a long sum add up and do not cancel.
    return (0.5, 0.99) if case.has("values") else None
