"""Saves the Python objects that a model's forward can change, so that they can be put back."""

import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from torch import nn

from probe_runner.capture.user_files import is_user_file
from probe_runner.results.findings import is_installed

MAX_DEPTH = 4
# A larger container is data. It is put back itself, but its items are not searched.
MAX_SEARCHED = 1_000


class PythonState:
    """The attributes of modules, and the lists, dicts, generators and objects within their reach.

    That includes the globals and closures which the script's own classes name, since a forward may
    append its auxiliary loss to a list there. Of libraries' objects, only `arguments` are searched.
    """

    def __init__(self, models: Iterable[nn.Module], arguments: Any = ()) -> None:
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}
        for model in models:
            self._visit(model, 0)
        self._visit(arguments, 0, libraries=True)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _visit(self, value: Any, depth: int, libraries: bool = False) -> None:
        kind = type(value)
        if kind in (int, float, bool, str, type(None)) or id(value) in self._seen:
            return
        if issubclass(kind, nn.Module):
            depth = 0
        elif depth > MAX_DEPTH:
            return
        self._seen[id(value)] = value
        for inner in self._save(value, libraries):
            self._visit(inner, depth + 1, libraries)

    def _save(self, value: Any, libraries: bool) -> Iterable[Any]:
        """Note how to restore this one object, and return what it holds."""
        kind = type(value)
        if issubclass(kind, dict):
            return self._save_items(value)
        if issubclass(kind, list | set | deque):
            self._undo.append(partial(_refill, value, list(value)))
        if issubclass(kind, list | deque | tuple):
            return list(value) if len(value) <= MAX_SEARCHED else ()
        if kind is FunctionType:
            return self._save_function(value)
        if kind is MethodType:
            return value.__func__, value.__self__
        if issubclass(kind, type):
            return self._save_class(value) if _is_own_class(value) else ()
        self._save_generator(value)
        is_searched = issubclass(kind, nn.Module) or _is_own_class(kind)
        if (is_searched or libraries and _is_library_class(kind)) and hasattr(value, "__dict__"):
            return *self._save_items(vars(value)), *kind.__mro__
        return ()

    def _save_items(self, table: dict[Any, Any]) -> Iterable[Any]:
        self._undo.append(partial(_reset, table, list(table.items())))
        return list(table.values()) if len(table) <= MAX_SEARCHED else ()

    def _save_class(self, kind: type) -> Iterable[Any]:
        members = {name: each for name, each in vars(kind).items() if name != "__init__"}
        for name, each in members.items():
            if type(each) in (int, float, bool, type(None)) and not name.startswith("__"):
                self._undo.append(partial(setattr, kind, name, each))
        return [
            getattr(x, "__func__", x) if isinstance(x, staticmethod | classmethod) else x
            for x in members.values()
        ]

    def _save_function(self, function: FunctionType) -> Iterable[Any]:
        if not _is_own(function.__code__.co_filename):
            return [inspect.unwrap(function)]  # A library's decorator, such as no_grad.
        scope = function.__globals__
        named = {name: scope[name] for name in _names(function.__code__) if name in scope}
        self._undo.append(partial(scope.update, named))
        cells = [cell for cell in function.__closure__ or () if _is_filled(cell)]
        self._undo += [partial(setattr, x, "cell_contents", x.cell_contents) for x in cells]
        return *named.values(), *(cell.cell_contents for cell in cells)

    def _save_generator(self, value: Any) -> None:
        if type(value) is random.Random:
            self._undo.append(partial(value.setstate, value.getstate()))
        elif type(value) is np.random.RandomState:
            self._undo.append(partial(value.set_state, value.get_state(legacy=False)))
        elif type(value) is np.random.Generator:
            bits = value.bit_generator
            self._undo.append(partial(setattr, bits, "state", bits.state))


def _refill(container: Any, items: list[Any]) -> None:
    if list(map(id, container)) != list(map(id, items)):
        container.clear()
        container.update(items) if isinstance(container, set) else container.extend(items)


def _reset(table: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if [(id(k), id(v)) for k, v in table.items()] != [(id(k), id(v)) for k, v in items]:
        table.clear()
        for key, value in items:
            table[key] = value


def _names(code: CodeType) -> set[str]:
    nested = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*nested)


@cache
def _is_own(file: str) -> bool:
    return is_user_file(file) and not is_installed(file)


def _file_of(kind: type) -> str | None:
    """By its methods first: the module of a class from a notebook or `runpy` has no file."""
    methods = (each for each in vars(kind).values() if type(each) is FunctionType)
    files = (each.__code__.co_filename for each in methods)
    written = next((file for file in files if file != "<string>"), None)
    return written or getattr(sys.modules.get(kind.__module__), "__file__", None)


def _is_own_class(kind: type) -> bool:
    file = _file_of(kind)
    return file is not None and _is_own(file)


def _is_library_class(kind: type) -> bool:
    file = _file_of(kind)
    return file is not None and is_user_file(file)


def _is_filled(cell: CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
