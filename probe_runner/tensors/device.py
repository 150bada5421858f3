"""Summarizes a tensor with torch calls on its own device. `totals.py` defines what they compute.

Nothing here waits for a device until `finish`. Call everything inside `unobserved()`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from probe_runner.ops.dtypes import dtype_info
from probe_runner.tensors.summary import Summary
from probe_runner.tensors.totals import (
    KEYS,
    NAN_BITS,
    NAN_WORD,
    SIGN_SHIFT,
    SIGNS,
    SKETCH_SIZE,
    SLOTS,
    scramble,
    to_summary,
)

# Elements reduced at a time, which bounds the temporaries: to a CPU's cache, or about 200 MB.
CPU_PIECE = 1 << 17
DEVICE_PIECE = 1 << 22

# Where a row's parts start. It holds `Totals`, with the hash in halves, then the sketch's sums.
_LOW, _SCALE, _HASH, _SKETCH = 4, 6, 9, 11
_SMALLEST_SCALE = 2.0**-1022
_HALF = 0xFFFFFFFF

Tensor = torch.Tensor
# Where a piece's elements are in their tensor: the first one's position, or each one's.
Positions = int | Tensor


@dataclass(eq=False)
class PendingSummary:
    """A tensor's sums, still on its device: a row of totals and sketch for each piece."""

    device: str
    dtype: str
    shape: tuple[int, ...]
    implicit_zeros: int
    rows: list[Tensor]
    result: Summary | None = None  # Once it is finished.


def begin(tensor: Tensor) -> PendingSummary:
    """Take a strided or sparse tensor."""
    values, positions = (tensor, None) if tensor.layout is torch.strided else _stored(tensor)
    limit = CPU_PIECE if tensor.is_cpu else DEVICE_PIECE
    rows, start = [], 0
    for piece in pieces(values, limit):
        end = start + len(piece)
        # Apple's GPUs have no float64.
        piece = piece.cpu() if piece.is_mps else piece
        rows.append(_reduce(piece, start if positions is None else positions[start:end]))
        start = end
    dtype = dtype_info(tensor.dtype).name
    shape = tuple(tensor.shape)
    return PendingSummary(str(tensor.device), dtype, shape, tensor.numel() - start, rows)


def finish(pending: Sequence[PendingSummary]) -> list[Summary]:
    """Copy the sums to the host, once for each device."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for row in (row for each in pending for row in each.rows):
        by_device.setdefault(row.device, []).append(row)
    copied = {
        device: iter(np.from_dlpack(torch.stack(rows).cpu())) for device, rows in by_device.items()
    }
    return [_merge(each, [next(copied[row.device]) for row in each.rows]) for each in pending]


def pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Flat, contiguous runs of at most `limit` elements, in row-major order."""
    if tensor.numel() > limit:
        rows = limit // (tensor.numel() // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from pieces(part, limit)
    elif tensor.numel():
        yield tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])


def _stored(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's values, with repeated indices added up, and their row-major positions."""
    merged = sparse.to_sparse_coo().coalesce()
    indices, values = merged.indices(), merged.values()
    first = indices.new_zeros(len(values))
    for index, size in zip(indices, merged.shape, strict=False):
        first = first * size + index
    inner = math.prod(values.shape[1:])
    return values, (first[:, None] * inner + torch.arange(inner, device=first.device)).flatten()


def _reduce(piece: Tensor, positions: Positions) -> Tensor:
    if piece.is_complex():
        return _reduce_complex(piece, positions)
    wide = piece.dtype.itemsize > 2 and piece.dtype is not torch.float32
    piece = piece if wide else piece.float()
    grid = _Grid(positions, piece)
    values = piece.double()
    counts, extremes, finite = _screen(values)
    scale = _scale(extremes) if piece.dtype is torch.float64 else None
    scaled = finite if scale is None else finite / scale
    moments = [values.new_ones(()) if scale is None else scale, scaled.sum(), scaled.dot(scaled)]
    hashed = grid.hash(piece, maybe_nan=finite is not values)
    return torch.cat([counts, extremes, torch.stack(moments), hashed, grid.sketch(scaled)])


def _reduce_complex(piece: Tensor, positions: Positions) -> Tensor:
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
    row = _reduce(torch.where(good, sizes, wide.abs().sum(dim=1)), 0)
    parts = parts.flatten() if parts.dtype is torch.float64 else parts.flatten().float()
    grid = _Grid(positions, parts)
    scaled = torch.where(good[:, None], wide, 0).flatten() / row[_SCALE]
    hashed = grid.hash(parts, maybe_nan=True)
    return torch.cat([row[:_HASH], hashed, grid.sketch(scaled)])


def _screen(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The four counts, the finite minimum and maximum, and the values with 0 for NaN and Inf."""
    zeros = (values == 0).count_nonzero()
    if values.is_cpu:  # Only here can we look before we choose, without waiting for a device.
        extremes = torch.stack(values.aminmax())
        if all(map(math.isfinite, extremes.tolist())):
            return values.new_tensor([0, 0, 0, zeros.item()]), extremes, values
    flags = values.isnan(), values.isinf(), values.isneginf()
    counts = torch.stack([*(flag.count_nonzero() for flag in flags), zeros]).double()
    low = values.nan_to_num(math.inf, math.inf, math.inf).min()
    high = values.nan_to_num(-math.inf, -math.inf, -math.inf).max()
    return counts, torch.stack([low, high]), values.nan_to_num(0, 0, 0)


def _scale(extremes: Tensor) -> Tensor:
    """The power of two at or below the largest magnitude, by which division is exact."""
    largest = extremes.nan_to_num(0, 0, 0).abs().max().clamp(min=_SMALLEST_SCALE)
    return (largest.view(torch.int64) >> 52 << 52).view(torch.float64)


class _Grid:
    """A piece's blocks and slots: a column and a row if it is dense, else one of each per value."""

    def __init__(self, positions: Positions, piece: Tensor) -> None:
        self._keys, self._signs = _tables(piece.device)
        self._padding: list[int] | None = None
        if isinstance(positions, Tensor):
            blocks, self._slots = positions // SLOTS, positions % SLOTS
        else:
            end = positions + len(piece)
            self._padding = [positions % SLOTS, -end % SLOTS]
            blocks = torch.arange(positions // SLOTS, -(-end // SLOTS), device=piece.device)
            self._slots = torch.arange(SLOTS, device=piece.device)
        self._block_keys = scramble(blocks) | 1

    def hash(self, piece: Tensor, maybe_nan: bool) -> Tensor:
        """The hash's high and low half, which float64 holds exactly."""
        narrow = piece.dtype is torch.float32
        floating = piece.is_floating_point()
        bits = piece.view(torch.int32 if narrow else torch.int64) if floating else piece.long()
        if floating and maybe_nan:
            bits = bits.masked_fill(piece.isnan(), NAN_WORD if narrow else NAN_BITS)
        bits, slots = self._arranged(bits), self._slots
        if narrow:
            terms = bits.long().bitwise_and_(_HALF).mul_(self._keys[slots])
        else:
            terms = (bits & _HALF).mul_(self._keys[2 * slots])
            terms += (bits >> 32).bitwise_and_(_HALF).mul_(self._keys[2 * slots + 1])
        total = (self._block_keys * (terms if self._padding is None else terms.sum(1))).sum()
        return torch.stack([total >> 32, total & _HALF]).double()

    def sketch(self, values: Tensor) -> Tensor:
        offsets, slots = self._block_keys >> SIGN_SHIFT & (1 << 64 - SIGN_SHIFT) - 1, self._slots
        if self._padding is None:
            signed = self._signs[offsets + slots] * values
        else:
            signs = self._signs.unfold(0, SLOTS, 1).index_select(0, offsets)
            signed = signs.mul_(self._arranged(values)).sum(0)
        sums = (slots + slots // SKETCH_SIZE) % SKETCH_SIZE
        return values.new_zeros(SKETCH_SIZE).index_add_(0, sums, signed)

    def _arranged(self, values: Tensor) -> Tensor:
        if self._padding is None:
            return values
        return torch.constant_pad_nd(values, self._padding).view(-1, SLOTS)


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    keys, signs = KEYS.astype(np.int64), SIGNS.astype(np.float64)
    return torch.from_numpy(keys).to(device), torch.from_numpy(signs).to(device)


def _merge(pending: PendingSummary, rows: list[np.ndarray]) -> Summary:
    zeros = np.zeros(_SKETCH + SKETCH_SIZE)
    zeros[_LOW - 1], zeros[_SCALE] = pending.implicit_zeros, _SMALLEST_SCALE
    table = np.array([*rows, zeros] if pending.implicit_zeros or not rows else rows)
    low, high, scales, sums, squares = table[:, _LOW:_HASH].T
    with np.errstate(all="ignore"):  # The user may have asked NumPy to raise on an underflow.
        shares = scales / scales.max()
        square_sum = (squares * shares * shares).sum()
        moments = low.min(), high.max(), scales.max(), (sums * shares).sum(), square_sum
        sketch = (table[:, _SKETCH:] * shares[:, None]).sum(0) / (math.sqrt(square_sum) or 1)
        packed = sketch.astype(np.float32).tobytes()
    high_half, low_half = map(int, table[:, _HASH:_SKETCH].sum(0))
    counts = table[:, :_LOW].sum(0)
    totals = (*map(int, counts), *map(float, moments), (high_half << 32) + low_half)
    numel = math.prod(pending.shape)
    return to_summary(pending.device, pending.dtype, pending.shape, numel, totals, packed)
