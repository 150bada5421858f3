"""The record of one step: which calls it made, with which arguments. It holds no activation."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from probe_runner.replay.isolation import memory_of
from probe_runner.taping.entries import (
    PLAIN,
    Attribute,
    Drawn,
    Entry,
    Held,
    Made,
    form_of,
    is_weight,
    mapped,
    needed_for,
    tensors_of,
)
from probe_runner.taping.model_state import ModelState
from probe_runner.tensors.access import unobserved

MAX_COPIED_BYTES = 16 << 20
MAX_BORROWED_BYTES = 1 << 20
MAX_CARRIED_MODELS = 4
MAX_CARRIED_ENTRIES = 256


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
        frozen = [self._frozen(each) for each in args]
        if not kwargs:
            return (frozen,)
        return frozen, {name: self._frozen(each) for name, each in kwargs.items()}

    def _frozen(self, value: Any) -> Any:
        """Like `freeze`, and quick for the usual argument."""
        if isinstance(value, torch.Tensor):
            return self.made(value) or self._held.get(id(value)) or self._hold(value)
        if type(value) is list and value and isinstance(value[0], torch.Tensor):
            return [self._frozen(each) for each in value]
        return value if type(value) in PLAIN else self.freeze(value)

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

    def prepare_write(self, targets: list[torch.Tensor]) -> list[torch.Tensor]:
        """Save what a write will overwrite. Return what is not saved: weights and huge tensors."""
        if weights := list(filter(is_weight, targets)):
            return weights
        self.freeze_call(targets, {})
        written = set(map(memory_of, targets))
        shared = [each for each in self._held.values() if memory_of(each.tensor) in written]
        if weights := [each.tensor for each in shared if each.is_weight]:
            return weights
        return [] if self.keep_values(shared) else targets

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


def _is_borrowed(tensor: torch.Tensor) -> bool:
    """Whether it is small and in NumPy's memory, which can change with no call of torch."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    is_small = is_plain and torch._C._has_storage(tensor) and tensor.nbytes <= MAX_BORROWED_BYTES
    return is_small and not tensor.untyped_storage().resizable()
