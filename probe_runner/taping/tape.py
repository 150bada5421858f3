"""The record of one step: which calls it made, with which arguments. It holds no activation."""

import enum
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from probe_runner.capture.module_paths import class_name, unwrapped
from probe_runner.capture.sites import Frame
from probe_runner.replay.isolation import memory_of
from probe_runner.replay.rng import RandomState
from probe_runner.taping.model_state import ModelState, StoredState
from probe_runner.tensors.access import unobserved
from probe_runner.tensors.nested import leaves, map_leaves

MAX_COPIED_BYTES = 16 << 20
MAX_BORROWED_BYTES = 1 << 20
MAX_CARRIED_MODELS = 4
MAX_CARRIED_ENTRIES = 256
_MAX_OBJECT_DEPTH = 3
_PLAIN = frozenset({int, float, bool, str, type(None), slice, torch.dtype, torch.device})
_NOT_COPIED = (type, ModuleType, enum.Enum, torch.optim.Optimizer)

# op        a function of torch
# model     an outermost module
# function  a custom autograd function
# compiled  a function from torch.compile
# backward  a backward pass
# chore     clipping or clearing gradients
Kind = Literal["op", "model", "function", "compiled", "backward", "chore"]
Form = tuple[tuple[int, ...], torch.dtype]
Autocast = tuple[tuple[str, torch.dtype], ...]


# These are no dataclasses, so that the walkers of nested arguments take them for leaves.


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
    """One call. In `arguments`, which are `(args,)` or `(args, kwargs)`,
    references replace tensors.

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
        return (result, args, kwargs) if self.kind in ("model", "compiled") else result

    def with_arguments(self, arguments: Any) -> "Entry":
        return replace(self, arguments=arguments)

    def references(self) -> list[Any]:
        return [each for each in contents(self.arguments) if isinstance(each, Made | Held)]


class Tape:
    """`carried` entries come from before the last update, and run only if a later one needs them.

    gap           why the tape is not the whole step
    has_graph     whether a forward has recorded a graph that no backward has used up
    has_backward  whether a backward has run
    batch_size    the length of the first tensor that a model was given
    scale         the factor by which a GradScaler multiplied the loss
    """

    def __init__(self) -> None:
        self.gap: str | None = None
        self.has_graph = self.has_backward = False
        self.batch_size = 0
        self.scale: Held | None = None
        self.models: dict[int, nn.Module] = {}
        self.first_states: list[ModelState] = []
        self.clear(None)

    def clear(self, gap: str | None) -> None:
        self.gap = gap
        self.entries: list[Entry] = []
        self.carried: list[Entry] = []
        self.copied_bytes = 0
        # By id: a tensor's `==` compares its elements.
        self._made: dict[int, tuple[weakref.ref[torch.Tensor], Made]] = {}
        self._held: dict[int, Held] = {}

    def freeze(self, value: Any) -> Any:
        """A copy of the arguments' structure, with references in place of tensors."""
        return mapped(value, self._reference)

    def freeze_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        frozen = ([self._frozen(each) for each in args],)
        return (
            (*frozen, {k: self._frozen(each) for k, each in kwargs.items()}) if kwargs else frozen
        )

    def _frozen(self, value: Any) -> Any:
        """Like `freeze`, and quick for the usual argument."""
        if isinstance(value, torch.Tensor):
            return self.made(value) or self._held.get(id(value)) or self._hold(value)
        if type(value) is list and value and isinstance(value[0], torch.Tensor):
            return [self._frozen(each) for each in value]
        return value if type(value) in _PLAIN else self.freeze(value)

    def _reference(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._frozen(value)
        if isinstance(value, torch.Generator):
            return Drawn(value.device, value.get_state())
        if isinstance(value, np.ndarray) and value.nbytes <= MAX_BORROWED_BYTES:
            return value.copy()
        return value

    def made(self, tensor: torch.Tensor) -> Made | None:
        known = self._made.get(id(tensor))
        return known[1] if known and known[0]() is tensor else None

    def _hold(self, tensor: torch.Tensor) -> Held | Attribute:
        if tensor.grad_fn is None:
            held = Held(tensor)
        elif attribute := self._as_attribute(tensor):
            return attribute
        else:
            return Held(tensor.detach(), has_graph=True)
        self._held[id(tensor)] = held
        if _is_borrowed(tensor):
            self.keep_values([held])
        return held

    def _as_attribute(self, tensor: torch.Tensor) -> Attribute | None:
        for module in (each for model in self.models.values() for each in model.modules()):
            for name, value in vars(module).items():
                for index, each in enumerate(() if name == "_parameters" else tensors_of(value)):
                    if each is tensor:
                        return Attribute(module, name, index)
        return None

    def keep_values(self, references: Iterable[Any]) -> bool:
        """Copy the tensors from outside the tape. Return False if one is too large for that."""
        held = [each for each in references if type(each) is Held and each.copy is None]
        sizes = {each: each.tensor.numel() * each.tensor.element_size() for each in held}
        data = [each for each in sizes if not each.is_weight]
        small = [each for each in data if sizes[each] <= MAX_COPIED_BYTES]
        if small:
            with unobserved():
                for each in small:
                    self.copied_bytes += sizes[each]
                    each.copy = each.tensor.clone() if type(each.tensor) is torch.Tensor else None
        return len(small) == len(data)

    def prepare_write(self, targets: list[torch.Tensor]) -> bool:
        """Save what a write will overwrite. Return whether a weight or a huge tensor is in it."""
        if any(map(is_weight, targets)):
            return True
        self.freeze_call(targets, {})
        written = set(map(memory_of, targets))
        shared = [each for each in self._held.values() if memory_of(each.tensor) in written]
        return any(each.is_weight for each in shared) or not self.keep_values(shared)

    def note_scale(self, scale: torch.Tensor) -> None:
        """The scale becomes an input of the step, even in the step that made it."""
        made = self.made(scale)
        self.forget([scale])
        self.scale = self.freeze(scale)
        self.keep_values([self.scale])
        for entry in self.entries if made else ():
            entry.arguments = mapped(entry.arguments, lambda x: self.scale if x is made else x)

    def forget(self, tensors: list[torch.Tensor]) -> None:
        """Take these for tensors from outside, since something untaped writes to them."""
        for tensor in tensors:
            self._made.pop(id(tensor), None)

    def add_results(self, entry: Entry, result: Any) -> None:
        for tensor in (result,) if type(result) is torch.Tensor else tensors_of(result):
            # A weight must stay the script's own tensor, since gradients are left on it.
            if id(tensor) in self._held or is_weight(tensor):
                self._made.pop(id(tensor), None)
                entry.results.append(None)
            else:
                entry.results.append(made := Made(form_of(tensor)))
                self._made[id(tensor)] = weakref.ref(tensor), made

    def steps_to_run(self) -> list[Entry]:
        """The entries, after the carried ones that they need."""
        used = [each for entry in self.entries for each in entry.references()]
        return needed_for(self.carried, used, keep_writes=True) + self.entries

    def buffers(self) -> list[tuple[torch.Tensor, torch.Tensor | None, Hashable]]:
        """Each small buffer of the step's models, its values before the step, and a lasting key."""
        return [each for state in self.first_states for each in state.buffers_now_and_then()]

    def has_untaped_activation(self) -> bool:
        roots = [each for entry in self.entries if entry.trains for each in entry.references()]
        leading = [each for each in needed_for(self.entries, roots, False) if each.grad_enabled]
        used = (each for entry in leading if entry.name != "detach" for each in entry.references())
        return any(isinstance(each, Held) and each.has_graph for each in [*used, *roots])

    def live_scalars(self) -> list[tuple[Entry, torch.Tensor]]:
        """The floating numbers made outside models that the script still holds, such as a loss."""
        alive = {made: ref() for ref, made in self._made.values()}
        found = ((e, alive.get(made)) for e in self.entries for made in e.results if made)
        return [(e, t) for e, t in found if t is not None and not t.dim() and t.is_floating_point()]

    def first_model_is_dead(self) -> bool:
        """Whether nothing is left of the first call of a model, so that no backward can follow."""
        first = next((each for each in self.entries if each.states), None)
        return first not in self.without_dead_entries().entries

    def last_compiled(self) -> Entry | None:
        return next((each for each in reversed(self.entries) if each.is_compiled), None)

    def without_dead_entries(self) -> "Tape":
        """The entries that lead to a tensor which still exists."""
        tape = self._remnant(self.carried + self.entries, lambda tensor: True, keep_writes=True)
        tape.entries, tape.carried, tape.gap = tape.carried, [], self.gap
        tape.has_backward, tape.scale = self.has_backward, self.scale
        return tape

    def next_round(self) -> "Tape":
        """The next tape of a loop without a backward, with the calls behind what is still alive.

        In generation every round leads to the next, so only the last few are kept.
        """
        tape = self._remnant(self.carried + self.entries, lambda tensor: True, keep_writes=True)
        models = [each for each in tape.carried if each.states]
        is_short = len(tape.carried) <= MAX_CARRIED_ENTRIES and len(models) <= MAX_CARRIED_MODELS
        return tape if is_short else Tape()

    def carried_over(self, since: int) -> "Tape":
        """The next tape, with the forwards that a later backward may still run through."""
        recent = [each for each in self.carried if each.step >= since] + self.entries
        return self._remnant(recent, lambda tensor: tensor.requires_grad, keep_writes=False)

    def _remnant(
        self, entries: list[Entry], wanted: Callable[[torch.Tensor], bool], keep_writes: bool
    ) -> "Tape":
        tape = Tape()
        alive = [
            each for ref, each in self._made.values() if (t := ref()) is not None and wanted(t)
        ]
        tape.carried = needed_for(entries, alive, keep_writes)
        kept = {each for entry in tape.carried for each in (*entry.results, *entry.references())}
        tape._made = {key: each for key, each in self._made.items() if each[1] in kept}
        tape._held = {key: each for key, each in self._held.items() if each in kept}
        return tape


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


def _is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether it is small and in NumPy's memory, which can change with no call of torch."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    is_small = is_plain and torch._C._has_storage(tensor) and tensor.nbytes <= MAX_BORROWED_BYTES
    return is_small and not tensor.untyped_storage().resizable()


def is_weight(tensor: torch.Tensor) -> bool:
    is_trained = tensor.requires_grad and tensor.is_leaf
    return is_trained or type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter)


def mapped(value: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Like `map_leaves`, and also copies objects such as a KV cache, which a call may fill."""

    def visit(leaf: Any) -> Any:
        if type(leaf) in _PLAIN:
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
        if type(leaf) in _PLAIN:
            continue
        if depth < _MAX_OBJECT_DEPTH and is_data_object(leaf):
            yield from contents(vars(leaf), depth + 1)
        else:
            yield leaf


def tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [each for each in contents(value) if isinstance(each, torch.Tensor)]
