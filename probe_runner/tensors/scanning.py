"""Quick measurements of a whole tensor, far cheaper than a summary. `queue.py` offers them.

Each waits for the tensor's device once, and converts no more than a piece of it at a time.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import TypeVar

import torch

from probe_runner.tensors.access import unobserved
from probe_runner.tensors.pieces import piece_size, pieces, with_float64

Key = TypeVar("Key")

_vector_norm = torch.linalg.vector_norm
# A CPU's dot reads faster than vector_norm, but needs a second call to flatten, so it pays only for
# larger tensors. The upper end is there because BLAS libraries count elements in 32 bits.
_DOT_SIZES = range(16384, 2**31)
# Python reads this many values in less time than it takes to call a kernel.
_READ_BY_PYTHON = 128
# The dtypes that have room for the norm of any ordinary tensor.
_WIDE_RANGE = (torch.float32, torch.bfloat16, torch.float64)


def quick_norm(values: torch.Tensor) -> float:
    """The norm. If it is finite, so is every value. If not, it may only have overflowed."""
    dtype = values.dtype
    if dtype is torch.float32 or dtype is torch.float64:
        count = values.numel()
        is_few = 0 < count <= _READ_BY_PYTHON and dtype is torch.float32
        if is_few and values.is_cpu and values.is_contiguous():
            return math.hypot(*(ctypes.c_float * count).from_address(values.data_ptr())[:])
        if count == 1:
            return abs(values.item())
        if count in _DOT_SIZES and values.is_cpu and values.is_contiguous():
            flat = values.view(-1)
            return math.sqrt(flat.dot(flat).item())
        return _vector_norm(values).item()
    return _norm_on_device(values).item()


def begin_norms(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each tensor's `quick_norm`, still on its device, with few launches and no wait."""
    norms = list(tensors)
    with unobserved():
        for (device, dtype), places in _places([(t.device, t.dtype) for t in tensors]).items():
            group = [tensors[place] for place in places]
            if dtype in _WIDE_RANGE:
                begun = torch._foreach_norm(group)
            elif dtype is torch.float16 and device.type == "cuda":
                begun = torch._foreach_norm(group, 2, torch.float32)
            else:
                begun = tuple(map(_norm_on_device, group))
            for place, norm in zip(places, begun, strict=True):
                norms[place] = norm
    return norms


def numbers(scalars: Sequence[torch.Tensor]) -> list[float]:
    """The values of tensors without dimensions, after one wait for each device."""
    values = [0.0] * len(scalars)
    with unobserved():
        for places in _places([each.device for each in scalars]).values():
            fetched = torch.stack([scalars[place] for place in places]).tolist()
            for place, value in zip(places, fetched, strict=True):
                values[place] = value
    return values


def _places(keys: list[Key]) -> dict[Key, list[int]]:
    places: dict[Key, list[int]] = {}
    for place, key in enumerate(keys):
        places.setdefault(key, []).append(place)
    return places


def float64_norm(values: torch.Tensor) -> float:
    if not values.numel():
        return 0.0
    parts = (real_values(with_float64(each)).double() for each in pieces(values))
    return _joined([_vector_norm(each) for each in parts]).item()


def extremes(values: torch.Tensor) -> tuple[float, float]:
    if not values.numel():
        return math.inf, -math.inf
    whole = _is_ordinary(values) and values.is_contiguous()
    parts = [values] if whole else pieces(values)
    bounds = torch.stack([bound for each in parts for bound in real_values(each).aminmax()])
    low, high = bounds.tolist() if len(bounds) == 2 else torch.stack(bounds.aminmax()).tolist()
    return low, high


def real_values(values: torch.Tensor) -> torch.Tensor:
    """The values in a dtype that torch can compare and reduce. A complex one becomes a pair."""
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    return values if _is_ordinary(values) else values.float()


def _is_ordinary(values: torch.Tensor) -> bool:
    return values.is_floating_point() and values.element_size() > 1


def _norm_on_device(values: torch.Tensor) -> torch.Tensor:
    if values.dtype in _WIDE_RANGE:
        return _vector_norm(values)
    if values.dtype is torch.float16 and values.is_cuda:
        # CUDA converts each value as it reads it. Other devices would convert the whole first.
        return _vector_norm(values, dtype=torch.float32)
    parts = pieces(values) if values.numel() > piece_size(values) else [values]
    return _joined([_vector_norm(real_values(each).float()) for each in parts])


def _joined(norms: list[torch.Tensor]) -> torch.Tensor:
    return norms[0] if len(norms) == 1 else _vector_norm(torch.stack(norms))
