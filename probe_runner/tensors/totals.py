"""The sums that every kernel computes, and how they become a summary.

Stored runs are compared by hash and sketch, so these definitions never change. The element at
row-major position `i` is in block `b = i // SLOTS`, at slot `j = i % SLOTS`, and
`key = scramble(b) | 1`.

    hash    the sum of `key * bits * KEYS[j]` modulo 2**64, where `bits` are the value's as a
            float32. A wider type has 64 bits: `low * KEYS[2 j] + high * KEYS[2 j + 1]`.
    sketch  each finite value, times `SIGNS[(key >> SIGN_SHIFT) + j]`, is added to the sum
            number `(j + j // 64) % 64`.

With keys that are as good as random, any change of values or of their order alters the hash but
for a chance near 2**-31. Sums can be taken in any order, so a device can compute them. A zero adds
nothing to any of them, so a sparse tensor needs only its stored values.
"""

import math
import sys
from typing import Any

import numpy as np

from probe_runner.tensors.summary import Summary

SKETCH_SIZE = 64
# 32 * 37: whole vectors, yet one wrong column of a matrix spreads over many of the sketch's sums.
SLOTS = 1184
SIGN_SHIFT = 53
FACTORS = (0x61C8864680B583EB, 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D)
# Every NaN is hashed as one of these.
NAN_WORD = 0x7FC00000
NAN_BITS = 0x7FF8000000000000

_LARGEST = sys.float_info.max

# num_nan, num_inf, num_neg_inf, num_zero, min, max, scale, sum / scale, sum of squares / scale**2,
# and the hash. The scale keeps the squares of float64 values in range.
Totals = tuple[Any, ...]

# A device gives the sums of a piece as a row of float64. Its parts start at these columns:
#   0       -min, max and the scale, of which the largest counts when rows are merged
#   COUNTS  the numbers of NaN, of +Inf, of -Inf, and of values other than zero
#   MOMENTS the sum and the sum of squares, scaled as in `Totals`
#   HASH    the hash's high and low half
#   SKETCH  the sketch's sums, divided by the scale
SCALE, COUNTS, MOMENTS, HASH, SKETCH = 2, 3, 7, 9, 11
ROW_SIZE = SKETCH + SKETCH_SIZE
SMALLEST_SCALE = 2.0**-1022


def scramble(numbers: Any) -> Any:
    """Mix int64 values, with wrap-around. One text serves NumPy, torch and numba."""
    numbers = numbers + 1
    for factor in FACTORS:
        numbers = numbers * factor
        numbers = numbers ^ (numbers >> 32 & 0xFFFFFFFF)
    return numbers


def _tables() -> tuple[np.ndarray, np.ndarray]:
    random = scramble(-2 - np.arange(2 * SLOTS, dtype=np.int64))
    half = np.where(random[: 2 ** (63 - SIGN_SHIFT)] < 0, -1, 1)
    # Each run of signs has its opposite, so that blocks with equal values add up to no bias.
    signs = np.resize(np.concatenate([half, -half]), 2 * len(half) + SLOTS)
    return (random | 1).astype(np.uint32), signs.astype(np.float32)


KEYS, SIGNS = _tables()


def merge_rows(rows: list[np.ndarray], numel: int, add_zero: bool) -> tuple[Totals, bytes]:
    """A tensor's totals and sketch. With `add_zero`, it has zeros that are in none of the rows."""
    if add_zero or not rows:
        rows = [*rows, np.zeros(ROW_SIZE)]
        rows[-1][SCALE] = SMALLEST_SCALE
    with np.errstate(all="ignore"):  # The user may have asked NumPy to raise on an underflow.
        row = rows[0] if len(rows) == 1 else _merged(np.array(rows))
        minus_low, high, scale, *counts, total, squares = row[:HASH].tolist()
        sketch = (row[SKETCH:] / (math.sqrt(squares) or 1)).astype(np.float32).tobytes()
    nans, pos_infs, neg_infs, nonzero = map(int, counts)
    hashed = sum((int(each[HASH]) << 32) + int(each[HASH + 1]) for each in rows)
    counted = nans, pos_infs + neg_infs, neg_infs, numel - nonzero
    return (*counted, 0.0 - minus_low, high, scale, total, squares, hashed), sketch


def _merged(table: np.ndarray) -> np.ndarray:
    shares = table[:, SCALE, None] / table[:, SCALE].max()
    table[:, MOMENTS:HASH] *= shares ** [1, 2]
    table[:, SKETCH:] *= shares
    return np.concatenate([table[:, :COUNTS].max(0), table[:, COUNTS:].sum(0)])


def to_summary(
    device: str, dtype: str, shape: tuple[int, ...], numel: int, totals: Totals, sketch: bytes
) -> Summary:
    nans, infs, neg_infs, zeros, low, high, scale, total, squares, hashed = totals
    if finite := numel - nans - infs:
        mean = total / finite * scale
        norm = min(math.sqrt(squares) * scale, _LARGEST)
    else:
        low = high = mean = norm = None
    digest = f"{(hashed + numel * FACTORS[0]) % 2**64:016x}"
    return Summary(
        device, dtype, shape, numel, nans, infs, neg_infs, zeros,
        low, high, mean, norm, digest, sketch,
    )  # fmt: skip
