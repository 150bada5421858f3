"""Finds the padding in a model's inputs, from the mask that comes with them."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from probe_train_check.facts.forward import Recorded, Slot

_MASK_NAME = re.compile("mask|pad", re.IGNORECASE)
# An additive mask has zeros, and values below this.
_HIDDEN = -1e3


@dataclass
class Padding:
    """`padded` is [rows, time], and marks where each `filled` input holds one and the same value.

    `axes` has the batch and time axes of those inputs and of the mask. `row` has the most padding.
    """

    name: str
    padded: Tensor
    filled: list[Slot]
    axes: dict[Slot, tuple[int, int]]
    row: int

    @property
    def real(self) -> Tensor:
        return ~self.padded[self.row]


def paddings(call: Recorded) -> Iterator[Padding]:
    inputs = [(_argument_name(call, path), slot, x) for path, slot, x in call.inputs()]
    inputs = [each for each in inputs if each[2].dim() >= 2 and not each[2].is_sparse]
    masks = [each for each in inputs if _MASK_NAME.search(each[0]) and _is_mask(each[2])]
    data = {slot: x for _, slot, x in inputs if all(slot is not each[1] for each in masks)}
    for name, slot, mask in masks:
        # Attention's masks have axes of size 1 for heads and queries.
        first, last = (axis for axis, size in enumerate(mask.shape) if size > 1)
        grid = mask.reshape(mask.shape[first], mask.shape[last])
        readings = [(grid == 0, (first, last)), (grid != 0, (first, last))]
        for padded, axes in readings + [(each.T, (last, first)) for each, _ in readings]:
            filled = _filled(data, padded) if _is_padding(padded) else {}
            if filled:
                yield Padding(name, padded, list(filled), {slot: axes, **filled}, _shortest(padded))
                break


def _argument_name(call: Recorded, path: str) -> str:
    _, part, key, *inner = path.split(".")
    if part == "0":
        names = list(inspect.signature(call.func.forward).parameters)
        key = names[int(key)] if int(key) < len(names) else key
    return ".".join([key, *inner])


def _is_mask(value: Tensor) -> bool:
    if sum(size > 1 for size in value.shape) != 2:
        return False
    return bool(((value == 0) | (value == 1) | (value.float() < _HIDDEN)).all())


def _is_padding(padded: Tensor) -> bool:
    """Whether the rows have different lengths, none is empty, and all are padded on one side."""
    if (padded == padded[0]).all() or padded.all(1).any():
        return False
    changes = padded.int().diff(dim=1)
    return bool((changes >= 0).all() or (changes <= 0).all())


def _filled(data: dict[Slot, Tensor], padded: Tensor) -> dict[Slot, tuple[int, int]]:
    found: dict[Slot, tuple[int, int]] = {}
    for slot, value in data.items():
        for axes in [(0, 1), (1, 0), (0, value.dim() - 1)]:
            grid = value.movedim(axes, (0, 1))
            if slot not in found and grid.shape[:2] == padded.shape:
                under = grid[padded.to(grid.device)]
                if torch.equal(under, under[:1].expand_as(under)):
                    found[slot] = axes
    return found


def _shortest(padded: Tensor) -> int:
    """A row of one position is the last choice, since `squeeze()` would drop its axis."""
    lengths = (~padded).sum(1)
    is_single = (lengths == 1) & ((lengths > 1) & padded.any(1)).any()
    return int(lengths.masked_fill(is_single, padded.shape[1]).argmin())
