"""Small questions about the script's tensors."""

import math
from collections.abc import Iterable, Sequence

import torch

from probe_runner.observing import readable, unobserved

_HAVE_A_NORM = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def values_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """What can be read of a tensor that can hold a NaN."""
    values = None if tensor is None else readable(tensor)
    if values is None or not values.numel():
        return None
    if values.dtype in _HAVE_A_NORM:
        return values
    with unobserved():
        return torch.view_as_real(values.resolve_conj()) if values.is_complex() else None


def worst(tensors: Iterable[torch.Tensor | None]) -> float:
    """NaN if a value is NaN, else inf if one is infinite, else 0. It waits for each tensor."""
    found = 0.0
    with unobserved():
        for values in map(values_of, tensors):
            for extreme in () if values is None else values.aminmax():
                found += 0 if math.isfinite(number := extreme.item()) else abs(number)
    return found


def is_bad(tensors: Iterable[torch.Tensor | None]) -> bool:
    return worst(tensors) != 0


def same_bits(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    """NaNs count as equal, whatever their bits."""
    pairs = [(values_of(a), values_of(b)) for a, b in zip(first, second, strict=False)]
    with unobserved():
        return len(first) == len(second) and all(
            a is b or a is not None and b is not None and _equal(a, b) for a, b in pairs
        )


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    alike = a.dtype == b.dtype and a.numel() == b.numel()
    return alike and torch.allclose(a.flatten(), b.flatten(), 0, 0, equal_nan=True)
