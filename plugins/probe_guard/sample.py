"""Finds the one sample of a batch without which the step is clean, by halving."""

from collections.abc import Callable

import torch

Change = Callable[[torch.Tensor], torch.Tensor]


def faulty_sample(size: int, is_clean_with: Callable[[Change], bool]) -> int | None:
    """`is_clean_with` replays the step, with a change made to each of its data tensors."""
    suspects = range(size)
    while len(suspects) > 1:
        middle = len(suspects) // 2
        halves = suspects[:middle], suspects[middle:]
        cured = (half for half in halves if is_clean_with(_without(half, size)))
        suspects = next(cured, range(0))
    return suspects[0] if suspects and size > 1 else None


def _without(rows: range, size: int) -> Change:
    """Other samples take the place of these, so that every shape stays as it is."""
    others = [row for row in range(size) if row not in rows]
    order = [others[row % len(others)] if row in rows else row for row in range(size)]

    def change(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[order] if tensor.dim() and len(tensor) == size else tensor

    return change
