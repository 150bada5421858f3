"""Summarizes tensors on their own device, which nothing waits for until `finish`.

The Triton kernel needs two launches for a summary, and torch's ops dozens. So for torch's ops,
tensors are first copied into a batch, with one launch each, and those dozens serve the whole batch.
Call everything inside `unobserved()`.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from probe_runner.ops.dtypes import dtype_info
from probe_runner.tensors.gpu import fused_kernel
from probe_runner.tensors.pieces import piece_size, pieces, views, with_float64
from probe_runner.tensors.summary import Summary
from probe_runner.tensors.torch_kernel import (
    Run,
    blocks_in,
    reduce_piece,
    reduce_runs,
    working_dtype,
)
from probe_runner.tensors.totals import SLOTS, merge_rows, to_summary

Tensor = torch.Tensor


@dataclass(eq=False)
class Rows:
    """Rows of sums, from the moment they are asked for until they have reached the host.

    They are computed and copied on the stream on which their tensors were read, so they need no
    event to order them.
    """

    stream: torch.Stream | None
    on_device: Tensor | None = None
    on_host: np.ndarray | None = None

    def computed(self) -> Tensor:
        assert self.on_device is not None
        return self.on_device


@dataclass(eq=False)
class Batch(Rows):
    """Copies of several pieces, which are reduced together. Each gets one row."""

    memory: Tensor | None = None
    runs: list[Run] = field(default_factory=list)
    used: int = 0

    def add(self, view: Tensor, start: int) -> int | None:
        """Copy the piece that begins at position `start`. Return its row, or None if full."""
        end = self.used + blocks_in(start, view.numel()) * SLOTS
        if self.memory is None or end > len(self.memory):
            return None
        self.memory.narrow(0, self.used + start % SLOTS, view.numel()).view(view.shape).copy_(view)
        self.runs.append((start, view.numel()))
        self.used = end
        return len(self.runs) - 1

    def computed(self) -> Tensor:
        if self.memory is not None:
            self.on_device = reduce_runs(with_float64(self.memory[: self.used]), self.runs)
            self.memory = None
        return super().computed()


@dataclass(eq=False)
class PendingSummary:
    """A tensor whose sums may still be on its device, as one row for each piece."""

    device: str
    dtype: str
    shape: tuple[int, ...]
    has_implicit_zeros: bool
    rows: list[tuple[Rows, int]]
    result: Summary | None = None  # Once it is finished.

    def _replace(self, shape: tuple[int, ...]) -> "PendingSummary":
        """The same values in another shape. It has the name of `Summary`'s method for that."""
        return replace(self, shape=shape, result=None)


class DeviceReader:
    """Holds the batches that are being filled: one for each stream and dtype."""

    def __init__(self, note: Callable[[str], None] | None = None) -> None:
        self._note = note or logging.getLogger("probe_runner").warning
        self._batches: dict[tuple[torch.device, torch.Stream | None, torch.dtype], Batch] = {}
        # A device that has room for the largest tensor so far can spare a batch of its pieces.
        self._piece_size = 0

    def begin(self, tensor: Tensor, fused: bool = True) -> PendingSummary:
        """Take a strided or sparse tensor."""
        stream = _current_stream(tensor.device)
        sparse = tensor.layout is not torch.strided
        values, positions = _stored(tensor) if sparse else (tensor, None)
        if sparse or tensor.is_complex() or tensor.is_cpu:
            rows = [(Rows(stream, each), 0) for each in _reduced(values, positions)]
        elif fused and (row := self._fused(tensor)) is not None:
            rows = [(Rows(stream, row), 0)]
        else:
            rows = list(self._batched(tensor, stream))
        name, shape = dtype_info(tensor.dtype).name, tuple(tensor.shape)
        has_zeros = values.numel() < tensor.numel()
        return PendingSummary(str(tensor.device), name, shape, has_zeros, rows)

    def close_batches(self) -> None:
        """Reduce what has been copied, and so free the copies."""
        while self._batches:
            _, batch = self._batches.popitem()
            with batch.stream or contextlib.nullcontext():
                batch.computed()

    def _fused(self, tensor: Tensor) -> Tensor | None:
        kernel = fused_kernel(tensor.device)
        if kernel is None or kernel.failure:
            return None
        row = kernel.reduce(tensor)
        if kernel.failure:
            self._note(kernel.failure)
        return row

    def _batched(self, tensor: Tensor, stream: torch.Stream | None) -> Iterator[tuple[Rows, int]]:
        self._piece_size = max(self._piece_size, piece_size(tensor))
        dtype = working_dtype(tensor.dtype)
        key, start = (tensor.device, stream, dtype), 0
        for view in views(tensor, self._piece_size):
            batch = self._batches.get(key)
            while batch is None or (row := batch.add(view, start)) is None:
                if batch is not None and batch.memory is not None:
                    batch.computed()
                batch = self._batches[key] = self._new_batch(*key)
            yield batch, row
            start += view.numel()

    def _new_batch(
        self, device: torch.device, stream: torch.Stream | None, dtype: torch.dtype
    ) -> Batch:
        # A tensor that is made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            size = self._piece_size + 2 * SLOTS  # A piece may begin and end inside a block.
            return Batch(stream, memory=torch.empty(size, dtype=dtype, device=device))


def finish(pending: Sequence[PendingSummary]) -> list[Summary]:
    """Copy the sums to the host, once for each stream."""
    by_stream: dict[torch.Stream | None, dict[Rows, None]] = {}
    for rows, _ in (row for each in pending for row in each.rows):
        if rows.on_host is None:
            by_stream.setdefault(rows.stream, {})[rows] = None
    for stream, waiting in by_stream.items():
        with stream or contextlib.nullcontext():
            arrays = fetch([rows.computed() for rows in waiting])
        for rows, array in zip(waiting, arrays, strict=True):
            rows.on_host, rows.on_device = array, None
    return [_summary(each) for each in pending]


def fetch(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """The tensors as arrays, with one wait for each device. NumPy must know their dtypes."""
    on_host = list(tensors)
    for device in {each.device for each in tensors if not each.is_cpu}:
        # With the widest dtypes first, every tensor's bytes stay aligned.
        places = [place for place, each in enumerate(tensors) if each.device == device]
        places.sort(key=lambda place: -tensors[place].element_size())
        flat = [tensors[place].reshape(-1).view(torch.uint8) for place in places]
        copies = torch.cat(flat).cpu().split([len(each) for each in flat])
        for place, copy in zip(places, copies, strict=True):
            on_host[place] = copy.view(tensors[place].dtype).view(tensors[place].shape)
    return [each.numpy() for each in on_host]


def _current_stream(device: torch.device) -> torch.Stream | None:
    accelerator = None if device.type == "cpu" else torch.accelerator.current_accelerator()
    is_accelerator = accelerator is not None and accelerator.type == device.type
    return torch.accelerator.current_stream(device) if is_accelerator else None


def _reduced(values: Tensor, positions: Tensor | None) -> Iterator[Tensor]:
    start = 0
    for piece in map(with_float64, pieces(values)):
        end = start + len(piece)
        where = start if positions is None else positions[start:end].to(piece.device)
        yield reduce_piece(piece, where)
        start = end


def _stored(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's values, with repeated indices added up, and their row-major positions."""
    merged = sparse.to_sparse_coo().coalesce()
    indices, values = merged.indices(), merged.values()
    first = indices.new_zeros(len(values))
    for index, size in zip(indices, merged.shape, strict=False):
        first = first * size + index
    inner = math.prod(values.shape[1:])
    return values, (first[:, None] * inner + torch.arange(inner, device=first.device)).flatten()


def _summary(pending: PendingSummary) -> Summary:
    numel = math.prod(pending.shape)
    table = [rows.on_host[row] for rows, row in pending.rows if rows.on_host is not None]
    totals, sketch = merge_rows(table, numel, pending.has_implicit_zeros)
    return to_summary(pending.device, pending.dtype, pending.shape, numel, totals, sketch)
