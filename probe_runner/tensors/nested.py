"""Walks nested arguments and results: lists, tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

Slots = list[tuple[str, torch.Tensor]]

# Anything deeper counts as a leaf, so that a list that holds itself ends the walk.
MAX_NESTING = 8

_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.Size})


def slots(prefix: str, value: Any, depth: int = 0) -> Slots:
    """The tensors inside a container, each with a name like `input.0.1`."""
    found = []
    # A call's arguments are a tuple, and every call of the script comes through here.
    for key, item in enumerate(value) if type(value) is tuple else _items(value) or ():
        if isinstance(item, torch.Tensor):
            found.append((f"{prefix}.{key}", item))
        elif type(item) not in _PLAIN and depth < MAX_NESTING:
            found += slots(f"{prefix}.{key}", item, depth + 1)
    return found


def leaves(value: Any, prefix: str = "", depth: int = 0) -> list[tuple[str, Any]]:
    """Everything in `value` that is no container, with its name. A lone leaf is named `prefix`."""
    items = _items(value) if depth <= MAX_NESTING else None
    if items is None:
        return [(prefix, value)]
    return [leaf for key, item in items for leaf in leaves(item, f"{prefix}.{key}", depth + 1)]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [value] if isinstance(value, torch.Tensor) else [each for _, each in slots("", value)]


def map_leaves(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy of the containers, with `change` applied to each leaf. `value` stays as it is."""
    kind = type(value)
    if kind in _PLAIN or depth > MAX_NESTING:
        return change(value)
    if kind is tuple or kind is list:  # The usual case, without the cost of keys.
        return kind([map_leaves(item, change, depth + 1) for item in value])
    items = _items(value)
    if items is None:
        return change(value)
    return _rebuilt(value, {key: map_leaves(item, change, depth + 1) for key, item in items})


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's keys and items, or None for a leaf."""
    if isinstance(value, list | tuple):
        return None if type(value) is torch.Size else enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(type(value)):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    return None


def _rebuilt(container: Any, items: dict[Any, Any]) -> Any:
    kind = type(container)
    if kind is dict:
        return items
    if isinstance(container, tuple):
        # `_make` skips the checks in a named tuple's `__new__`, such as PackedSequence's.
        return getattr(kind, "_make", kind)(list(items.values()))
    if isinstance(container, list | dict | UserDict):
        container = copy.copy(container)
        for key, item in items.items():
            container[key] = item
        return container
    if isinstance(container, Mapping):
        return items  # A copy of any other mapping may share its contents with the user's.
    container = copy.copy(container)
    for key, item in items.items():
        object.__setattr__(container, key, item)  # The dataclass may be frozen.
    return container
