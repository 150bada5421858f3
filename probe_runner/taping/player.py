"""Runs a tape again, and leaves the script's models, gradients and generators as they were."""

import contextlib
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from probe_runner.capture.events import weights_of
from probe_runner.capture.module_paths import unwrapped, wrapped_child
from probe_runner.capture.patches import wrap
from probe_runner.capture.sites import Frame
from probe_runner.capture.tracker import Tracker
from probe_runner.replay.isolation import memory_of
from probe_runner.replay.rng import RandomState
from probe_runner.replay.undoing import UndoableWrites
from probe_runner.results.findings import Finding
from probe_runner.taping.entries import (
    MODEL_KINDS,
    Attribute,
    Autocast,
    Drawn,
    Entry,
    Held,
    Made,
    is_weight,
    mapped,
    tensors_of,
)
from probe_runner.taping.model_state import ModelState
from probe_runner.tensors.access import readable, unobserved

_GET_GRAD = torch.Tensor.grad.__get__  # type: ignore[union-attr]


@dataclass
class Outcome:
    """What a replay gave: the roots of its backwards, and the results of its models' calls.

    `gradients` are by the id of their weight, and `buffers` by the keys of `Tape.buffers`.
    `error` is what ended the replay early.
    `numbers` are those that the script read. `first_bad`, in a compiled replay, is the first
    call that made a non-finite result from finite arguments.
    `findings` are those that the tasks reported while they watched it.
    """

    losses: list[torch.Tensor] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    buffers: dict[Hashable, torch.Tensor] = field(default_factory=dict)
    numbers: list[float] = field(default_factory=list)
    first_bad: Entry | None = None
    error: Exception | None = None
    findings: list[Finding] = field(default_factory=list)

    def is_finite(self) -> bool:
        tensors = (*self.losses, *self.outputs, *self.gradients.values())
        return _are_finite(tensors) and all(map(math.isfinite, self.numbers))


class _ReachedUpdate(BaseException):
    """Taped code that holds an optimizer's step, such as a compiled train step, ends there."""


class Player:
    """With `compiled`, compiled code stays so. With `alone`, the other ranks do not replay.

    `inputs` gives other values for some of the tape's held tensors.
    """

    def __init__(
        self,
        tracker: Tracker,
        *,
        compiled: bool = False,
        alone: bool = True,
        inputs: Mapping[Held, torch.Tensor] | None = None,
    ) -> None:
        self.outcome = Outcome()
        self.change: Callable[[torch.Tensor], torch.Tensor] | None = None
        self._tracker = tracker
        self._compiled = compiled
        self._trains = False
        # torch.compile would not run under the mode, and FSDP's own buffers must not be put back.
        is_undoable = alone and not compiled
        self.writes = UndoableWrites(tracker.world.size > 1) if is_undoable else None
        self._values: dict[Any, Any] = dict(inputs or {})

    @contextlib.contextmanager
    def leaving_no_trace(self, entries: list[Entry]) -> Iterator[None]:
        """Inside, the weights start with no gradients."""
        models = {id(state.model): state.model for entry in entries for state in entry.states}
        weights = self._weights(entries, models.values())
        gradients = [each.grad for each in weights]
        with contextlib.ExitStack() as stack:
            states = [ModelState(model, buffers=True) for model in models.values()]
            for state in states:
                stack.callback(state.restore)
            stack.enter_context(RandomState(python_and_numpy=True).rewound())
            for entry in entries:
                if entry.random is not None:
                    stack.callback(entry.random.as_of_now().restore)
            stack.enter_context(_versions_kept(weights))
            stack.callback(_set_data, weights, [each.data for each in weights])
            if self.writes is not None:
                stack.callback(self.writes.undo)
            stack.callback(_set_gradients, weights, gradients)
            _set_gradients(weights, itertools.repeat(None))
            yield
            self.outcome.gradients = {id(w): w.grad for w in weights if w.grad is not None}
            buffers = (each for state in states for each in state.buffers_now_and_then())
            self.outcome.buffers = {key: buffer.detach().clone() for buffer, _, key in buffers}

    def _weights(self, entries: list[Entry], models: Iterable[nn.Module]) -> list[torch.Tensor]:
        held = (each for entry in entries for each in entry.references() if isinstance(each, Held))
        weights = [each.tensor for each in held if each.is_weight and not _is_view_of_weight(each)]
        weights += [each for model in models for each in model.parameters()]
        for optimizer in self._tracker.optimizers_in_use():
            weights += weights_of(optimizer)
        return list({id(each): each for each in weights if each.is_leaf}.values())

    def play(self, entries: list[Entry], keep: Iterable[Entry] = ()) -> dict[Made, torch.Tensor]:
        """Return the results of the entries in `keep`."""
        last_use: dict[Any, Any] = {each: entry for entry in entries for each in entry.references()}
        self._trains = any(entry.trains for entry in entries)
        kept = [made for entry in keep for made in entry.results if made is not None]
        last_use.update(dict.fromkeys(kept))
        try:
            with self._environment():
                for autocast, run in itertools.groupby(entries, lambda entry: entry.autocast):
                    with _autocasting(autocast):
                        for entry in run:
                            self._play(entry, last_use)
        except _ReachedUpdate:
            pass
        except Exception as error:
            self.outcome.error = error.with_traceback(None)
        return {made: self._values[made] for made in kept if made in self._values}

    @contextlib.contextmanager
    def _environment(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # The script has shown them already.
            if not self._compiled and "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self.writes is not None:
                stack.enter_context(self.writes)
            wrap(stack, torch.autograd, "_engine_run_backward", self._noting_losses)
            for optimizer in self._tracker.optimizers_in_use():
                stack.enter_context(replaced(optimizer, step=_stop_at_update))
            yield

    def _noting_losses(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._tracker.in_backward():
                self.outcome.losses += self._tracker.guarded(_detached, roots)
            return original(roots, *args, **kwargs)

        return run_backward

    def _play(self, entry: Entry, last_use: dict[Any, Entry]) -> None:
        args, *rest = self._tracker.quietly(self._prepare, entry)
        kwargs = dict(*rest)
        with torch.set_grad_enabled(entry.grad_enabled):
            result = self.call(entry.stack, self._function(entry), *args, **kwargs)
        tensors = tensors_of(result)
        if isinstance(result, float):
            self.outcome.numbers.append(result)
        is_sought = self._compiled and entry.is_compiled and self.outcome.first_bad is None
        if is_sought and _are_finite(tensors_of((args, kwargs))) and not _are_finite(tensors):
            self.outcome.first_bad = entry
        if entry.kind in MODEL_KINDS and not (entry.grad_enabled and self._trains):
            self.outcome.outputs += tensors
        left = tensors_of(entry.outcome(result, args, kwargs))
        for made, tensor in zip(entry.results, left, strict=False):
            if made in last_use:
                self._values[made] = tensor
        for each in entry.references():  # Free activations as early as the script did.
            if last_use[each] is entry and isinstance(each, Made):
                self._values.pop(each, None)

    def _prepare(self, entry: Entry) -> Any:
        for state in entry.states:
            state.restore()
        if entry.random is not None:
            entry.random.restore()
        arguments = mapped(entry.arguments, self._value)
        return arguments if entry.writes or not self.change else mapped(arguments, self._changed)

    def _changed(self, value: Any) -> Any:
        is_data = isinstance(value, torch.Tensor) and not (value.requires_grad or is_weight(value))
        return self.change(value) if is_data and self.change else value

    def _value(self, reference: Any) -> Any:
        if isinstance(reference, Made):
            if reference not in self._values:
                raise RuntimeError("a call returned fewer tensors than it did in the step")
            return self._values[reference]
        if isinstance(reference, Held):
            if reference not in self._values:
                self._values[reference] = _fresh(reference)
            return self._values[reference]
        if isinstance(reference, Attribute):
            return tensors_of(vars(reference.module)[reference.name])[reference.index]
        if isinstance(reference, Drawn):
            return torch.Generator(reference.device).set_state(reference.state)
        return reference

    def _function(self, entry: Entry) -> Callable[..., Any]:
        func = entry.func
        if entry.kind == "function":
            return func.apply
        if func == _GET_GRAD:
            return _gradient_or_zeros
        if entry.kind != "model":
            return func
        # DDP's own forward would arm its gradient hooks, which wait for the other ranks.
        while isinstance(func, nn.parallel.DistributedDataParallel):
            func = func.module
        is_compiled = wrapped_child(func) == "_orig_mod"
        return unwrapped(func) if is_compiled and not self._compiled else func

    def call(self, stack: Sequence[Frame], func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `func` as if from the user's frames in `stack`."""
        sites = self._tracker.sites
        sites.player, sites.taped = Player.call.__code__, tuple(stack)
        try:
            return func(*args, **kwargs)
        finally:
            sites.taped = ()


def _gradient_or_zeros(weight: torch.Tensor) -> torch.Tensor:
    """A replay starts with no gradients, where the script had old ones to clear in place."""
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


def _is_view_of_weight(held: Held) -> bool:
    return held.tensor._base is not None and held.tensor._base.requires_grad


def _detached(roots: Iterable[Any]) -> list[torch.Tensor]:
    return [each.detach() for each in roots if isinstance(each, torch.Tensor)]


def _are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    values = (each for each in map(readable, tensors) if each is not None)
    with unobserved():
        return all(each.isfinite().all() for each in values if each.is_floating_point())


def _fresh(held: Held) -> torch.Tensor:
    tensor = held.tensor if held.copy is None else held.copy.clone()
    return tensor.detach().requires_grad_() if held.has_graph else tensor


def _versions_kept(weights: list[torch.Tensor]) -> Any:
    """A graph of the script's may have saved a weight, and would refuse one that was written."""
    return torch.autograd._unsafe_preserve_version_counter(
        tuple(each for each in weights if not each.is_inference())
    )


def _set_data(weights: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    """Take back `weight.data = ...`, which no kernel shows."""
    for weight, value in zip(weights, values, strict=True):
        if type(weight) is nn.Parameter and memory_of(weight) != memory_of(value):
            weight.data = value


def _set_gradients(weights: list[torch.Tensor], gradients: Iterable[Any]) -> None:
    with torch._C.DisableTorchFunction():
        for weight, gradient in zip(weights, gradients, strict=False):
            weight.grad = gradient


def _stop_at_update(*args: Any, **kwargs: Any) -> None:
    raise _ReachedUpdate


@contextlib.contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


@contextlib.contextmanager
def _autocasting(wanted: Autocast) -> Iterator[None]:
    """The script's own autocast may be on now, and its cache holds casts of another graph."""
    accelerator = torch.accelerator.current_accelerator()
    types = {"cpu", *dict(wanted), *([accelerator.type] if accelerator else [])}
    with contextlib.ExitStack() as stack:
        for device in filter(torch.amp.is_autocast_available, types):
            if device in dict(wanted) or torch.is_autocast_enabled(device):
                dtype = dict(wanted).get(device)
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield
