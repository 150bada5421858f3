"""The batches that DataLoaders yield, and which of them are trained on."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import DataLoader

from probe_runner.observing import (
    FunctionCall,
    Session,
    Site,
    leaves,
    readable,
    tensors_in,
    unobserved,
)


@dataclass(eq=False)
class Epoch:
    """One iteration over a DataLoader. It is `trained` once a backward ran between two batches."""

    loader: DataLoader[Any]
    site: Site
    step: int
    batches: int = 0
    trained: bool = False
    backwards: int = 0
    memos: dict[object, Any] = field(default_factory=dict)  # For each rule, what it keeps.


class Batches:
    """`sizes` has the number of samples in the latest batches, however they were drawn."""

    def __init__(self, session: Session, on_batch: Callable[[Epoch, Any], None]) -> None:
        self._session = session
        self._on_batch = on_batch
        self._epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()
        self._backwards = 0
        self._loaded: list[int] = []
        self._indexed: list[int] = []
        self._sequences: list[int] = []

    @property
    def sizes(self) -> set[int]:
        return set(self._sequences or self._loaded or self._indexed)

    def epoch_began(self, iterator: object, loader: DataLoader[Any]) -> None:
        # The loader may hold the iterator, which must not be kept alive from here.
        epoch = Epoch(weakref.proxy(loader), self._session.site(), self._session.step)
        self._epochs[iterator] = epoch
        if not loader.persistent_workers:
            epoch.loader = loader

    def batch_drawn(self, batch: Any, iterator: object) -> None:
        epoch = self._epochs.get(iterator)
        if epoch is None or not self._session.watching:
            return
        try:
            size = epoch.loader.batch_size
        except ReferenceError:
            return
        epoch.trained |= epoch.batches > 0 and epoch.backwards != self._backwards
        epoch.batches, epoch.backwards = epoch.batches + 1, self._backwards
        lengths = [each.shape[0] for each in tensors_in(batch) if each.dim() and not each.is_nested]
        # A collate function may put time first, and the last batch may be smaller.
        self._loaded = [size] if size else lengths[:1]
        self._on_batch(epoch, batch)

    def sequences_found(self, rows: int) -> None:
        """Labels that are the next tokens show which axis is time, and so which is the batch."""
        self._sequences = [rows]

    def backward_ran(self) -> None:
        self._backwards += 1

    def function_ran(self, call: FunctionCall) -> None:
        """Without a loader, `data[indices]` outside any module tells the batch size."""
        data, index = call.args[:2]
        index = index[0] if isinstance(index, tuple) and index else index
        is_draw = isinstance(index, Tensor) and index.dim() == 1 and index.dtype == torch.long
        if is_draw and call.module is None and not data.requires_grad:
            self._indexed = [len(index)]


def digest(value: Any) -> int | None:
    """A hash of the tensors, arrays, numbers and texts in a value. None if it has none."""
    parts = [_content(leaf) for _, leaf in leaves(value)]
    known = [part for part in parts if part is not None]
    return xxhash.xxh3_64_intdigest(repr(known).encode()) if known else None


def _content(leaf: Any) -> object:
    if isinstance(leaf, Tensor):
        rows = row_digests(leaf, whole=True)
        return rows and rows[0]
    if isinstance(leaf, np.ndarray) and leaf.dtype != object:
        return xxhash.xxh3_64_intdigest(leaf.tobytes())
    return leaf if isinstance(leaf, int | float | str | bytes) else None


def row_digests(tensor: Tensor, whole: bool = False) -> list[int] | None:
    """A hash of each row, or with `whole` one of all the values."""
    values = readable(tensor)
    if values is None or not values.numel():
        return None
    with unobserved():
        copy = values.to("cpu", memory_format=torch.contiguous_format, copy=True)
        rows = copy.view(1 if whole or not copy.dim() else len(copy), -1).view(torch.uint8).numpy()
    return [xxhash.xxh3_64_intdigest(row) for row in rows]
