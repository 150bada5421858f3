"""The fused pass for a GPU, in Triton. `totals.py` defines what it computes.

Seen as a matrix with one block in each line, a tensor has 37 strips of 32 slots. A program of
`scan` walks down one strip, so each of its lanes keeps the same slot. The lanes only add to sums of
their own, and are combined once, after the loop. `merge` then combines the programs' rows.
"""

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl

from probe_runner.tensors import totals
from probe_runner.tensors.pieces import merged_dimensions

# A kernel can read only those globals that are marked as constants.
WIDTH = tl.constexpr(32)
LINES = tl.constexpr(32)
MAX_PROGRAMS = tl.constexpr(1024)
MERGED_COLUMNS = tl.constexpr(4)
SLOTS = tl.constexpr(totals.SLOTS)
SKETCH_SIZE = tl.constexpr(totals.SKETCH_SIZE)
SIGN_SHIFT = tl.constexpr(totals.SIGN_SHIFT)
NAN_WORD = tl.constexpr(totals.NAN_WORD)
FACTOR_0, FACTOR_1, FACTOR_2 = map(tl.constexpr, totals.FACTORS)
SCALE, COUNTS, MOMENTS = map(tl.constexpr, (totals.SCALE, totals.COUNTS, totals.MOMENTS))
HASH, SKETCH, ROW_SIZE = map(tl.constexpr, (totals.HASH, totals.SKETCH, totals.ROW_SIZE))
INFINITY = tl.constexpr(float("inf"))

_STRIPS = totals.SLOTS // WIDTH.value
# How many programs share a strip. `merge` reads the rows of all strips at once.
MAX_WALKERS = MAX_PROGRAMS.value // _STRIPS
# With four warps, a thread loads 16 bytes of a 2-byte dtype at a time.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": True}


def reduce(tensor: torch.Tensor) -> torch.Tensor:
    """One row of sums, in two launches on the current device and stream."""
    dimensions = merged_dimensions(tuple(tensor.shape), tensor.stride()) or ((1, 1),)
    sizes, strides = zip(*dimensions, strict=True)
    tiles = -(-tensor.numel() // (LINES.value * totals.SLOTS))
    walkers = min(tiles, MAX_WALKERS)
    strips = min(-(-tensor.numel() // WIDTH.value), _STRIPS)
    rows = tensor.new_empty(totals.ROW_SIZE * strips * walkers, dtype=torch.float64)
    row = tensor.new_empty((1, totals.ROW_SIZE), dtype=torch.float64)
    scan[strips, walkers](
        tensor, tensor.numel(), sizes[1:], strides, *_tables(tensor.device), rows, **OPTIONS
    )
    merge[(-(-totals.ROW_SIZE // MERGED_COLUMNS.value),)](rows, strips * walkers, row, **OPTIONS)
    return row


@cache
def _tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys, and for each place in `SIGNS` a word whose bits mark the next 32 negative ones."""
    windows = np.lib.stride_tricks.sliding_window_view(totals.SIGNS < 0, WIDTH.value)
    words = np.packbits(windows, axis=1, bitorder="little").copy().view("<i4")
    keys = totals.KEYS.astype(np.int64)
    return torch.from_numpy(keys).to(device), torch.from_numpy(words).to(device)


@triton.jit
def scan(source, numel, inner_sizes, strides, keys, sign_words, rows):
    """Write each program's row of sums. `rows` holds them column by column."""
    first_slot = tl.program_id(0) * WIDTH
    lanes = tl.arange(0, WIDTH)
    slots = first_slot + lanes
    low = tl.full((LINES, WIDTH), INFINITY, tl.float32)
    high = tl.full((LINES, WIDTH), -INFINITY, tl.float32)
    # Counting takes fewer instructions in floats, and one lane's count stays far below 2**24.
    nans = tl.full((LINES, WIDTH), 0, tl.float32)
    pos_infs, neg_infs, nonzero = nans, nans, nans
    total = tl.full((LINES, WIDTH), 0, tl.float64)
    squares, sketch = total, total
    hashed = tl.full((LINES, WIDTH), 0, tl.uint64)

    tiles = (numel - 1) // (LINES * SLOTS) + 1
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), num_stages=4):
        blocks = tl.arange(0, LINES).to(tl.int64) + tile * LINES
        positions = blocks[:, None] * SLOTS + slots[None, :]
        inside = positions < numel
        values = tl.load(source + _offsets(positions, inner_sizes, strides), inside, other=0.0)
        if values.dtype == tl.bfloat16:
            # A shift keeps subnormal values on every backend. The interpreter's cast does not.
            words = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
            values = words.to(tl.float32, bitcast=True)
        values = values.to(tl.float32)
        block_keys = _block_keys(blocks)
        signs = tl.load(sign_words + (block_keys >> SIGN_SHIFT).to(tl.int32) + first_slot)

        is_nan = values != values
        bits = tl.where(is_nan, NAN_WORD, values.to(tl.int32, bitcast=True))
        hashed += block_keys[:, None] * bits.to(tl.uint32, bitcast=True).to(tl.uint64)
        nans += is_nan.to(tl.float32)
        pos_infs += (values == INFINITY).to(tl.float32)
        neg_infs += (values == -INFINITY).to(tl.float32)
        nonzero += (values != 0).to(tl.float32)

        counted = inside & (tl.abs(values) < INFINITY)
        low = tl.minimum(low, tl.where(counted, values, INFINITY))
        high = tl.maximum(high, tl.where(counted, values, -INFINITY))
        finite = tl.where(counted, values, 0.0).to(tl.float64)
        total += finite
        squares += finite * finite
        sign_bits = (signs[:, None] >> lanes[None, :]).to(tl.int64) << 63
        sketch += (finite.to(tl.int64, bitcast=True) ^ sign_bits).to(tl.float64, bitcast=True)

    programs = tl.num_programs(0) * tl.num_programs(1)
    row = rows + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(row, -tl.min(low))
    tl.store(row + programs, tl.max(high))
    tl.store(row + SCALE * programs, 1.0)
    tl.store(row + COUNTS * programs, tl.sum(nans.to(tl.float64)))
    tl.store(row + (COUNTS + 1) * programs, tl.sum(pos_infs.to(tl.float64)))
    tl.store(row + (COUNTS + 2) * programs, tl.sum(neg_infs.to(tl.float64)))
    tl.store(row + (COUNTS + 3) * programs, tl.sum(nonzero.to(tl.float64)))
    tl.store(row + MOMENTS * programs, tl.sum(total))
    tl.store(row + (MOMENTS + 1) * programs, tl.sum(squares))
    # A lane has one slot, so that slot's key can multiply the lane's whole sum.
    digest = tl.sum(tl.sum(hashed, 0) * tl.load(keys + slots).to(tl.uint64))
    tl.store(row + HASH * programs, digest >> 32)
    tl.store(row + (HASH + 1) * programs, digest.to(tl.uint32))
    # A strip adds to 32 of the sketch's sums, and leaves the other 32 at zero.
    sums = slots + slots // SKETCH_SIZE
    tl.store(row + (SKETCH + sums % SKETCH_SIZE) * programs, tl.sum(sketch, 0))
    tl.store(row + (SKETCH + (sums + WIDTH) % SKETCH_SIZE) * programs, 0.0)


@triton.jit(do_not_specialize=["programs"])
def merge(rows, programs, row):
    """Each program combines a few columns of `rows`."""
    columns = tl.program_id(0) * MERGED_COLUMNS + tl.arange(0, MERGED_COLUMNS)
    places = tl.arange(0, MAX_PROGRAMS)[None, :]
    inside = (columns[:, None] < ROW_SIZE) & (places < programs)
    values = tl.load(rows + columns[:, None] * programs + places, inside, other=0.0)
    largest = tl.max(tl.where(inside, values, -INFINITY), 1)
    merged = tl.where(columns < COUNTS, largest, tl.sum(values, 1))
    tl.store(row + columns, merged, columns < ROW_SIZE)


@triton.jit
def _offsets(positions, inner_sizes, strides):
    """Where row-major positions are in memory. `inner_sizes` leaves out the first dimension."""
    offsets = positions * 0
    for dimension in tl.static_range(len(strides) - 1, 0, -1):
        offsets += positions % inner_sizes[dimension - 1] * strides[dimension]
        positions = positions // inner_sizes[dimension - 1]
    return offsets + positions * strides[0]


@triton.jit
def _block_keys(blocks):
    """As `scramble(blocks) | 1` in `totals.py`."""
    numbers = (blocks + 1).to(tl.uint64) * FACTOR_0
    numbers = (numbers ^ numbers >> 32) * FACTOR_1
    numbers = (numbers ^ numbers >> 32) * FACTOR_2
    return (numbers ^ numbers >> 32) | 1
