"""Quick looks at a tensor. One norm serves both to screen for NaN and Inf and to find jumps."""

import math
from enum import IntFlag

import torch

_vector_norm = torch.linalg.vector_norm
_DOT_FROM = 16384  # Below this size one call beats two. Above it, dot is the faster pass.


class Bad(IntFlag):
    NONE = 0
    NAN = 1
    POSITIVE = 2
    NEGATIVE = 4

    def __str__(self) -> str:
        return "NaN" if Bad.NAN in self else {2: "+Inf", 4: "-Inf"}.get(self.value, "Inf")


def can_be_bad(tensor: torch.Tensor) -> bool:
    dtype = tensor.dtype
    return dtype.is_floating_point or dtype.is_complex


def screen(values: torch.Tensor) -> float:
    """The norm. If it is finite, so is every value. If not, it may only have overflowed."""
    dtype = values.dtype
    if dtype is torch.float32 or dtype is torch.float64:
        count = values.numel()
        if count == 1:
            return abs(values.item())
        if count >= _DOT_FROM and values.is_contiguous():
            flat = values.view(-1)
            return math.sqrt(flat.dot(flat).item())
        return _vector_norm(values).item()
    if dtype is torch.bfloat16:
        return _vector_norm(values).item()
    return _vector_norm(real_values(values).float()).item()


def badness(values: torch.Tensor) -> Bad:
    if not can_be_bad(values) or not values.numel():
        return Bad.NONE
    low, high = extremes(values)
    if math.isnan(low) or math.isnan(high):
        return Bad.NAN
    return Bad((high == math.inf) * Bad.POSITIVE + (low == -math.inf) * Bad.NEGATIVE)


def extremes(values: torch.Tensor) -> tuple[float, float]:
    low, high = real_values(values).aminmax()
    return low.item(), high.item()


def exact_norm(values: torch.Tensor) -> float:
    norm = screen(values) if can_be_bad(values) else math.nan
    return norm if math.isfinite(norm) else _vector_norm(real_values(values).double()).item()


def real_values(values: torch.Tensor) -> torch.Tensor:
    """The values in a dtype that torch can compare and reduce."""
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    ordinary = values.is_floating_point() and values.element_size() > 1
    return values if ordinary else values.float()
