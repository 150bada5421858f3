"""Quick measurements of a whole tensor, far cheaper than a summary. `queue.py` offers them."""

import math

import torch

_vector_norm = torch.linalg.vector_norm
# dot reads faster than vector_norm, but needs a second call to flatten. That pays from this size.
_DOT_FROM = 16384


def quick_norm(values: torch.Tensor) -> float:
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


def float64_norm(values: torch.Tensor) -> float:
    return _vector_norm(real_values(values).double()).item()


def extremes(values: torch.Tensor) -> tuple[float, float]:
    if not values.numel():
        return math.inf, -math.inf
    low, high = real_values(values).aminmax()
    return low.item(), high.item()


def real_values(values: torch.Tensor) -> torch.Tensor:
    """The values in a dtype that torch can compare and reduce. A complex one becomes a pair."""
    if values.is_complex():
        return torch.view_as_real(values.resolve_conj())
    ordinary = values.is_floating_point() and values.element_size() > 1
    return values if ordinary else values.float()
