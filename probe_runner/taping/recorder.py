"""Fills the tape as the script runs.

A function mode is on only outside the outermost modules, so a model's forward runs at full speed,
and torch.compile never meets the mode.
"""

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from probe_runner.capture.events import Update
from probe_runner.capture.graph_recording import is_tracing, never_compile
from probe_runner.capture.modes import add_function_mode, remove_function_mode
from probe_runner.capture.module_paths import unwrapped
from probe_runner.capture.tracker import Tracker
from probe_runner.ops.info import is_in_place, op_info
from probe_runner.replay.rng import RandomState
from probe_runner.taping.model_state import ModelState
from probe_runner.taping.tape import Autocast, Entry, Kind, Tape, is_weight, tensors_of
from probe_runner.tensors.access import write_count

MAX_ENTRIES = 20_000
MAX_TAPE_BYTES = 512 << 20
# Before a model is called, the tape may hold a script's whole set-up. It is tidied this often.
_TIDY_EVERY = 256

_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_NUMBER_READS = (torch.Tensor.item, torch.Tensor.__float__, torch.Tensor.__format__)
_CHANGE_A_TENSOR = ("__set__", "register_hook", "retain_grad")
_functorch_level = torch._C._functorch.peek_interpreter_stack


class Listener(Protocol):
    def tape_ends(self) -> None:
        """The tape is about to be dropped. This is the last chance to replay it."""

    def gradients_ready(self) -> None:
        """Compiled code may be about to update the weights, and will send no event for that."""

    def model_returned(self, model: Any, result: Any) -> None: ...
    def clipped(self, norm: torch.Tensor) -> None: ...
    def bad_number_read(self, value: float) -> None: ...


class _Facts(NamedTuple):
    writes: bool
    random: bool
    # Running it again would not give the same result: it allocates or communicates.
    unrepeatable: bool
    communicates: bool


class _FactsByFunction(dict[Any, _Facts]):
    def __missing__(self, func: Any) -> _Facts:
        name = getattr(func, "__name__", "").partition(".")[0]
        module = getattr(func, "__module__", None) or ""
        info = op_info(name, "Torch")
        communicates = module.startswith("torch.distributed") or "c10d" in module
        self[func] = _Facts(
            writes=is_in_place(name) or name in _CHANGE_A_TENSOR,
            random=info.random or "attention" in name,
            unrepeatable=communicates
            or info.role == "allocate"
            or name in ("set_", "__setstate__"),
            communicates=communicates,
        )
        return self[func]


class Recorder(TorchFunctionMode):
    """Tapes the thread that made it. `notify` sends an event to a method of `listener`."""

    def __init__(self, tracker: Tracker, listener: Listener, notify: Callable[..., None]) -> None:
        self.tape = Tape()
        self.listener = listener
        # Where the script last wrote to a weight outside an optimizer, in this step or the last.
        self.weight_write: Entry | None = None
        self._tracker = tracker
        self._notify = notify
        self._thread = threading.get_ident()
        self._facts = _FactsByFunction()
        self.inside = self._closed = False
        self._devices: set[torch.device] = set()
        self._device_types = ["cpu"]
        self._called: set[int] = set()
        # Whether each compiled function, by its id, may hold an optimizer's step.
        self._updates: dict[int, bool] = {}
        self._may_update = False
        self._tidy_at = _TIDY_EVERY

    def is_taping(self) -> bool:
        tracker = self._tracker
        if self.inside or tracker.thread.busy or tracker.replays or not tracker.watching:
            return False
        return threading.get_ident() == self._thread

    def resume(self) -> None:
        if not (self.inside or self._closed) and threading.get_ident() == self._thread:
            add_function_mode(self)

    def pause(self) -> bool:
        """Take the mode off. Return whether it was on."""
        return remove_function_mode(self)

    def close(self) -> None:
        self._closed = True
        self.pause()

    def cut(self) -> None:
        """Begin the next tape. With several optimizers, a forward may outlive an update."""
        several = len(self._tracker.clock.optimizers) > 1
        self.tape = self.tape.carried_over() if several else Tape()
        self._called.clear()
        self._tidy_at = _TIDY_EVERY

    def step_ends(self) -> None:
        awaits_backward = self.tape.has_graph and self._tracker.clock.optimizers
        if not (self.inside or awaits_backward):
            self.cut()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_tracing() or not self.is_taping():
            return func(*args, **kwargs)
        if func in _BACKWARDS:
            return self.whole("backward", func, func, args, kwargs)
        facts, guarded = self._facts[func], self._tracker.guarded_bare
        writes = facts.writes or kwargs.get("out") is not None or kwargs.get("inplace") is True
        if facts.unrepeatable:
            guarded(self.tape.forget, tensors_of((args, kwargs)) if facts.communicates else [])
            return func(*args, **kwargs)
        if writes and not self._may_tape_write(func, args, kwargs):
            return func(*args, **kwargs)
        # Most calls only ask for a shape. So an entry is made afterwards, where that is as good.
        entry = (
            guarded(self._open_op, func, args, kwargs, writes) if writes or facts.random else None
        )
        try:
            result = func(*args, **kwargs)
        except Exception:
            if entry is None:
                guarded(self._open_op, func, args, kwargs, False)
            raise
        if entry is not None or _holds_tensors(result):
            guarded(self._close_op, entry, func, args, kwargs, result)
        elif func in _NUMBER_READS:
            self._number_read(args[0], result)
        return result

    def _number_read(self, tensor: torch.Tensor, result: Any) -> None:
        is_text = isinstance(result, str) and result.strip(" +-").lower() in ("nan", "inf")
        if is_text or isinstance(result, float) and not math.isfinite(result):
            self._tracker.guarded(self._open_op, torch.Tensor.item, (tensor,), {}, False)
            self._notify(self.listener.bad_number_read, float(result))

    def _may_tape_write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """A write to a weight is not taped. It ends the tape, as the old values are gone then."""
        targets = tensors_of(kwargs.get("out", args[0] if args else kwargs))
        if func.__name__ in (*_CHANGE_A_TENSOR, "requires_grad_"):
            if not (getattr(func, "__self__", None) is torch.Tensor.data and is_weight(targets[0])):
                return not is_weight(targets[0])
        elif not self._tracker.guarded(self.tape.prepare_write, targets):
            return True
        if not self.tape.has_graph:
            self._notify(self.listener.tape_ends)
            self._tracker.guarded(self._weight_written, func)
        return False

    def _weight_written(self, func: Any) -> None:
        self.cut()
        self.weight_write = self._entry("op", func, (), {})

    def _open_op(self, func: Any, args: Any, kwargs: dict[str, Any], writes: bool) -> Entry:
        entry = self._append(self._entry("op", func, args, kwargs))
        entry.writes = writes
        if self._facts[func].random:
            with torch._C.DisableTorchFunction():
                devices = {each.device for each in tensors_of(args)} | self._devices
                entry.random = RandomState(devices | _named_devices(kwargs))
        return entry

    def _close_op(
        self, entry: Entry | None, func: Any, args: Any, kwargs: Any, result: Any
    ) -> None:
        self.tape.add_results(entry or self._open_op(func, args, kwargs, False), result)
        if len(self.tape.entries) >= self._tidy_at and not self._called:
            self.tape = self.tape.without_dead_entries()
            self._tidy_at = 2 * len(self.tape.entries) + _TIDY_EVERY

    def _entry(self, kind: Kind, func: Any, args: Any, kwargs: dict[str, Any]) -> Entry:
        arguments = self.tape.freeze((args, kwargs) if kwargs else (args,))
        stack = self._tracker.sites.here().stack
        entry = Entry(kind, func, arguments, stack, torch.is_grad_enabled(), self._autocast())
        entry.step = self._tracker.clock.step
        return entry

    def _append(self, entry: Entry) -> Entry:
        if _functorch_level() is not None:
            self.tape.gap = "it uses a transform of torch.func outside a module"
        elif len(self.tape.entries) >= MAX_ENTRIES:
            self.tape.clear(f"it makes over {MAX_ENTRIES:,} calls outside modules")
        elif self.tape.copied_bytes > MAX_TAPE_BYTES:
            self.tape.clear(f"its inputs take over {MAX_TAPE_BYTES >> 20} MB")
        self.tape.entries.append(entry)
        return entry

    def _autocast(self) -> Autocast:
        on = filter(torch.is_autocast_enabled, self._device_types)
        return tuple((each, torch.get_autocast_dtype(each)) for each in on)

    def whole(self, kind: Kind, func: Any, invoke: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `invoke` with the mode off, and tape it as one call of `func`."""
        is_model = kind in ("model", "compiled")
        trains = self.tape.has_graph or self.tape.has_backward
        if is_model and id(func) in self._called and not trains:
            self._notify(self.listener.tape_ends)  # The next round of an inference loop.
            self._tracker.guarded(self.cut)
        may_update = kind == "compiled" and self._updates.get(id(func), True)
        if may_update and self.tape.has_backward and not self.tape.has_graph:
            self._notify(self.listener.gradients_ready)
        was_on, self.inside, self._may_update = self.pause(), True, may_update
        try:
            entry = self._tracker.guarded(self._open_whole, kind, func, args, kwargs)
            tape, before = self.tape, may_update and self._tracker.guarded(self._write_counts)
            result = invoke(*args, **kwargs)
        finally:
            self.inside = self._may_update = False
            if was_on or is_model and not self._tracker.thread.optimizing:
                self.resume()
        if entry is not None and tape is self.tape:
            self._tracker.guarded(tape.add_results, entry, entry.outcome(result, args, kwargs))
        if is_model and not (entry and entry.trains):
            self._notify(self.listener.model_returned, func, result)
        if may_update and tape.has_backward:
            self._tracker.guarded(self._notice_update, func, before)
        return result

    def _write_counts(self) -> list[tuple[Any, list[int | None]]]:
        optimizers = self._tracker.optimizers_in_use()
        return [(each, list(map(write_count, Update(each, 0).parameters()))) for each in optimizers]

    def _notice_update(self, func: Any, before: list[tuple[Any, list[int | None]]]) -> None:
        """torch.compile traces through the optimizer's hooks, so only the weights show a step."""
        clock = self._tracker.clock
        pairs = zip(before, self._write_counts(), strict=False)
        stepped = [then[0] for then, now in pairs if then[1] != now[1]]
        # A train step may update only now and then, so a backward inside keeps it in question.
        self._updates[id(func)] = bool(
            stepped or self.tape.entries and self.tape.entries[-1].trains
        )
        if stepped and clock.has_gradients:
            self.weight_write = self._entry("op", func, (), {})
            self.cut()
            for optimizer in stepped:
                clock.update_begins(id(optimizer))
                clock.update_ends(id(optimizer))

    def backward_ended(self) -> None:
        """It may also have run inside a model or a compiled function."""
        tape = self.tape
        if self.inside and tape.entries:
            tape.entries[-1].trains = tape.has_backward = True
            # What `autograd.grad` returns may enter a loss.
            tape.has_graph &= tape.entries[-1].func is torch.autograd.grad
        if self._may_update:
            self._notify(self.listener.gradients_ready)

    def untaped(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        was_on, self.inside = self.pause(), True
        try:
            return func(*args, **kwargs)
        finally:
            self.inside = False
            if was_on:
                self.resume()

    def scaled_by(self, scale: torch.Tensor) -> None:
        if self.is_taping():
            self._tracker.guarded(self.tape.note_scale, scale)

    def enters_compiled_code(self) -> None:
        if self.inside:
            if self.tape.entries and not self._tracker.replays:
                self.tape.entries[-1].is_compiled = True
        elif self.pause():
            self.tape.gap = "it calls a function that was compiled before the probe began"

    def _open_whole(self, kind: Kind, func: Any, args: Any, kwargs: dict[str, Any]) -> Entry:
        tape, paths = self.tape, self._tracker.paths
        models = [unwrapped(func)] if kind == "model" else []
        if kind == "compiled":  # It may call any model.
            models = paths.owners.outermost()
        tensors = tensors_of((args, kwargs)) if models else []
        self._learn_devices(tensors, models)
        if not tape.batch_size:
            tape.batch_size = next((len(each) for each in tensors if each.dim()), 0)
        entry = self._append(self._entry(kind, func, args, kwargs))
        if kind not in ("backward", "chore"):
            tape.keep_values(entry.references())
            entry.states = states = [
                ModelState(each, id(each) not in tape.models) for each in models
            ]
            tape.first_states += [each for each in states if each.is_first]
            tape.models.update({id(each): each for each in models})
            tape.has_graph |= torch.is_grad_enabled()
            generators = [each for state in states for each in state.generators()]
            is_torchs = kind == "model" and not func._modules and _is_from_torch(func)
            entry.random = RandomState(self._devices, generators, python_and_numpy=not is_torchs)
            self._called.add(id(func))
        return entry

    def _learn_devices(self, tensors: Iterable[torch.Tensor], models: list[nn.Module]) -> None:
        devices = {each.device for each in tensors}
        if not self._devices:
            devices |= {each.device for model in models for each in model.parameters()}
        if not devices <= self._devices:
            self._devices |= devices
            types = {each.type for each in self._devices} | {"cpu"}
            self._device_types = sorted(filter(torch.amp.is_autocast_available, types))


def _holds_tensors(result: Any) -> bool:
    if type(result) is not torch.Size and isinstance(result, tuple | list) and result:
        result = result[0]
    return isinstance(result, torch.Tensor)


def _named_devices(kwargs: dict[str, Any]) -> set[torch.device]:
    return set() if kwargs.get("device") is None else {torch.device(kwargs["device"])}


def _is_from_torch(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


never_compile(Recorder.is_taping, Recorder.enters_compiled_code, nor_its_callees=True)
