"""Keeps the probe's torch modes on each thread's stacks, beneath the user's own."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C


class DispatchMode(TorchDispatchMode):
    """The base of the probe's dispatch modes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch wraps the mode in `dynamo.disable`, which takes seconds to import dynamo
        # and slows every kernel.
        return False


class Modes:
    """Modes cost time even when they do nothing, so they are off outside the chosen steps."""

    def __init__(self) -> None:
        self.function: TorchFunctionMode | None = None
        self.dispatch: TorchDispatchMode | None = None
        self.watches_functions = False
        self._thread = threading.local()

    def switch(self, functions: bool, kernels: bool) -> None:
        """Put each mode on or off in this thread."""
        entered = getattr(self._thread, "entered", None)
        if entered is None:
            entered = self._thread.entered = _Entered()
        self.watches_functions = functions
        entered.set_function(self.function if functions else None)
        entered.set_dispatch(self.dispatch if kernels else None)

    @contextlib.contextmanager
    def function_mode(self, on: bool) -> Iterator[None]:
        """Put the function mode on or off for a block, whichever it is now."""
        mode = self.function
        changed = mode is not None and (
            add_function_mode(mode) if on else remove_function_mode(mode)
        )
        try:
            yield
        finally:
            if mode is not None and changed:
                remove_function_mode(mode) if on else add_function_mode(mode)


class _Entered:
    """One thread's modes.

    torch takes a mode off its stack while that mode handles a call, and puts it back afterwards.
    A mode that is not found on the stack is therefore removed at the next switch.
    """

    def __init__(self) -> None:
        self._function: TorchFunctionMode | None = None
        self._dispatch: TorchDispatchMode | None = None
        self._thread = threading.get_ident()

    def set_function(self, mode: TorchFunctionMode | None) -> None:
        if mode is not None and self._function is None:
            add_function_mode(mode)
            self._function = mode
        elif mode is None and self._function is not None and remove_function_mode(self._function):
            self._function = None

    def set_dispatch(self, mode: TorchDispatchMode | None) -> None:
        if mode is not None and self._dispatch is None:
            _set_dispatch_stack([mode, *_dispatch_stack()])
            self._dispatch = mode
        elif mode is None and self._dispatch is not None and self._dispatch in _dispatch_stack():
            _set_dispatch_stack([each for each in _dispatch_stack() if each is not self._dispatch])
            self._dispatch = None

    def __del__(self) -> None:
        # A thread that ends with Python objects on torch's stacks can hang the interpreter's exit.
        with contextlib.suppress(Exception):
            if self._thread == threading.get_ident():
                self.set_function(None)
                self.set_dispatch(None)


def _function_stack() -> list[Any]:
    return [_C._get_function_stack_at(index) for index in range(_C._len_torch_function_stack())]


def _set_function_stack(modes: list[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def add_function_mode(mode: TorchFunctionMode) -> bool:
    stack = _function_stack()
    if mode in stack:
        return False
    stack.insert(1 if stack and _is_default_device(stack[0]) else 0, mode)
    _set_function_stack(stack)
    return True


def _is_default_device(mode: TorchFunctionMode) -> bool:
    """torch insists that the mode of `set_default_device` is the lowest.

    That of `with torch.device(...)` has the same class, but must be on top when its block ends.
    It is pushed without `__enter__`, and so lacks this attribute.
    """
    return isinstance(mode, DeviceContext) and hasattr(mode, "old_device")


def remove_function_mode(mode: TorchFunctionMode) -> bool:
    stack = _function_stack()
    _set_function_stack([each for each in stack if each is not mode])
    return mode in stack


def _dispatch_stack() -> list[Any]:
    """The stack without torch's fake and proxy modes, which torch keeps in separate slots."""
    modes = [_C._get_dispatch_stack_at(index) for index in range(_C._len_torch_dispatch_stack())]
    return [mode for mode in modes if not hasattr(mode, "_mode_key")]


def _set_dispatch_stack(modes: list[Any]) -> None:
    for _ in _dispatch_stack():
        _C._pop_torch_dispatch_stack(None)
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)
