"""A fixed sample of a tensor's values, small enough to be followed exactly in float64."""

import math
from functools import lru_cache

import torch
from torch import Tensor

SAMPLE_SIZE = 1024
_GOLDEN_RATIO = 0.6180339887498949


def sample(tensor: Tensor, shape: torch.Size) -> Tensor:
    """The same places of any tensor that broadcasts to `shape`, in float64 on the CPU."""
    values = tensor.detach().expand(shape)
    if values.numel() > SAMPLE_SIZE:
        values = values[_places(shape, values.device)]
    return values.cpu().to(torch.float64, copy=True).reshape(-1)


@lru_cache(maxsize=256)
def _places(shape: torch.Size, device: torch.device) -> tuple[Tensor, ...]:
    spread = torch.arange(SAMPLE_SIZE, dtype=torch.float64, device="cpu") * _GOLDEN_RATIO % 1
    places = (spread * shape.numel()).long().sort().values
    return tuple(each.to(device) for each in torch.unravel_index(places, shape))


def norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values))


def ratio(part: float, whole: float) -> float:
    return part / whole if 0 < whole < math.inf and part < math.inf else 0.0
