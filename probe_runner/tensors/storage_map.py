"""Keeps a value for each block of tensor memory, for as long as that memory lives."""

from typing import Generic, TypeVar
from weakref import ref

import torch

from probe_runner.tensors.access import write_count

T = TypeVar("T")


class StorageMap(Generic[T]):
    """All views of a tensor share one entry. Give it tensors as `readable` returns them.

    The key is the storage and not its address, since a new tensor may get a freed one's address.
    """

    def __init__(self) -> None:
        # A WeakKeyDictionary runs Python code at each use and each death, which every kernel pays.
        self._entries: dict[ref[torch.UntypedStorage], tuple[T, int | None]] = {}
        self._on_death = self._entries.pop

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return ref(tensor.untyped_storage()) in self._entries

    def __setitem__(self, tensor: torch.Tensor, value: T) -> None:
        self._entries[ref(tensor.untyped_storage(), self._on_death)] = value, write_count(tensor)

    def get(self, tensor: torch.Tensor) -> T | None:
        entry = self._entries.get(ref(tensor.untyped_storage()))
        return None if entry is None else entry[0]

    def get_if_unchanged(self, tensor: torch.Tensor) -> T | None:
        """None also if torch has written to the tensor since the value was set, or cannot tell.

        torch does not count a write through `.data`, NumPy, a collective or a raw pointer.
        """
        value, writes = self._entries.get(ref(tensor.untyped_storage()), (None, None))
        return value if writes is not None and writes == write_count(tensor) else None

    def pop(self, tensor: torch.Tensor) -> T | None:
        return self._entries.pop(ref(tensor.untyped_storage()), (None, None))[0]

    def values(self) -> list[T]:
        return [value for value, _ in list(self._entries.values())]

    def clear(self) -> None:
        self._entries.clear()
