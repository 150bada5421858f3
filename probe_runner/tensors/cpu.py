"""Summarizes a CPU tensor with the numba kernel, where there is a numba that works."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from probe_runner.ops.dtypes import dtype_info
from probe_runner.progress import waiting
from probe_runner.tensors import recent
from probe_runner.tensors.access import unobserved
from probe_runner.tensors.pieces import merged_dimensions
from probe_runner.tensors.summary import Summary
from probe_runner.tensors.totals import SKETCH_SIZE, SLOTS, to_summary

_CONTIGUOUS = np.empty((0, 2), np.int64)
_NO_TABLE = np.empty(0, np.uint32)
_READ_DIRECTLY = (torch.float32, torch.bfloat16, torch.float64, torch.int32, torch.int64)


class Kernels(NamedTuple):
    scan: Any
    checksum: Any


class Encoding(NamedTuple):
    """`narrow` types are those that float32 holds exactly. `scan` explains the others."""

    name: str
    width: int
    table: np.ndarray
    floating: bool
    narrow: bool


def summarize_fused(tensor: torch.Tensor) -> Summary | None:
    """None if the kernel cannot read this strided tensor."""
    kernels = load_kernels() if tensor.is_cpu and not tensor.is_neg() else None
    if kernels is None or (encoding := _encoding(tensor.dtype)) is None:
        return None
    name, width, table, floating, narrow = encoding
    address, shape, numel = tensor.data_ptr(), tuple(tensor.shape), tensor.numel()
    layout = _CONTIGUOUS if tensor.is_contiguous() else _layout(shape, tensor.stride())
    if narrow:
        # The first block proposes a recent tensor, and the whole hash confirms it.
        key = name, numel, kernels.checksum(address, min(numel, SLOTS), layout, width, table)
        if known := recent.find(key):
            summary, hashed = known
            if numel <= SLOTS or hashed == kernels.checksum(address, numel, layout, width, table):
                return recent.reshaped(summary, shape)
    sketch = np.empty(SKETCH_SIZE, np.float32)
    totals = kernels.scan(address, numel, layout, width, table, floating, sketch)
    summary = to_summary("cpu", name, shape, numel, totals, sketch.tobytes())
    if narrow:
        recent.keep(key, summary, totals[-1])
    return summary


@cache
def load_kernels() -> Kernels | None:
    """None if numba is missing, broken or switched off.

    numba caches beside the source, else in the user's cache folder. If neither can be written,
    or the cache is damaged, the second attempt compiles without one.
    """
    for use_cache in (True, False):
        with contextlib.suppress(Exception), _quietly(), waiting("compiling a kernel, only once"):
            from probe_runner.tensors.cpu_kernel import compile_kernels

            compiled = compile_kernels(use_cache)
            # A direct call spares numba's look at the arguments' types, which is half of its cost.
            return Kernels(*(each.get_overload(each.signatures[0]) for each in compiled))
    return None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keep the compiler out of the user's debug log, and their warning filters as they were."""
    logger = logging.getLogger("numba")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


@cache
def _encoding(dtype: torch.dtype) -> Encoding | None:
    if dtype.is_complex or (dtype.itemsize > 2 and dtype not in _READ_DIRECTLY):
        return None
    table = _NO_TABLE if dtype in _READ_DIRECTLY else _words_by_pattern(dtype)
    name, narrow = dtype_info(dtype).name, dtype.itemsize < 4 or dtype is torch.float32
    return Encoding(name, dtype.itemsize, table, dtype.is_floating_point, narrow)


def _words_by_pattern(dtype: torch.dtype) -> np.ndarray:
    """torch decodes every bit pattern once, so the kernel need not know any small format."""
    patterns = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    with unobserved():
        return np.from_dlpack(torch.from_numpy(patterns).view(dtype).float()).view(np.uint32).copy()


@lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    return np.array(merged_dimensions(shape, strides), np.int64).reshape(-1, 2)
