"""Replaces an attribute of torch for as long as the probe runs."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import ClassMethodDescriptorType
from typing import Any

from probe_runner.capture.graph_recording import never_compile


def wrap(undo: ExitStack, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
    """Set `owner.name` to `make(original)`, until `undo` closes."""
    original = inspect.getattr_static(owner, name)
    inherited = name not in vars(owner)
    is_class_method = isinstance(original, ClassMethodDescriptorType | classmethod)
    function = original.__func__ if isinstance(original, classmethod) else original
    replacement: Any = functools.wraps(function)(make(function))
    never_compile(replacement)
    if is_class_method:
        replacement = classmethod(replacement)
    setattr(owner, name, replacement)

    def restore() -> None:
        # If another library has wrapped our replacement, restoring would remove its wrapper too.
        # Ours then stays in place, and only passes calls on.
        if vars(owner).get(name) is replacement:
            delattr(owner, name) if inherited else setattr(owner, name, original)

    undo.callback(restore)
