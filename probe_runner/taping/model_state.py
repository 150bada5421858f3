"""A model's small state at a call: what its forward may read and change, besides its weights."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from probe_runner.replay.rng import generators_among
from probe_runner.tensors.access import unobserved, write_count

MAX_BUFFER_BYTES = 1 << 20

_as_built = WeakIdKeyDictionary()


class _AsBuilt(NamedTuple):
    """What a model's modules held at its first call. Searching them at each call costs too much.

    `marks` are by the module's id, and `generators` are a module's place and an attribute's name.
    """

    marks: dict[int, dict[str, Any]]
    generators: list[tuple[int, str]]


class ModelState:
    """The attributes of each module, and with `buffers` the values of the small buffers too.

    Without `buffers`, it is a later call of the model in one step. A replay then leaves the
    tensors as its own earlier call left them, and puts back only flags and numbers.
    """

    def __init__(self, model: nn.Module, buffers: bool) -> None:
        self.model = model
        self.is_first = buffers
        self.attributes = [(each, vars(each).copy()) for each in all_modules(model)]
        # A TorchScript module's table is no dict. It can only be listed, and assigned to.
        tables = [each._buffers for each, _ in self.attributes]
        self._tables = [(each, dict(each.items()) if each else {}) for each in tables]
        self.buffers = (
            [b for _, t in self._tables for b in t.values() if _is_small(b)] if buffers else []
        )
        self.values = _copies(self.buffers) if self.buffers else []
        self._built = _as_built.get(model) or _as_built.setdefault(model, self._as_built_now())

    def _as_built_now(self) -> _AsBuilt:
        generators = [
            (place, name)
            for place, (_, saved) in enumerate(self.attributes)
            for name, value in saved.items()
            if type(value) is torch.Generator
        ]
        pairs = zip(self.attributes, self._tables, strict=True)
        marks = {id(each): _marks(saved | table) for (each, saved), (_, table) in pairs}
        return _AsBuilt(marks, generators)

    def restore(self) -> None:
        for module, saved in self.attributes:
            if self.is_first:
                _replace(vars(module), saved)
            else:
                vars(module).update(plain_values(saved))
        for table, saved in self._tables if self.is_first else ():
            _replace(table, saved)
        # Autograd must not see these writes: a graph of the script's may have saved the buffer.
        with unobserved():
            for buffer, value in zip(self.buffers, self.values, strict=True):
                # torch lets nobody write to an expanded buffer.
                if buffer.shape == value.shape and 0 not in buffer.stride():
                    buffer.data.copy_(value)

    def generators(self) -> list[torch.Generator]:
        places = (each for each in self._built.generators if each[0] < len(self.attributes))
        return generators_among(self.attributes[place][1].get(name) for place, name in places)

    def buffers_now_and_then(self) -> list[tuple[torch.Tensor, torch.Tensor | None, Hashable]]:
        values = dict(zip(map(id, self.buffers), self.values, strict=True))
        return [
            (buffer, values.get(id(saved.get(name))), (id(table), name))
            for table, saved in self._tables
            for name, buffer in table.items()
            if _is_small(buffer)
        ]

    def changes(self) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
        """For a capsule: each module's mode and lasting buffers, and what the run has changed.

        What a module was built with is left out, so that a fix in its `__init__` takes effect.
        """
        values = dict(zip(map(id, self.buffers), self.values, strict=True))
        for (module, saved), (_, table) in zip(self.attributes, self._tables, strict=True):
            state = saved | table
            built = self._built.marks.get(id(module), {})
            changed = {key for key, mark in _marks(state).items() if built.get(key) != mark}
            changed |= {"training", *table.keys() - module._non_persistent_buffers_set}
            found = {key: each for key, each in state.items() if key in changed}
            found = found if self.is_first else plain_values(found)
            yield module, {key: values.get(id(each), each) for key, each in found.items()}


class StoredState:
    """A `ModelState` as a capsule holds it."""

    def __init__(self, model: nn.Module, changes: list[tuple[nn.Module, dict[str, Any]]]) -> None:
        self.model = model
        self._changes = changes

    def restore(self) -> None:
        for module, changes in self._changes:
            for name, value in changes.items():
                table = module._buffers if name in module._buffers else vars(module)
                if isinstance(value, torch.Tensor):
                    # The fix under test may be another dtype for the model.
                    dtype = getattr(getattr(module, name, None), "dtype", None)
                    value = value.to(dtype, copy=True)
                table[name] = value


def _marks(named: dict[str, Any]) -> dict[str, Any]:
    """Values that differ once an attribute or a buffer has been changed. They hold no tensor."""
    tensors = {key: each for key, each in named.items() if type(each) is torch.Tensor}
    return plain_values(named) | {k: (id(each), write_count(each)) for k, each in tensors.items()}


def all_modules(model: nn.Module) -> list[nn.Module]:
    """A shared module may be listed twice. This is several times faster than `modules()`."""
    found = [model]
    for module in found:
        if module._modules:
            found += [each for each in module._modules.values() if each is not None]
        if len(found) > 100_000:  # A module may hold its own parent.
            return list(model.modules())
    return found


def _copies(buffers: list[torch.Tensor]) -> list[torch.Tensor]:
    with unobserved():
        return [each.clone() for each in buffers]


def _is_small(buffer: Any) -> TypeGuard[torch.Tensor]:
    is_plain = type(buffer) is torch.Tensor and buffer.layout is torch.strided
    return is_plain and buffer.nbytes <= MAX_BUFFER_BYTES


def plain_values(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in attributes.items() if type(each) in (bool, int, float)}


def _replace(table: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in set(table.keys()) - saved.keys():
        del table[key]
    for key, value in saved.items():
        table[key] = value
