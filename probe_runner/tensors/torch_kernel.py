"""Computes the sums of `totals.py` with torch's own ops, for several tensors at once.

A run is a stretch of one tensor's values, and each run gives one row of sums. Nothing here waits
for a device. Call everything inside `unobserved()`.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from probe_runner.tensors.totals import (
    HASH,
    KEYS,
    NAN_BITS,
    NAN_WORD,
    SCALE,
    SIGN_SHIFT,
    SIGNS,
    SKETCH_SIZE,
    SLOTS,
    SMALLEST_SCALE,
    scramble,
)

Tensor = torch.Tensor
# A run's first position in its tensor, and its length.
Run = tuple[int, int]

_HALF = 0xFFFFFFFF


def blocks_in(start: int, length: int) -> int:
    return -(-(start % SLOTS + length) // SLOTS)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """float32 for every real dtype that it holds exactly."""
    return torch.float32 if dtype.itemsize < 4 else dtype


def reduce_runs(memory: Tensor, runs: Sequence[Run]) -> Tensor:
    """Each run fills whole blocks of `memory`, with anything in the slots before and after it."""
    return _reduce(memory.view(-1, SLOTS), _Blocks(runs, memory.device))


def reduce_piece(piece: Tensor, positions: int | Tensor) -> Tensor:
    """Take a flat piece, and the position in its tensor of the first value or of every value."""
    if piece.is_complex():
        return _reduce_complex(piece, positions)
    return _reduce(*_laid_out(piece.to(working_dtype(piece.dtype)), positions))


def _laid_out(piece: Tensor, positions: int | Tensor) -> tuple[Tensor, "_Layout"]:
    if isinstance(positions, Tensor):
        return piece[None], _Scattered(positions)
    padded = torch.constant_pad_nd(piece, [positions % SLOTS, -(positions + len(piece)) % SLOTS])
    return padded.view(-1, SLOTS), _Blocks([(positions, len(piece))], piece.device)


def _reduce(values: Tensor, layout: "_Layout") -> Tensor:
    unsigned = values.dtype is torch.uint64
    if not values.is_floating_point():
        values = values.view(torch.int64) if unsigned else values.long()
    values = layout.padded_with(values, 0)
    # Only on the CPU can we look before we choose, without waiting for a device.
    all_finite = not values.is_floating_point() or values.is_cpu and math.isfinite(values.sum())
    hashed = _hash(values, layout, all_finite)
    needs_scale = values.dtype is torch.float64
    if not values.is_floating_point():
        values = (values.view(torch.uint64) if unsigned else values).double()
    counts, extremes, finite = _screen(values, layout, all_finite)
    scales = _scales(extremes) if needs_scale else extremes.new_ones(len(extremes), 1)
    scaled = finite / layout.spread(scales) if needs_scale else finite.double()
    moments = torch.stack([scaled.sum(1), scaled.square().sum(1)], dim=1)
    sums = layout.merge(torch.cat([counts, moments, hashed], dim=1), "sum")
    return torch.cat([extremes, scales, sums, layout.sketch(scaled)], dim=1)


def _reduce_complex(piece: Tensor, positions: int | Tensor) -> Tensor:
    """Statistics of the magnitudes; hash and sketch of both parts, so that they see the phase."""
    parts = torch.view_as_real(piece)
    if isinstance(positions, Tensor):
        positions = torch.stack([2 * positions, 2 * positions + 1], dim=1).flatten()
    else:
        positions *= 2
    wide = parts.double()
    good = wide.isfinite().all(dim=1)
    sizes = torch.hypot(wide[:, 0], wide[:, 1]).clamp(max=torch.finfo(torch.float64).max)
    # With a part that is not finite, this sum is NaN if either part is, and else +Inf.
    row = reduce_piece(torch.where(good, sizes, wide.abs().sum(dim=1)), 0)
    values, layout = _laid_out(parts.flatten().to(working_dtype(parts.dtype)), positions)
    hashed = layout.merge(_hash(values, layout, all_finite=False), "sum")
    scaled, _ = _laid_out(torch.where(good[:, None], wide, 0).flatten() / row[0, SCALE], positions)
    return torch.cat([row[:, :HASH], hashed, layout.sketch(scaled)], dim=1)


def _screen(values: Tensor, layout: "_Layout", all_finite: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each line's four counts, each run's extremes, and the values with 0 for NaN and Inf."""
    nonzero = _count(values.bool())
    if all_finite:
        counts = [torch.zeros_like(nonzero)] * 3
        for_low = for_high = finite = values
    else:
        counts = [_count(values.isnan()), _count(values.isposinf()), _count(values.isneginf())]
        for_low, for_high, finite = (values.nan_to_num(x, x, x) for x in (math.inf, -math.inf, 0))
    low = layout.padded_with(for_low, math.inf).amin(1)
    high = layout.padded_with(for_high, -math.inf).amax(1)
    extremes = layout.merge(torch.stack([-low, high], dim=1).double(), "max")
    return torch.stack([*counts, nonzero], dim=1).double(), extremes, finite


def _count(flags: Tensor) -> Tensor:
    return flags.sum(1, dtype=torch.int32)


def _scales(extremes: Tensor) -> Tensor:
    """The power of two at or below each run's largest magnitude, by which division is exact."""
    largest = extremes.amax(1, keepdim=True).clamp(min=SMALLEST_SCALE)
    return (largest.view(torch.int64) >> 52 << 52).view(torch.float64)


def _hash(values: Tensor, layout: "_Layout", all_finite: bool) -> Tensor:
    """The high and low half of each line's hash, which float64 holds exactly."""
    keys, slots = _tables(values.device)[0], layout.slots
    narrow = values.dtype is torch.float32
    bits = values.view(torch.int32 if narrow else torch.int64)
    if not all_finite:
        bits = bits.masked_fill(values.isnan(), NAN_WORD if narrow else NAN_BITS)
    if narrow:
        terms = bits.long().bitwise_and_(_HALF).mul_(keys[slots])
    else:
        terms = (bits & _HALF).mul_(keys[::2][slots])
        terms += (bits >> 32).bitwise_and_(_HALF).mul_(keys[1::2][slots])
    totals = layout.keyed_sums(terms)
    return torch.stack([totals >> 32, totals & _HALF], dim=1).double()


class _Blocks:
    """Dense runs, one after the other. Each line of the values is one block."""

    slots = slice(SLOTS)

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        starts, lengths = np.array(runs).T
        sizes = np.array([blocks_in(*run) for run in runs])
        owners = np.repeat(np.arange(len(runs)), sizes)
        blocks = np.arange(len(owners)) + (starts // SLOTS - sizes.cumsum() + sizes)[owners]
        keys, first = scramble(blocks) | 1, starts[owners] - blocks * SLOTS
        lines = [keys, _sign_offsets(keys), owners, first, first + lengths[owners]]
        packed = _sent(np.concatenate([*lines, sizes]), device)
        *columns, self._sizes = packed.split([len(owners)] * len(lines) + [len(runs)])
        self._block_keys, self._sign_offsets, self._owners, begin, end = columns
        slots = _tables(device)[2]
        self._padding = (slots < begin[:, None]).logical_or_(slots >= end[:, None])

    def padded_with(self, values: Tensor, fill: float) -> Tensor:
        return values.masked_fill(self._padding, fill)

    def keyed_sums(self, terms: Tensor) -> Tensor:
        """Each line's sum, with every term multiplied by its block's key."""
        return terms.sum(1) * self._block_keys

    def merge(self, lines: Tensor, how: str) -> Tensor:
        """Reduce the lines of each run to one."""
        if len(self._sizes) == 1:
            return lines.sum(0, keepdim=True) if how == "sum" else lines.amax(0, keepdim=True)
        # Checking the sizes would wait for the device.
        return torch.segment_reduce(lines, how, lengths=self._sizes, unsafe=True)

    def spread(self, by_run: Tensor) -> Tensor:
        return by_run.index_select(0, self._owners)

    def sketch(self, values: Tensor) -> Tensor:
        _, signs, slots = _tables(values.device)
        signed = signs.unfold(0, SLOTS, 1).index_select(0, self._sign_offsets).mul_(values)
        return _fold(self.merge(signed, "sum"), slots)


class _Scattered:
    """The stored values of a sparse tensor: one run in one line, each value with its own block."""

    def __init__(self, positions: Tensor) -> None:
        self.slots = positions % SLOTS
        self._block_keys = scramble(positions // SLOTS) | 1

    def padded_with(self, values: Tensor, fill: float) -> Tensor:
        return values

    def keyed_sums(self, terms: Tensor) -> Tensor:
        return (terms * self._block_keys).sum(1)

    def merge(self, lines: Tensor, how: str) -> Tensor:
        return lines

    def spread(self, by_run: Tensor) -> Tensor:
        return by_run

    def sketch(self, values: Tensor) -> Tensor:
        signs = _tables(values.device)[1]
        return _fold(signs[_sign_offsets(self._block_keys) + self.slots] * values, self.slots)


_Layout = _Blocks | _Scattered


def _sign_offsets(block_keys: Any) -> Any:
    return block_keys >> SIGN_SHIFT & (1 << 64 - SIGN_SHIFT) - 1


def _fold(signed: Tensor, slots: Tensor) -> Tensor:
    sums = (slots + slots // SKETCH_SIZE) % SKETCH_SIZE
    return signed.new_zeros(len(signed), SKETCH_SIZE).index_add_(1, sums, signed)


def _sent(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The keys, the signs and the slots' numbers. This copy waits, so any stream may read them."""
    arrays = KEYS.astype(np.int64), SIGNS.astype(np.float64), np.arange(SLOTS)
    keys, signs, slots = (torch.from_numpy(each).to(device) for each in arrays)
    return keys, signs, slots
