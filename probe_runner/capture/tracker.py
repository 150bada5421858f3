"""The state that all sources of events share."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch

from probe_runner.capture.autograd_nodes import NodeOwners
from probe_runner.capture.bus import Bus, Listeners
from probe_runner.capture.events import Call
from probe_runner.capture.filters import Selection
from probe_runner.capture.graph_recording import never_compile
from probe_runner.capture.modes import Modes
from probe_runner.capture.module_paths import ModulePaths
from probe_runner.capture.ranks import World
from probe_runner.capture.sites import SiteFinder
from probe_runner.capture.steps import Clock
from probe_runner.config.patterns import Ranges
from probe_runner.config.settings import Settings
from probe_runner.ops.info import OpInfo
from probe_runner.results.findings import Finding
from probe_runner.tensors.nested import tensors_in

_KINDS = {"L0": ("module",), "L1": ("api",), "L2": ("kernel",), "mix": ("module", "api")}

_NO_STEP_COUNT = (
    "first_step=auto found no count of earlier steps in an optimizer's state, so steps count "
    "from 0. For a resumed run, give the number: first_step=N."
)

_no_torch_function = torch._C.DisableTorchFunction
_graph_task = torch._C._current_graph_task_id


class Owner(Protocol):
    def model_called(self) -> None: ...
    def step_ended(self, step: int) -> None: ...
    def note(self, text: str) -> None: ...
    def failed(self, error: Exception) -> None: ...
    def abandon(self) -> None: ...
    def flush(self) -> None: ...


class ThreadState(threading.local):
    busy = False  # The probe's own code is running, so nothing is captured.
    call: Call | None = None
    module: torch.nn.Module | None = None
    optimizing = False


class Tracker:
    """`running` is true until the probe ends, and `watching` only in the chosen steps and ranks."""

    def __init__(self, settings: Settings, owner: Owner) -> None:
        self.settings = settings
        self.owner = owner
        self.kinds = _KINDS[settings.level]
        self.bus = Bus(owner.note)
        self.thread = ThreadState()
        self.clock = Clock(settings.step_on, self._step_ends, self.refresh)
        self.selection = Selection(settings)
        self.sites = SiteFinder(settings.stack_depth)
        self.paths = ModulePaths()
        self.nodes = NodeOwners()
        # Maps each forward call to its backward call, during one backward pass.
        self.backwards: dict[Call, Call] = {}
        self.modes = Modes()
        self.world = World()
        self.patches = contextlib.ExitStack()  # Closing it removes the capture.
        self.optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.running = True
        self.watching = self.closing = self.replays = False
        self.crash: BaseException | None = None
        self.interruption: Callable[[], None] | None = None
        self.replay_findings: list[Finding] = []
        self._postponed: list[Callable[[], None]] = []
        self.seen = self.modules_called = self.updates = self.backward_passes = 0
        self.unrecorded_calls = 0
        self.filters_calls = False
        self._steps = Ranges("steps", settings.steps)
        self._ranks = Ranges("ranks", settings.ranks)
        self._lock = threading.RLock()
        self.first_step = 0
        self._seeks_first_step = settings.first_step == "auto"

    def guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run the probe's own code. Its errors end the observation and never reach the user's."""
        with _no_torch_function():
            return self.guarded_bare(action, *args)

    def guarded_bare(self, action: Callable[..., Any], *args: Any) -> Any:
        """Like `guarded`, but cheaper: it leaves torch's function modes on.

        Use it only where they are already off, or where the action touches no tensor.
        """
        thread = self.thread
        was_busy, thread.busy = thread.busy, True
        try:
            with self._lock:
                result = action(*args)
        except Exception as error:
            result = None
            self.fail(error)
        finally:
            thread.busy = was_busy
            self.bus.readings.forget()
        if self._postponed and not was_busy and not self.replays:
            self._run_postponed()
        if self.interruption is not None and not (was_busy or self.closing or self.replays):
            interruption, self.interruption = self.interruption, None
            interruption()
        return result

    def quietly(self, action: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run code out of the tasks' sight. Unlike in `guarded`, its errors reach the caller."""
        thread = self.thread
        was_busy, thread.busy = thread.busy, True
        try:
            return action(*args, **kwargs)
        finally:
            thread.busy = was_busy

    def postpone(self, action: Callable[[], None]) -> None:
        """Run `action` once the present event is over, before the user's code goes on.

        It holds no lock then, which a replay needs: autograd's device threads send events too.
        """
        self._postponed.append(action)

    def _run_postponed(self) -> None:
        self.thread.busy = True
        try:
            with torch._C._EnableTorchFunction():
                while self._postponed:
                    self._postponed.pop(0)()
        finally:
            self.thread.busy = False

    @contextlib.contextmanager
    def replaying(self, step: int, watched: bool) -> Iterator[list[Finding]]:
        """Count the block's calls as that step of the run, and then go on where the run was.

        If it is `watched`, the dormant subscribers get its events. Otherwise nobody does.
        The list that it gives is filled with what they report.
        """
        thread, clock = self.thread, self.clock
        outer = thread.busy, thread.call, thread.module, thread.optimizing
        counts = self.modules_called, self.updates
        self.clock = Clock("manual", self._step_ends, self.refresh)
        self.clock.step, self.clock.optimizers = step, clock.optimizers
        self.replays, self.replay_findings = True, []
        if watched:
            self.refresh()
        thread.busy, thread.call, thread.module, thread.optimizing = not watched, None, None, False
        try:
            yield self.replay_findings
        finally:
            if watched and self.running:
                self.guarded(self.bus.end_step, step, True)
            thread.busy, thread.call, thread.module, thread.optimizing = outer
            self.modules_called, self.updates = counts
            self.clock, self.replays = clock, False
            self.refresh()

    def fail(self, error: Exception) -> None:
        if self.bus.is_scripts_error is not None and self.bus.is_scripts_error(error):
            return
        self.halt()
        self.owner.failed(error)

    def halt(self) -> None:
        self.running = self.watching = False

    def refresh(self) -> None:
        """Start or stop watching, as the step and the rank now demand."""
        if self._seeks_first_step:
            self._seek_first_step()
        self.world.refreshed()
        self.watching = self._is_chosen() and self.running and not self._is_stopping()
        self.bus.choose(self.clock.step, self.replays)
        # Autograd restores the mode stacks after each node, so a switch in a backward is lost.
        if not self.in_backward():
            self._switch_modes()

    def _is_stopping(self) -> bool:
        return self.interruption is not None and not self.replays

    def begin_at(self, step: int) -> None:
        """Give the current step this number, as the first of a resumed run."""
        self.first_step = self.clock.step = step
        for subscriber in self.bus.subscribers:
            if subscriber.has_own_steps:
                subscriber.steps = subscriber.steps.resumed_at(step)

    def _seek_first_step(self) -> None:
        """A checkpoint may be loaded at any time before the first update."""
        if self.updates:
            self._seeks_first_step = False
            self.owner.note(_NO_STEP_COUNT)
        elif taken := max(map(_steps_taken, self.optimizers.values()), default=0):
            self._seeks_first_step = False
            self.begin_at(taken)

    def _switch_modes(self) -> None:
        bus = self.bus
        # A kernel is named after the API call that it runs in, so kernels need that mode too.
        functions = "api" in self.kinds and (bus.wants_calls or bus.wants_kernels)
        functions |= bool(bus.after_function)
        kernels = bus.wants_kernels or "kernel" in self.kinds and bus.wants_calls
        self.modes.switch(self.watching and functions, self.watching and kernels)

    @property
    def rank_is_chosen(self) -> bool:
        return self.world.rank in self._ranks

    def _is_chosen(self) -> bool:
        # With `replay`, the script's first step is taped whatever `steps` says.
        is_taped = self.settings.replay is not None and not self.replays
        return is_taped or self.clock.step in self._steps and self.rank_is_chosen

    def add_optimizer(self, optimizer: Any) -> None:
        self.optimizers[id(optimizer)] = optimizer
        self.clock.optimizers.add(id(optimizer))

    def optimizers_in_use(self) -> list[Any]:
        """Leaves out an optimizer from before the probe that trains no model run under it."""
        return [each for key, each in self.optimizers.items() if key in self.clock.optimizers]

    def notice_forward(self, info: OpInfo, args: Any) -> None:
        """With neither module nor optimizer, a step begins when a weight enters a new graph."""
        builds = info.role in ("compute", "view", "copy", "move") and info.name != "detach"
        if builds and torch.is_grad_enabled() and self.clock.waits_for_optimizer:
            has_weight = any(each.requires_grad and each.is_leaf for each in tensors_in(args))
            if has_weight and not self.in_backward():
                self.clock.after_backward = False
                self.clock.end_step()

    def in_backward(self) -> bool:
        return _graph_task() != -1

    def phase(self) -> str:
        if _graph_task() != -1:
            return "backward"
        if self.thread.optimizing:
            return "optimizer"
        # Clipping and hand-written updates run after a backward, under no_grad.
        if self.clock.after_backward and not torch.is_grad_enabled():
            return "optimizer"
        return "forward"

    def open_call(
        self,
        kind: str,
        name: str,
        op: str,
        family: str,
        info: OpInfo,
        module: str | None = None,
        caller: FrameType | None = None,
    ) -> Call:
        """A module's or API function's forward call, inside whatever is running."""
        parent = self.thread.call
        if module is None and parent is not None:
            module = parent.module
        site = self.sites.here(parent.site if parent else None, caller)
        call = Call(
            kind, name, op, family, info, self.phase(), self.clock.step, module, site, parent
        )
        self.select(call, call)
        return call

    def backward_of(self, forward: Call) -> Call:
        """The backward of a module's or API function's call, inside those of its parents."""
        call = self.backwards.get(forward)
        if call is None:
            head, _, tail = forward.name.rpartition(".forward")
            parent = forward.parent and self.backward_of(forward.parent)
            call = self.backwards[forward] = Call(
                forward.kind, f"{head}.backward{tail}", forward.op, forward.family, forward.info,
                "backward", self.clock.step, forward.module, forward.site, parent,
            )  # fmt: skip
            call.forward, call.is_backward, call.custom = forward, True, forward.custom
        return call

    def select(self, call: Call, named_by: Call | None) -> None:
        self.seen += 1
        if self.filters_calls:
            call.selected = self.selection.admits(named_by, call.step)

    def announce(self, listeners: Listeners, *args: Any) -> None:
        self.seen += 1
        if self.watching:
            self.bus.announce(listeners, *args)

    def end_last_step(self) -> None:
        if self.running and self.seen:
            self._step_ends(self.clock.step)

    def _step_ends(self, step: int) -> None:
        # Not `watching`: a stop clears that, and the tasks still need the end of that step.
        if self.running and self._is_chosen():
            self.bus.end_step(
                step, was_begun=step == self.first_step or step < self.clock.steps_begun
            )
        self.nodes.age()
        self.owner.step_ended(step)


never_compile(Tracker.guarded, Tracker.guarded_bare, nor_its_callees=True)


def _steps_taken(optimizer: Any) -> int:
    """Most optimizers count their steps for each parameter, and some for each group."""
    states = [*getattr(optimizer, "state", {}).values(), *getattr(optimizer, "param_groups", ())]
    counts = [each["step"] for each in states if isinstance(each, dict) and "step" in each]
    return int(max(counts, default=0))
