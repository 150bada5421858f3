"""The fused pass, for numba to compile. `totals.py` defines what it computes.

A tensor is read once, in blocks that stay in the first cache while three short loops go over them.
LLVM vectorizes a loop by its widest type, and numba widens integer arithmetic to 64 bits: hence
separate loops, and the casts back to 32 bits.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.extending import intrinsic, register_jitable
from numpy import float32, float64, int32, int64, uint32, uint64

from probe_runner.tensors.totals import (
    KEYS,
    NAN_BITS,
    NAN_WORD,
    SIGN_SHIFT,
    SIGNS,
    SKETCH_SIZE,
    SLOTS,
    scramble,
)

Array = Any

SIGN = 0x80000000
INFINITY = 0x7F800000
NO_WORD = 0xFFFFFFFF
# The sketch is summed in float32, which is twice as quick, while a block's squares stay below
# this. Those sums move to float64 every few blocks, before their rounding can grow.
SAFE_SQUARES = 2.0**200
QUICK_BLOCKS = 32
CACHE_LINE = 64

# Inlining lets numba drop the reference counting of arrays, which costs as much as a short loop.
helper = register_jitable(error_model="numpy", forceinline=True)
summing_helper = register_jitable(fastmath={"reassoc", "contract"}, forceinline=True)
register_jitable(scramble)


def compile_kernels(cache: bool) -> tuple[Any, Any]:
    number = types.int64
    source = (number, number, types.int64[:, ::1], number, types.uint32[::1])
    return (
        njit([(*source, types.boolean, types.float32[::1])], cache=cache)(scan),
        njit([source], cache=cache)(checksum),
    )


def scan(
    address: int, numel: int, layout: Array, width: int, table: Array, floating: bool, sketch: Array
) -> tuple[Any, ...]:
    """Fill `sketch` and return the totals of the `width`-byte elements at `address`.

    `layout` has a (size, stride) row per dimension, or none for a contiguous tensor. `table` gives
    the float32 word for each bit pattern of a 1- or 2-byte type, and is empty for bfloat16.
    """
    slots = np.zeros(min(numel, SLOTS), np.float64)
    if width == 8 or (width == 4 and not floating):
        totals = _scan_wide(address, numel, layout, width, floating, slots)
    else:
        totals = _scan_narrow(address, numel, layout, width, table, slots)
    _fold(slots, totals[8], sketch)
    return totals


def checksum(address: int, numel: int, layout: Array, width: int, table: Array) -> int:
    """The hash alone, at a third of the cost, for the types that float32 holds. NaNs may differ."""
    scratch = np.empty(min(numel, SLOTS), np.uint32)
    hashed = 0
    for start in range(0, numel, SLOTS):
        words = _read_words(address, start, layout, width, table, scratch[: numel - start])
        hashed += _block_key(start) * _hash(words)
    return hashed


@helper
def _scan_narrow(
    address: int, numel: int, layout: Array, width: int, table: Array, slots: Array
) -> tuple[Any, ...]:
    """For the types that float32 holds exactly. Their squares cannot leave float64's range."""
    scratch, quick_slots = np.empty(len(slots), np.uint32), np.zeros(len(slots), np.float32)
    nans = infs = neg_infs = zeros = hashed = 0
    low, high, total, squares = np.inf, -np.inf, 0.0, 0.0
    for start in range(0, numel, SLOTS):
        words = _read_words(address, start, layout, width, table, scratch[: numel - start])
        key = _block_key(start)
        ahead = address + width * (start + SLOTS) if len(layout) == 0 else 0
        _request(ahead, width, 0)
        sums = _sums(words.view(np.float32))
        if sums[1] < SAFE_SQUARES:
            _request(ahead, width, 1)
            hashed += key * _hash(words)
            _request(ahead, width, 2)
            block = _survey(words, _signs(key), quick_slots)
        else:
            block_hash, bad, block = _set_aside_non_finite(words, scratch[: len(words)])
            sums = _sums(scratch[: len(words)].view(np.float32))
            _add_signed(scratch[: len(words)].view(np.float32), _signs(key), slots)
            hashed += key * block_hash
            nans, infs, neg_infs = nans + bad[0], infs + bad[1], neg_infs + bad[2]
        low, high, zeros = min(low, block[0]), max(high, block[1]), zeros + block[2]
        total, squares = total + sums[0], squares + sums[1]
        if (start // SLOTS + 1) % QUICK_BLOCKS == 0 or start + SLOTS >= numel:
            _move(quick_slots, slots)
    return nans, infs, neg_infs, zeros, low, high, 1.0, total, squares, hashed


@summing_helper
def _sums(values: Array) -> tuple[float, float]:
    total = squares = 0.0
    for j in range(len(values)):
        total += float64(values[j])
        squares += float64(values[j]) * float64(values[j])
    return total, squares


@helper
def _hash(words: Array) -> Any:
    total = uint64(0)
    for j in range(len(words)):
        total += uint64(words[j]) * uint64(KEYS[j])
    return int64(total)


@summing_helper
def _survey(words: Array, signs: Array, slots: Array) -> tuple[float, float, Any]:
    """Add finite words to the sketch, and give their minimum, maximum and count of zeros."""
    top, bottom, least, zeros = int32(-SIGN), uint32(0), uint32(NO_WORD), uint32(0)
    for j in range(len(words)):
        word = words[j]
        top, bottom, least = max(top, int32(word)), max(bottom, word), min(least, word)
        zeros = uint32(zeros + (uint32(word << 1) == 0))
        slots[j] += _as_float(word) * signs[j]
    return _extremes(top, bottom, least) + (int64(zeros),)


@helper
def _set_aside_non_finite(words: Array, finite: Array) -> tuple[Any, ...]:
    """Copy the words with zeros for NaN and Inf. Give the hash, those counts, and as `_survey`."""
    for j in range(len(words)):
        finite[j] = uint32(NAN_WORD) if uint32(words[j] & ~SIGN) > INFINITY else words[j]
    hashed = _hash(finite)
    top, bottom, least = int32(-SIGN), uint32(0), uint32(NO_WORD)
    nans = infs = neg_infs = zeros = uint32(0)
    for j in range(len(finite)):
        word = finite[j]
        magnitude = uint32(word & ~SIGN)
        bad = magnitude >= INFINITY
        nans = uint32(nans + (word == NAN_WORD))
        infs = uint32(infs + (magnitude == INFINITY))
        neg_infs = uint32(neg_infs + (word == SIGN + INFINITY))
        zeros = uint32(zeros + (magnitude == 0))
        finite[j] = uint32(0) if bad else word
        top = max(top, int32(-SIGN) if bad else int32(word))
        bottom = max(bottom, uint32(0) if bad else word)
        least = min(least, uint32(NO_WORD) if bad else word)
    return hashed, (nans, infs, neg_infs), _extremes(top, bottom, least) + (int64(zeros),)


@helper
def _extremes(top: Any, bottom: Any, least: Any) -> tuple[float, float]:
    """The floats' range, from the signed maximum, unsigned maximum and minimum of their words.

    Those are the largest positive float, the most negative one, and the one nearest to zero if
    all have one sign. Integers vectorize where floats would not, for fear of a NaN.
    """
    if least == NO_WORD:
        return np.inf, -np.inf
    low, high = bottom if bottom >= SIGN else least, uint32(top) if top >= 0 else least
    return float64(_as_float(low)), float64(_as_float(high))


@helper
def _scan_wide(
    address: int, numel: int, layout: Array, width: int, floating: bool, slots: Array
) -> tuple[Any, ...]:
    """For float64, int64 and int32. The scale grows with the largest value so far."""
    scratch, scaled = np.empty(len(slots), np.int64), np.empty(len(slots), np.float64)
    nans = infs = neg_infs = zeros = hashed = 0
    low, high, scale, total, squares = np.inf, -np.inf, 2.0**-1022, 0.0, 0.0
    for start in range(0, numel, SLOTS):
        bits, values = scratch[: numel - start], scaled[: numel - start]
        if width == 8:
            _gather(carray(_pointer(address), 1, np.int64), start, layout, bits)
        else:
            _gather(carray(_pointer(address), 1, np.int32), start, layout, bits)
        for j in range(len(bits)):
            value: Any = int64(bits[j]).view(float64) if floating else float64(bits[j])
            if math.isfinite(value):
                low, high, zeros = min(low, value), max(high, value), zeros + (value == 0)
            elif math.isnan(value):
                nans, bits[j], value = nans + 1, NAN_BITS, 0.0
            else:
                infs, neg_infs, value = infs + 1, neg_infs + (value < 0), 0.0
            values[j] = value
        largest = high if high > -low else -low
        if largest / 2 > scale:
            larger = math.ldexp(0.5, math.frexp(largest)[1])
            ratio, scale = scale / larger, larger
            total, squares = total * ratio, squares * ratio * ratio
            _multiply(slots, ratio)
        _multiply(values, 1 / scale)
        key, sums = _block_key(start), _sums(values)
        _add_signed(values, _signs(key), slots)
        hashed += key * _hash(bits.view(np.uint32))
        total, squares = total + sums[0], squares + sums[1]
    return nans, infs, neg_infs, zeros, low, high, scale, total, squares, hashed


@helper
def _read_words(
    address: int, start: int, layout: Array, width: int, table: Array, scratch: Array
) -> Array:
    """The float32 words from position `start`: the tensor's own memory, or else `scratch`."""
    if width == 4 and len(layout) == 0:
        return carray(_pointer(address + 4 * start), len(scratch), np.uint32)
    if width == 4:
        _gather(carray(_pointer(address), 1, np.uint32), start, layout, scratch)
    elif width == 2:
        _gather(carray(_pointer(address), 1, np.uint16), start, layout, scratch)
    else:
        _gather(carray(_pointer(address), 1, np.uint8), start, layout, scratch)
    if len(table):
        for j in range(len(scratch)):
            scratch[j] = table[scratch[j]]
    elif width == 2:
        for j in range(len(scratch)):
            scratch[j] <<= 16
    return scratch


@helper
def _gather(memory: Array, start: int, layout: Array, block: Array) -> None:
    """Copy elements in row-major order from position `start`. `memory` is only a base address."""
    done = 0
    while done < len(block):
        offset, run, stride, rows, row_stride = _locate(start + done, layout)
        for _ in range(rows):
            run = min(run, len(block) - done)
            if run == 0:
                break
            # Unsigned indices spare the check for negative ones, which would stop vectorization.
            if stride == 1:
                for j in range(run):
                    block[uint64(done + j)] = memory[uint64(offset + j)]
            else:
                for j in range(run):
                    block[uint64(done + j)] = memory[uint64(offset + j * stride)]
            done, offset = done + run, offset + row_stride


@helper
def _locate(position: int, layout: Array) -> tuple[int, int, int, int, int]:
    """An element's offset, then the size and stride of the two innermost loops that start there."""
    if len(layout) == 0:
        return position, SLOTS, 1, 1, 0
    size, stride = layout[-1, 0], layout[-1, 1]
    run, rows, row_stride = size - position % size, 1, 0
    if run == size and len(layout) > 1:
        rows, row_stride = layout[-2, 0] - position // size % layout[-2, 0], layout[-2, 1]
    offset = 0
    for dim in range(len(layout) - 1, -1, -1):
        offset += position % layout[dim, 0] * layout[dim, 1]
        position //= layout[dim, 0]
    return offset, run, stride, rows, row_stride


@helper
def _fold(slots: Array, squares: float, sketch: Array) -> None:
    sums = np.zeros(SKETCH_SIZE, np.float64)
    for slot in range(len(slots)):
        sums[(slot + slot // SKETCH_SIZE) % SKETCH_SIZE] += slots[slot]
    factor = 1 / math.sqrt(squares) if squares else 0.0
    for j in range(SKETCH_SIZE):
        sketch[j] = sums[j] * factor


@helper
def _add_signed(values: Array, signs: Array, slots: Array) -> None:
    for j in range(len(values)):
        slots[j] += values[j] * signs[j]


@helper
def _move(source: Array, target: Array) -> None:
    for j in range(len(source)):
        target[j] += source[j]
        source[j] = 0


@helper
def _multiply(values: Array, factor: float) -> None:
    for j in range(len(values)):
        values[j] *= factor


@helper
def _request(address: int, width: int, third: int) -> None:
    """Have a third of the next block fetched from memory while a loop works on this one."""
    size = SLOTS * width // 3 if address else 0
    for offset in range(third * size, (third + 1) * size, CACHE_LINE):
        _prefetch(address + offset)


@helper
def _block_key(start: int) -> int:
    return scramble(start // SLOTS) | 1


@helper
def _signs(key: int) -> Array:
    return SIGNS[uint64(key) >> uint64(SIGN_SHIFT) :]


@helper
def _as_float(word: Any) -> Any:
    return uint32(word).view(float32)


def _cast_to_pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


def _prefetch_for_reading(typing_context: Any, address: Any) -> Any:
    """Only a hint, which is harmless past the end of a tensor."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, flag = context.get_value_type(types.voidptr), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), flag(0), flag(2), flag(1)])
        return context.get_dummy_value()

    return types.void(types.int64), generate


_pointer: Any = intrinsic(_cast_to_pointer)
_prefetch: Any = intrinsic(_prefetch_for_reading)
