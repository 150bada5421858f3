"""Fills the tape as the script runs.

A function mode is on only outside the outermost modules, so a model's forward runs at full speed,
and torch.compile never meets the mode.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from probe_runner.capture.events import weights_of
from probe_runner.capture.graph_recording import never_compile
from probe_runner.capture.modes import add_function_mode, remove_function_mode
from probe_runner.capture.module_paths import unwrapped
from probe_runner.capture.sites import LazyStack
from probe_runner.capture.tracker import Tracker
from probe_runner.replay.rng import RandomState
from probe_runner.taping.entries import MODEL_KINDS, Autocast, Entry, Kind, tensors_of
from probe_runner.taping.model_state import ModelState
from probe_runner.taping.tape import Tape
from probe_runner.tensors.access import write_count

MAX_ENTRIES = 20_000
MAX_TAPE_BYTES = 512 << 20
# Before a model is called, the tape may hold a script's whole set-up. It is tidied this often.
_TIDY_EVERY = 256
# Reading frames is the largest cost of an op's entry, so it skips those that are surely ours, and
# stops early.
_OWN_FRAMES, _FRAMES_FOR_AN_OP = 5, 6

_functorch_level = torch._C._functorch.peek_interpreter_stack


class Listener(Protocol):
    def tape_ends(self) -> None:
        """The tape is about to be dropped. This is the last chance to replay it."""

    def gradients_ready(self) -> None:
        """Compiled code may be about to update the weights, and will send no event for that."""

    def before_write(self, write: Entry, values: list[torch.Tensor]) -> None:
        """The script starts writing to weights by hand, with `values` that the tape has made."""

    def model_returned(self, model: Any, result: Any) -> None: ...
    def tested(self, scalar: torch.Tensor) -> None:
        """The script asks whether this is finite, and may skip the step if it is not."""

    def clipped(self, norm: torch.Tensor) -> None: ...
    def bad_number_read(self, value: float) -> None: ...


class Recorder:
    """Tapes the thread that made it. `notify` sends an event to a method of `listener`.

    `mode` hands it the calls of torch's functions. `inside` is true within a call taped as a whole.
    """

    mode: TorchFunctionMode

    def __init__(self, tracker: Tracker, listener: Listener, notify: Callable[..., None]) -> None:
        self.tape = Tape()
        self.listener = listener
        # Where the script last wrote to a weight outside an optimizer, in this step or the last.
        self.weight_write: Entry | None = None
        # The weights of those writes, by id. What is written before any model runs is set-up.
        self.written: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._is_set_up = True
        self._is_writing = self._is_updating = False
        self._tracker = tracker
        self.notify = notify
        self._thread = threading.get_ident()
        self.inside = self._closed = False
        self.devices: set[torch.device] = set()
        self._device_types = ["cpu"]
        self._called: set[int] = set()
        # Whether each compiled function, by its id, may hold an optimizer's step.
        self._updates: dict[int, bool] = {}
        self._may_update = False
        self._repeats = 0
        self._tidy_at = _TIDY_EVERY

    def is_taping(self) -> bool:
        tracker = self._tracker
        if self.inside or tracker.thread.busy or tracker.replays or not tracker.watching:
            return False
        is_paused = tracker.bus.is_paused  # The tape's copies must not get into a CUDA graph.
        if threading.get_ident() != self._thread or is_paused and is_paused():
            return False
        if _functorch_level() is not None:
            self.tape.gap = "it uses a transform of torch.func outside a module"
            return False
        return True

    def resume(self) -> None:
        if not (self.inside or self._closed) and threading.get_ident() == self._thread:
            add_function_mode(self.mode)

    def pause(self) -> bool:
        """Take the mode off. Return whether it was on."""
        return remove_function_mode(self.mode)

    def close(self) -> None:
        self._closed = True
        self.pause()

    def update_begins(self) -> None:
        self._is_updating = True
        self.pause()

    def cut(self) -> None:
        """Begin the next tape. With several optimizers, a forward may outlive an update."""
        clock = self._tracker.clock
        count = len(clock.optimizers)
        self._begin(self.tape.carried_over(clock.step - count) if count > 1 else Tape())

    def _begin(self, tape: Tape) -> None:
        self.tape = tape
        self._is_writing = self._is_updating = False
        self._called.clear()
        self._repeats = 0
        self._tidy_at = _TIDY_EVERY

    def step_ends(self) -> None:
        awaits_backward = self.tape.has_graph and self._tracker.clock.optimizers
        if not (self.inside or awaits_backward):
            self.cut()

    def weights_are_written(
        self, weights: list[torch.Tensor], func: Any, args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Called before the write. It ends the tape, since the old values are gone after it."""
        # Autograd would refuse a write to what a backward still needs.
        ends_tape = not self.tape.has_graph
        if ends_tape and not (self._is_writing or self._is_set_up):
            self.attempt(self._announce_write, func, args, kwargs)
        if ends_tape and (self._called or self.tape.has_backward):
            self.notify(self.listener.tape_ends)
        self._tracker.guarded_bare(self._note_write, weights, func, ends_tape)

    def _announce_write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if values := [each for each in tensors_of((args[1:], kwargs)) if self.tape.made(each)]:
            self.notify(self.listener.before_write, self._entry("op", func, args, kwargs), values)

    def _note_write(self, weights: list[torch.Tensor], func: Any, ends_tape: bool) -> None:
        if ends_tape:
            self.cut()
        self._is_writing = True
        self.weight_write = self._entry("op", func, (), {})
        if not self._is_set_up:
            self.written.update({id(each): each for each in weights})

    def add_op(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """This is called too often to go through `Tracker.guarded`, and runs no task's code."""
        try:
            self.tape.add_results(self.open_entry("op", func, args, kwargs), result)
            if not self._called and len(self.tape.entries) >= self._tidy_at:
                self.tape = self.tape.without_dead_entries()
                self._tidy_at = 2 * len(self.tape.entries) + _TIDY_EVERY
        except Exception as error:
            self._give_up(error)

    def attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run code that fills the tape. An error loses the step's replay, and not its check."""
        return self._tracker.guarded(self._attempt, action, args)

    def _attempt(self, action: Callable[..., Any], args: Any) -> Any:
        try:
            return action(*args)
        except Exception as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        self.tape.clear(f"taping it raised {type(error).__name__}")

    def open_entry(self, kind: Kind, func: Any, args: Any, kwargs: dict[str, Any]) -> Entry:
        tape = self.tape
        if len(tape.entries) >= MAX_ENTRIES:
            tape.clear(f"it makes over {MAX_ENTRIES:,} calls outside modules")
        elif tape.copied_bytes > MAX_TAPE_BYTES:
            tape.clear(f"its inputs take over {MAX_TAPE_BYTES >> 20} MB")
        entry = self._entry(kind, func, args, kwargs)
        tape.entries.append(entry)
        return entry

    def _entry(self, kind: Kind, func: Any, args: Any, kwargs: dict[str, Any]) -> Entry:
        return Entry(
            kind,
            func,
            self.tape.freeze_call(args, kwargs),
            LazyStack(_OWN_FRAMES, _FRAMES_FOR_AN_OP) if kind == "op" else LazyStack(),
            torch.is_grad_enabled(),
            self._autocast(),
            self._tracker.clock.step,
        )

    def _autocast(self) -> Autocast:
        autocast: Autocast = ()
        for device in self._device_types:
            if torch.is_autocast_enabled(device):
                autocast += ((device, torch.get_autocast_dtype(device)),)
        return autocast

    def whole(self, kind: Kind, func: Any, invoke: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `invoke` with the mode off, and tape it as one call of `func`."""
        is_model = kind in MODEL_KINDS
        callee = args[0] if kind == "stateless" else func
        if is_model:
            self._before_model(callee)
        was_on, self.inside = self.pause(), True
        try:
            entry = self.attempt(self._open_whole, kind, func, callee, args, kwargs)
            tape = self.tape
            result = invoke(*args, **kwargs)
        finally:
            self.inside = False
            if was_on or is_model and not self._tracker.thread.optimizing:
                self.resume()
        if entry is not None and tape is self.tape:
            self.attempt(tape.add_results, entry, entry.outcome(result, args, kwargs))
        if is_model and not (entry and entry.trains):
            self.notify(self.listener.model_returned, callee, result)
        return result

    def compiled(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run and tape a function from torch.compile, which may hold an optimizer's step."""
        if not self._updates.get(id(func), True):
            return self.whole("compiled", func, func, args, kwargs)
        if self.tape.has_backward and not self.tape.has_graph:
            self.notify(self.listener.gradients_ready)
        before, self._may_update = self._tracker.guarded(self._write_counts), True
        try:
            result = self.whole("compiled", func, func, args, kwargs)
        finally:
            self._may_update = False
        if self.tape.has_backward:
            self._tracker.guarded(self._notice_update, func, before)
        return result

    def _before_model(self, model: Any) -> None:
        if self._is_updating:  # LBFGS has changed the weights, and calls its closure again.
            self._tracker.guarded(self.cut)
        elif id(model) in self._called and self._tracker.guarded(self._round_is_over):
            self.notify(self.listener.tape_ends)
            self._tracker.guarded(lambda: self._begin(self.tape.next_round()))

    def _round_is_over(self) -> bool:
        """Whether this further call of a model begins the next round of a loop with no backward."""
        tape = self.tape
        if tape.has_backward or not tape.has_graph:
            return not tape.has_backward
        # It may be an evaluation without no_grad, or a recurrent cell. Telling them apart walks
        # the tape, so that is done ever more rarely.
        self._repeats += 1
        return self._repeats.bit_count() == 1 and tape.first_model_is_dead()

    def _write_counts(self) -> list[tuple[Any, list[int | None]]]:
        optimizers = self._tracker.optimizers_in_use()
        return [(each, list(map(write_count, weights_of(each)))) for each in optimizers]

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
            self.notify(self.listener.gradients_ready)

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

    def _open_whole(
        self, kind: Kind, func: Any, callee: Any, args: Any, kwargs: dict[str, Any]
    ) -> Entry:
        tape, models = self.tape, self._models_of(kind, callee)
        self._is_writing = False
        self._is_set_up &= kind == "chore"
        tensors = tensors_of((args, kwargs)) if models else []
        self._learn_devices(tensors, models)
        if not tape.batch_size:
            tape.batch_size = next((len(each) for each in tensors if each.dim()), 0)
        entry = self.open_entry(kind, func, args, kwargs)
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
            entry.random = RandomState(self.devices, generators, python_and_numpy=not is_torchs)
            self._called.add(id(callee))
        return entry

    def _models_of(self, kind: Kind, callee: Any) -> list[nn.Module]:
        if kind == "compiled":  # It may call any model.
            return self._tracker.paths.owners.outermost()
        return [unwrapped(callee)] if kind in MODEL_KINDS else []

    def _learn_devices(self, tensors: Iterable[torch.Tensor], models: list[nn.Module]) -> None:
        devices = {each.device for each in tensors}
        if not self.devices:
            devices |= {each.device for model in models for each in model.parameters()}
        if not devices <= self.devices:
            self.devices |= devices
            types = {each.type for each in self.devices} | {"cpu"}
            self._device_types = sorted(filter(torch.amp.is_autocast_available, types))


def _is_from_torch(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


never_compile(Recorder.is_taping, Recorder.enters_compiled_code, nor_its_callees=True)
