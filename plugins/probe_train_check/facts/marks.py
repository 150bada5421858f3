"""Notes on single tensors, to follow values from one torch function to the next."""

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from torch import Tensor

from probe_runner.observing import FunctionCall

T = TypeVar("T")


class Marks(Generic[T]):
    """A weak map from tensor objects to values. A view does not share its base's mark."""

    def __init__(self) -> None:
        self._marks: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def __bool__(self) -> bool:
        return bool(self._marks)

    def __setitem__(self, tensor: Tensor, value: T) -> None:
        key, marks = id(tensor), self._marks
        marks[key] = weakref.ref(tensor, lambda _: marks.pop(key, None)), value

    def get(self, tensor: object) -> T | None:
        mark = self._marks.get(id(tensor))
        return None if mark is None else mark[1]

    def items(self) -> list[tuple[Tensor, T]]:
        marks = list(self._marks.values())
        return [
            (tensor, value) for reference, value in marks if (tensor := reference()) is not None
        ]

    def among(self, call: FunctionCall) -> list[T]:
        """The marks of the call's arguments."""
        if not self._marks:
            return []
        return [mark for each in operands(call) if (mark := self.get(each)) is not None]

    def pass_on(self, call: FunctionCall, value: T) -> None:
        for tensor in results(call):
            self[tensor] = value

    def remove(self, tensor: Tensor) -> None:
        self._marks.pop(id(tensor), None)

    def clear(self) -> None:
        self._marks.clear()


def operands(call: FunctionCall) -> Iterator[Tensor]:
    for value in (*call.args, *call.kwargs.values()):
        yield from _tensors(value)


def results(call: FunctionCall) -> list[Tensor]:
    return _tensors(call.args[0] if call.op == "__setitem__" else call.result)


def _tensors(value: Any) -> list[Tensor]:
    """One level deep is enough for a torch function, and far quicker than `tensors_in`."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [each for each in value if isinstance(each, Tensor)]
    return []


def argument(call: FunctionCall, position: int, name: str, default: Any = None) -> Any:
    return call.args[position] if position < len(call.args) else call.kwargs.get(name, default)
