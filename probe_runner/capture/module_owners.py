"""Knows which modules hold others, for models whose outermost module is never called."""

import gc
import itertools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from probe_runner.capture.graph_recording import is_tracing
from probe_runner.capture.patches import wrap


class ModuleOwners:
    def __init__(self) -> None:
        # By id, because a module may define equality and so have no hash.
        self._holders: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def install(self, undo: ExitStack) -> None:
        undo.callback(register_module_module_registration_hook(self.add).remove)
        undo.callback(register_module_parameter_registration_hook(self.add).remove)
        wrap(undo, nn.Module, "__setstate__", self._noting_copies)

    def add(self, holder: nn.Module, *_: object) -> None:
        if not is_tracing():
            self._holders[id(holder)] = holder

    def _noting_copies(self, original: Callable[..., None]) -> Callable[..., None]:
        def set_state(module: nn.Module, state: Any) -> None:
            original(module, state)
            self.add(module)

        return set_state

    def outermost(self) -> list[nn.Module]:
        """The models that no other module holds, in the order of their making."""
        everyone = list(self._holders.values())
        held = {id(child) for each in everyone for _, child in children(each)}
        return [each for each in everyone if id(each) not in held]

    def outermost_holder(self, module: nn.Module) -> nn.Module:
        # If several modules hold the same child, the one that was built first is its owner.
        everyone = list(self._holders.values())[::-1]
        holders = {id(child): each for each in everyone for _, child in children(each)}
        while id(module) in holders:
            module = holders.pop(id(module))
        return module


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    found = vars(module).get("_modules") or {}  # Missing while a module is being built.
    return [(name, child) for name, child in found.items() if child is not None]


def live_instances(*bases: type) -> list[Any]:
    """Find the objects of these classes that were made before the probe started.

    Types are compared by id, because `isinstance` makes a lazy proxy load what it stands for.
    """
    kinds, pending = set(), list(bases)
    while pending:
        kind = pending.pop()
        if id(kind) not in kinds:
            kinds.add(id(kind))
            pending += type.__subclasses__(kind)
    objects = gc.get_objects()
    return list(itertools.compress(objects, map(kinds.__contains__, map(id, map(type, objects)))))
