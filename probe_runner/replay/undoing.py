"""Lets the user's code write as it likes in a replay, and takes those writes back afterwards."""

from typing import Any

import torch

from probe_runner.capture.modes import DispatchMode
from probe_runner.replay.isolation import memory_of, written_tensors
from probe_runner.tensors.access import readable, unobserved
from probe_runner.tensors.nested import tensors_in


class UndoableWrites(DispatchMode):
    """Copies a storage from before the replay just before a kernel first writes to it.

    A forward may update a momentum encoder or a memory bank, and copying every weight and buffer in
    advance would double the model's memory. With `alone`, it refuses collectives: one rank's would
    pair with another rank's next one.
    """

    def __init__(self, alone: bool) -> None:
        super().__init__()
        self._alone = alone
        self._own: set[int] = set()
        self._saved: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._alone and "c10d" in func.namespace:
            raise RuntimeError("it needs the other ranks, which went on")
        for tensor in written_tensors(func, args, kwargs):
            self._save(tensor)
        result = func(*args, **kwargs)
        given = set(map(memory_of, tensors_in((args, kwargs))))
        self._own.update(set(map(memory_of, tensors_in(result))) - given)
        return result

    def _save(self, tensor: torch.Tensor) -> None:
        with unobserved():
            values, memory = readable(tensor), memory_of(tensor)
            if values is tensor and memory not in self._own and memory not in self._saved:
                storage = tensor.untyped_storage()
                self._saved[memory] = storage, storage.clone()

    def undo(self) -> None:
        with unobserved():
            for storage, before in self._saved.values():
                if storage.nbytes() == before.nbytes():
                    storage.copy_(before)
