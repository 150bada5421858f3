"""Turns a tape's values into JSON and back.

Reading imports nothing and runs no code that the capsule names. A function or class must be an
operation of torch, or something that the script's own first step has used.
"""

import dataclasses
import enum
import inspect
import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch

from probe_runner.config.secrets import secrets_in
from probe_runner.errors import UsageError
from probe_runner.taping.entries import Drawn, is_data_object

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
# A shorter secret would also be found inside unrelated words.
_SHORTEST_SECRET = 6


class Encoder:
    """`special` gets each value first, and returns its JSON or None. `store` names a tensor."""

    def __init__(self, special: Callable[[Any], Any], store: Callable[[torch.Tensor], Any]) -> None:
        self._special = special
        self._store = store
        self._secrets = _secrets_by_marker()

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if value is None or kind in (bool, int) or kind is float and math.isfinite(value):
            return value
        if kind is list:
            return [self(each) for each in value]
        return self._special(value) or self._simple(value) or self._compound(value)

    def _text(self, text: str) -> str:
        for marker, secret in self._secrets.items():
            text = text.replace(secret, marker)
        return text

    def _simple(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return {"numpy": [self(value.tolist()), str(value.dtype), list(value.shape)]}
        if type(value) in (float, complex):
            return {type(value).__name__: repr(value)}
        if isinstance(value, _TORCH_CONSTANTS):
            return {"torch": str(value).removeprefix("torch.")}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, torch.Tensor):
            return {"tensor": self._store(value)}
        if isinstance(value, Drawn):
            return {"generator": [self(value.device), self(value.state)]}
        if isinstance(value, slice | range):
            return {type(value).__name__: self([value.start, value.stop, value.step])}
        return {"ellipsis": None} if value is Ellipsis else None

    def _compound(self, value: Any) -> Any:
        name = name_of(type(value))
        if isinstance(value, enum.Enum):
            return {"member": [name, value.name]}
        if isinstance(value, tuple):
            return {"tuple": [name, self(list(value))]}
        if isinstance(value, Mapping):
            return {"mapping": [name, self([list(item) for item in value.items()])]}
        if is_data_object(value) or dataclasses.is_dataclass(type(value)):
            fields = getattr(value, "__dict__", None) or dataclasses.asdict(value)
            return {"object": [name, self(dict(fields))]}
        return {"named": name_of(value)}


class Decoder:
    """`special` has a function for each further tag. `known` are the script's things, by name."""

    def __init__(
        self,
        special: Mapping[str, Callable[[Any], Any]],
        known: Mapping[str, Any],
        device: Callable[[str], torch.device],
    ) -> None:
        self._known = {name_of(each): each for each in (tuple, dict, OrderedDict, torch.Size)}
        self._known.update(known)
        self._secrets = _secrets_by_marker()
        self._readers: dict[str, Callable[[Any], Any]] = {
            "numpy": lambda x: np.array(self(x[0]), dtype=x[1]).reshape(x[2])[()],
            "float": float,
            "complex": complex,
            "torch": _torch_constant,
            "device": device,
            "generator": lambda x: Drawn(self(x[0]), self(x[1])),
            "slice": lambda x: slice(*self(x)),
            "range": lambda x: range(*self(x)),
            "ellipsis": lambda x: ...,
            "member": lambda x: self._named(x[0])[x[1]],
            "tuple": self._tuple,
            "mapping": self._mapping,
            "object": self._object,
            "named": self._named,
            **special,
        }

    def __call__(self, stored: Any) -> Any:
        if isinstance(stored, list):
            return [self(each) for each in stored]
        if isinstance(stored, dict):
            [(tag, content)] = stored.items()
            return self._readers[tag](content)
        if isinstance(stored, str):
            for marker, secret in self._secrets.items():
                stored = stored.replace(marker, secret)
        return stored

    def _named(self, name: str) -> Any:
        found = self._known.get(name) or _operations().get(name)
        if found is None:
            raise UsageError(f"The saved step uses {name}, and the script's first step does not.")
        return found

    def _tuple(self, stored: list[Any]) -> Any:
        kind, items = self._known.get(stored[0], tuple), self(stored[1])
        return kind(*items) if hasattr(kind, "_fields") else kind(items)

    def _mapping(self, stored: list[Any]) -> Any:
        kind, items = self._known.get(stored[0], dict), dict(self(stored[1]))
        return kind(**items) if dataclasses.is_dataclass(kind) else kind(items)

    def _object(self, stored: list[Any]) -> Any:
        made = object.__new__(self._named(stored[0]))
        for name, value in self(stored[1]).items():
            object.__setattr__(made, name, value)
        return made


def _secrets_by_marker() -> dict[str, str]:
    """A model may be given the script's whole config, with the secrets of its command.

    A capsule holds a marker for each, which a replay fills from its own command.
    """
    secrets = [each for each in secrets_in(sys.argv) if len(each) >= _SHORTEST_SECRET]
    return {f"<secret {number}>": secret for number, secret in enumerate(secrets)}


def name_of(thing: Any) -> str:
    if isinstance(thing, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{thing}"
    if isinstance(thing, torch.jit.ScriptFunction):
        return str(thing.qualified_name)
    if inspect.isroutine(thing) and (name := torch.overrides.resolve_name(thing)):
        return str(name)
    named = thing if hasattr(thing, "__qualname__") else type(thing)
    # A spawned rank runs the script under another module name.
    return f"{getattr(named, '__module__', '')}.{named.__qualname__}".replace("__mp_", "__")


def _torch_constant(name: str) -> Any:
    value = vars(torch).get(name)
    if not isinstance(value, _TORCH_CONSTANTS):
        raise UsageError(f"The saved step uses torch.{name}, which this version of torch lacks.")
    return value


@cache
def _operations() -> dict[str, Any]:
    """What a function mode can be given. That leaves out functions such as `torch.load`."""
    overridable = torch.overrides.get_overridable_functions().values()
    spaces = (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase)
    native = [getattr(space, name) for space in spaces for name in dir(space)]
    setters = [each.__set__ for each in native if inspect.isgetsetdescriptor(each)]
    functions = [each for group in overridable for each in group] + setters
    functions += [each for each in native if callable(each) and not isinstance(each, type)]
    functions += [torch.autograd.backward, torch.autograd.grad]
    utils = torch.nn.utils
    chores: list[Any] = [utils.clip_grad_norm_, utils.clip_grad_value_, utils.clip_grads_with_norm_]
    chores += [utils.get_total_norm, torch.nn.Module.zero_grad, torch.optim.Optimizer.zero_grad]
    named = {name_of(inspect.unwrap(each)): each for each in chores}
    return named | {name_of(each): each for each in functions}
