"""One taped call, the references that stand for its tensors, and walking its arguments."""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Literal

import torch
from torch import nn

from probe_runner.capture.module_paths import class_name, unwrapped
from probe_runner.capture.sites import Frame
from probe_runner.replay.rng import RandomState
from probe_runner.taping.model_state import ModelState, StoredState
from probe_runner.tensors.nested import leaves, map_leaves

_MAX_OBJECT_DEPTH = 3
PLAIN = frozenset({int, float, bool, str, type(None), slice, torch.dtype, torch.device})
_NOT_COPIED = (type, ModuleType, enum.Enum, torch.optim.Optimizer)

# op         a function of torch
# model      an outermost module
# stateless  an outermost module that `torch.func.functional_call` gives other weights
# function   a custom autograd function
# script     a TorchScript function
# compiled   a function from torch.compile
# backward   a backward pass
# chore      clipping or clearing gradients
Kind = Literal["op", "model", "stateless", "function", "script", "compiled", "backward", "chore"]
MODEL_KINDS = ("model", "stateless", "compiled")
Form = tuple[tuple[int, ...], torch.dtype]
Autocast = tuple[tuple[str, torch.dtype], ...]


# The four kinds of reference are no dataclasses, so that a walk takes them for leaves.


class Made:
    """Stands for a tensor that an entry returned. A replay makes it anew."""

    __slots__ = ("form",)

    def __init__(self, form: Form | None = None) -> None:
        self.form = form


class Held:
    """A tensor from outside the tape. `copy` has its values if something may overwrite them.

    `has_graph` marks an activation that reached the step by a way that was not taped.
    """

    __slots__ = ("copy", "has_graph", "tensor")

    def __init__(self, tensor: torch.Tensor, has_graph: bool = False) -> None:
        self.tensor, self.has_graph = tensor, has_graph
        self.copy: torch.Tensor | None = None

    @property
    def is_weight(self) -> bool:
        return is_weight(self.tensor)

    @property
    def form(self) -> Form:
        return form_of(self.tensor)


class Attribute:
    """A tensor that a module left on itself during the step, such as an auxiliary loss."""

    __slots__ = ("index", "module", "name")

    def __init__(self, module: nn.Module, name: str, index: int) -> None:
        self.module, self.name, self.index = module, name, index


class Drawn:
    """A random generator as it was before the call."""

    __slots__ = ("device", "state")

    def __init__(self, device: torch.device, state: torch.Tensor) -> None:
        self.device, self.state = device, state


@dataclass(eq=False, slots=True)
class Entry:
    """One call. Its `arguments` are `(args,)` or `(args, kwargs)`, with references for tensors.

    `writes` marks a call that works in place, `is_compiled` one that ran compiled code, and
    `trains` one that ran a backward.
    """

    kind: Kind
    func: Any
    arguments: Any
    stack: Sequence[Frame]
    grad_enabled: bool
    autocast: Autocast
    step: int = 0
    random: RandomState | None = None
    states: Iterable[ModelState | StoredState] = ()
    results: list[Made | None] = field(default_factory=list)
    writes: bool = False
    is_compiled: bool = False
    trains: bool = False

    @property
    def name(self) -> str:
        if isinstance(self.func, nn.Module):
            return class_name(unwrapped(self.func))
        name = getattr(self.func, "__name__", type(self.func).__name__)
        return f"{self.func.__self__.__name__}.{name}" if name in ("__get__", "__set__") else name

    @property
    def picks(self) -> bool:
        """Whether it takes a part of a tensor, as a script does to get its batch."""
        return self.name in ("__getitem__", "index_select", "narrow", "select")

    def outcome(self, result: Any, args: Any, kwargs: Any) -> Any:
        """A model may also leave tensors in its arguments, as in a KV cache."""
        return (result, args, kwargs) if self.kind in MODEL_KINDS else result

    def with_arguments(self, arguments: Any) -> "Entry":
        return replace(self, arguments=arguments)

    def references(self) -> list[Any]:
        return [each for each in contents(self.arguments) if isinstance(each, Made | Held)]


def needed_for(entries: list[Entry], wanted: Iterable[Any], keep_writes: bool) -> list[Entry]:
    """The entries that the `wanted` tensors come from.

    A write may reach them through a view, so `keep_writes` keeps every write to a tensor made here.
    """
    needed, kept = set(wanted), []
    for entry in reversed(entries):
        references = entry.references()
        target = references[0] if entry.writes and references else None
        may_write = target in needed or keep_writes and isinstance(target, Made)
        if may_write or not needed.isdisjoint(entry.results):
            needed.update(references)
            kept.append(entry)
    return kept[::-1]


def form_of(tensor: torch.Tensor) -> Form:
    return () if tensor.is_nested else tensor.shape, tensor.dtype


def is_weight(tensor: torch.Tensor) -> bool:
    try:
        is_trained = tensor.requires_grad and tensor.is_leaf
    except RuntimeError:  # torch refuses for a weight's view under no_grad, once that is written.
        return True
    return is_trained or type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter)


def mapped(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Like `map_leaves`, and also copies objects such as a KV cache, which a call may fill."""

    def visit(leaf: Any) -> Any:
        if type(leaf) in PLAIN:
            return leaf
        if depth >= _MAX_OBJECT_DEPTH or not is_data_object(leaf):
            return change(leaf)
        twin = object.__new__(type(leaf))
        vars(twin).update(mapped(vars(leaf), change, depth + 1))
        return twin

    return map_leaves(value, visit)


def is_data_object(value: Any) -> bool:
    """Whether it is a plain Python object, whose attributes are all of its state."""
    kind = type(value)
    is_plain = kind.__new__ is object.__new__ and hasattr(value, "__dict__")
    # Deleting a copy of an object with a finaliser could close what the original still uses.
    is_safe = not (callable(value) or hasattr(kind, "__del__") or isinstance(value, _NOT_COPIED))
    return is_plain and is_safe


def contents(value: Any, depth: int = 0) -> Iterator[Any]:
    """The leaves that `mapped` would change, in its order."""
    for _, leaf in leaves(value):
        if type(leaf) in PLAIN:
            continue
        if depth < _MAX_OBJECT_DEPTH and is_data_object(leaf):
            yield from contents(vars(leaf), depth + 1)
        else:
            yield leaf


def tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [each for each in contents(value) if isinstance(each, torch.Tensor)]
