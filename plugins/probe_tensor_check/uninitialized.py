"""Follows memory from `torch.empty` until it is written, so that its garbage is never judged."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from probe_runner.observing import (
    Call,
    Session,
    StorageMap,
    readable,
    summarize,
    unobserved,
    write_count,
)
from probe_runner.plugin import parse_slot
from probe_tensor_check.records import CallRecord, Operand

# Writes to chosen elements, with the position of the argument that holds the new values.
_INDEXED = {
    "__setitem__": 2, "index_put_": 2, "masked_fill_": 2, "masked_scatter_": 2, "put_": 2,
    "index_copy_": 3, "index_fill_": 3, "scatter_": 3, "fill_diagonal_": 1,
}  # fmt: skip


@dataclass
class _Memory:
    """`pending` marks the elements not yet written, and is None while that is all of them.

    On a device, `contents` is a begun summary of the memory. Comparing it with a later one would
    need a wait, so such pairs are kept as `questions` until the step's summaries are read. A copy
    inherits those of its source.
    """

    fingerprint: object
    contents: Any
    pending: torch.Tensor | None = None
    questions: Sequence[tuple[Any, Any]] = ()


class UninitializedMemory:
    """When in doubt, memory counts as written: a false alarm is better than a hidden NaN."""

    def __init__(self, session: Session) -> None:
        self._summarize = session.readings.summary
        self._memories: StorageMap[_Memory] = StorageMap()
        self.in_use = False

    def touches(self, values: torch.Tensor) -> bool:
        """Whether some element of this tensor has never been written."""
        memory = self._memories.get(values)
        if memory is None or not values.numel():
            return False
        if memory.fingerprint != _fingerprint(values):  # A write that was filtered out, or hidden.
            self._memories.pop(values)
            return False
        with _marking():
            return memory.pending is None or bool(_marks(memory, values).any())
        return False

    def open_questions(self, values: torch.Tensor) -> list[tuple[Any, Any]]:
        """Pairs of begun summaries. If two differ, the memory was written after all."""
        memory = self._memories.get(values)
        if memory is None:
            return []
        own = [] if values.is_cpu else [(memory.contents, self._summarize(_whole(values)))]
        return [*memory.questions, *own]

    def _as_it_is(self, values: torch.Tensor) -> _Memory:
        contents = None if values.is_cpu else self._summarize(_whole(values))
        return _Memory(_fingerprint(values), contents)

    def before_custom(self, call: Call) -> None:
        """torch counts a custom kernel's write before it runs, which is not a hidden write."""
        for values in _plain(call.written) if call.kind == "kernel" else ():
            if (memory := self._memories.get(values)) is not None and not values.is_cpu:
                memory.fingerprint = _fingerprint(values)

    def update(self, call: Call, read_unwritten: bool) -> None:
        """Take note of what a finished call allocated and wrote."""
        if not (self.in_use or call.info.side_results or call.info.role == "allocate"):
            return
        for values in _unused_seeds(call):
            self._memories[values], self.in_use = self._as_it_is(values), True
        # A custom kernel's results are written, even with the values that the memory held before.
        for values in _plain(call.outputs) if call.custom and self.in_use else ():
            if call.kind != "module" and not (values.is_cpu or call.written):
                self._memories.pop(values)
        if not (read_unwritten or _allocates(call)) or call.kind == "module":
            return
        if call.collective:
            for values in _plain(call.inputs):
                self._memories.pop(values)
        for values in _plain(call.outputs) if call.func is not None else ():
            if _allocates(call):
                self._memories[values] = self._as_it_is(values)
            elif call.info.role == "copy":
                self._copy_marks(_plain(call.inputs)[0], values)
            elif _writes_values(call) or self._changed(values):
                self._mark_written(values, call)
        self.in_use = bool(self._memories)

    def _changed(self, values: torch.Tensor) -> bool:
        """Whether an op wrote without declaring it. The view that it returns counts as written."""
        memory = self._memories.get(values)
        return memory is not None and memory.fingerprint != _fingerprint(values)

    def _copy_marks(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        old = self._memories.get(source)
        if old is None or copy in self._memories or not self.touches(source):
            return
        new = self._as_it_is(copy)
        new.questions = self.open_questions(source)
        with _marking():
            if old.pending is not None:
                _marks(new, copy).copy_(_marks(old, source).reshape(copy.shape))
            self._memories[copy] = new

    def _mark_written(self, values: torch.Tensor, call: Call) -> None:
        storage = values.untyped_storage()
        memory = self._memories.pop(values)
        if memory is None or (call.op not in _INDEXED and values.nbytes >= storage.nbytes()):
            return
        with _marking():
            _repeat_write(call, _marks(memory, values))
            if memory.pending is not None and memory.pending.any():
                new = self._memories[values] = self._as_it_is(values)
                new.pending, new.questions = memory.pending, memory.questions


class PaddedBuffers:
    """Buffers for a collective that were joined from values and unwritten padding, as in ZeRO 3.

    Which of its values a rank receives as padding is unknown. So a buffer is not judged while it is
    only scaled, sent and cut up. A NaN in the real values is found when they are used.
    """

    def __init__(self) -> None:
        self._buffers: StorageMap[bool] = StorageMap()

    def end_step(self) -> None:
        self._buffers.clear()

    def flag(self, call: Call, inputs: list[Operand], outputs: list[Operand]) -> None:
        if call.info.name in ("cat", "stack") and any(each.uninitialized for each in inputs):
            padded = _plain(call.outputs)
        elif not self._buffers or not (call.collective or call.written or only_views(call)):
            return
        else:
            is_sent = call.collective and any(x in self._buffers for x in _plain(call.inputs))
            padded = _plain(call.inputs) if is_sent else []
        for values in padded:
            self._buffers[values] = True
        tensors = dict([*call.inputs, *call.outputs])
        for operand in inputs + outputs:
            if (memory := readable(tensors[operand.slot])) is not None and memory in self._buffers:
                operand.uninitialized, operand.unless_changed = True, ()


def flag_overwritten(call: Call, inputs: list[Operand]) -> None:
    """Flag the inputs that a call overwrites unread: their allocation may have gone unseen."""
    if call.info.role == "fill" and call.func is not None:
        ignored: tuple[str, ...] = ("0", "tensor")  # nn.init passes its tensor by keyword.
    elif "out" in call.kwargs and call.kind != "module":
        ignored = ("out",)
    else:
        return
    for operand in inputs:
        if parse_slot(operand.slot).key.partition(".")[0] in ignored:
            operand.uninitialized, operand.unless_changed = True, ()


def flag_views_of_overwritten(records: list[CallRecord]) -> None:
    """Flag the calls that, just before such a write, only reshaped its destination.

    FSDP does so with memory that it allocates by resizing a storage, which no level can see.
    """
    ignored: set[str] = set()
    for record in reversed(records):
        if only_views(record.call):
            for operand in record.inputs + record.outputs if ignored else ():
                operand.uninitialized |= operand.summary.hash in ignored
        else:
            ignored = {each.summary.hash for each in record.inputs if each.uninitialized}


def only_views(call: Call) -> bool:
    return call.info.role == "view" or call.info.name in ("reshape", "flatten")


def _allocates(call: Call) -> bool:
    return call.info.role == "allocate" and not call.info.in_place  # `resize_` keeps old values.


def _unused_seeds(call: Call) -> list[torch.Tensor]:
    """An attention kernel returns its generator's state, and writes that only with dropout."""
    if not (call.info.side_results and call.info.contracts and call.kind == "kernel"):
        return []
    return [each for each in _plain(call.outputs) if not each.is_floating_point()]


def _writes_values(call: Call) -> bool:
    """Ops such as `t_`, `resize_` and `share_memory_` are in place, and yet write no value."""
    return bool(call.written) and call.info.role not in ("view", "allocate", "manage")


def _plain(slots: Sequence[tuple[str, torch.Tensor]]) -> list[torch.Tensor]:
    return [values for _, tensor in slots if (values := readable(tensor)) is not None]


def _fingerprint(values: torch.Tensor) -> object:
    if values.is_cpu:
        return summarize(_whole(values)).hash
    return values.untyped_storage().data_ptr(), write_count(values)


def _whole(values: torch.Tensor) -> torch.Tensor:
    with unobserved():
        return values.as_strided([values.untyped_storage().nbytes() // values.itemsize], [1], 0)


def _marks(memory: _Memory, values: torch.Tensor) -> torch.Tensor:
    """The part of `pending` that belongs to this view of the memory."""
    size = values.untyped_storage().nbytes() // values.itemsize
    if memory.pending is None:
        memory.pending = values.new_ones(size, dtype=torch.bool)
    return memory.pending.view(size).as_strided(
        values.shape, values.stride(), values.storage_offset()
    )


def _repeat_write(call: Call, marks: torch.Tensor) -> None:
    if call.op not in _INDEXED:
        marks.fill_(False)
        return
    args = [marks, *call.args[1:]]
    new = args[_INDEXED[call.op]]
    blank = marks.new_zeros(new.shape) if isinstance(new, torch.Tensor) else False
    getattr(torch.Tensor, call.op)(*args[: _INDEXED[call.op]], blank)


@contextlib.contextmanager
def _marking() -> Iterator[None]:
    """Give up where marks cannot follow, such as a view in another dtype or a DTensor index."""
    with unobserved(), contextlib.suppress(RuntimeError, TypeError, IndexError):
        yield
