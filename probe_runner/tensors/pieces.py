"""Cuts a tensor into pieces, so that what is computed from it never needs a copy of the whole."""

from collections.abc import Iterator
from functools import lru_cache

import torch

Sizes = tuple[int, ...]

# On a CPU, a piece and its temporaries should stay in the cache.
CPU_PIECE = 1 << 17
# On an accelerator, each piece costs launches, so pieces grow with the tensor between these sizes.
DEVICE_PIECES = 1 << 18, 1 << 22
# The most memory that a reading needs for each value of a piece.
_BYTES_PER_VALUE = 32


def piece_size(tensor: torch.Tensor) -> int:
    """How many values to take at a time. A large tensor's temporaries stay smaller than itself."""
    if tensor.is_cpu:
        return CPU_PIECE
    least, most = DEVICE_PIECES
    return min(max(tensor.numel() * tensor.element_size() // _BYTES_PER_VALUE, least), most)


def views(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Views of at most `limit` values each, in row-major order. This launches nothing."""
    if tensor.numel() > limit:
        rows = limit // (tensor.numel() // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from views(part, limit)
    elif tensor.numel():
        yield tensor


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A strided tensor's values in row-major order, as flat and contiguous tensors."""
    for view in views(tensor, piece_size(tensor)):
        yield view.resolve_conj().resolve_neg().contiguous().as_strided([view.numel()], [1])


@lru_cache(maxsize=1024)
def merged_dimensions(shape: Sizes, strides: Sizes) -> tuple[tuple[int, int], ...]:
    """(size, stride) pairs, with neighbours merged where they can be, for the longest runs."""
    pairs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if pairs and pairs[-1][1] == size * stride:
            pairs[-1] = (pairs[-1][0] * size, stride)
        elif size > 1:
            pairs.append((size, stride))
    return tuple(pairs)


def with_float64(piece: torch.Tensor) -> torch.Tensor:
    """The piece, or a copy of it on the CPU if its device has no float64, as Apple's have not."""
    try:
        piece.new_empty(0, dtype=torch.float64)
    except TypeError:
        return piece.cpu()
    return piece
