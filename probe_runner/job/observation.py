"""One process's part in a job: it starts the task and the capture, and ends both."""

import contextlib
import os
import random
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from probe_runner.capture.install import install_capture
from probe_runner.capture.ranks import describe_runtime
from probe_runner.capture.tracker import Tracker
from probe_runner.errors import ProbeAbort, StopRun
from probe_runner.job.lifecycle import Job
from probe_runner.job.session import Session
from probe_runner.store.state import ProcessState
from probe_runner.store.writer import ProcessWriter

_current: "Observation | None" = None
# A task's context must not exit, not even by garbage collection, in a process that is not its own.
_abandoned: list["Observation"] = []

# How long a stopping rank waits for its step to end, so that all ranks leave together.
STOP_PATIENCE_SECONDS = 10


def current() -> "Observation | None":
    return _current


class Observation:
    """`on_stop` gets the reason and `abort` of `Session.stop`, and returns what to raise."""

    def __init__(
        self, job: Job, folder: Path, on_stop: Callable[[str, bool], BaseException]
    ) -> None:
        self.folder = folder
        self._job = job
        self._on_stop = on_stop
        self._writer = ProcessWriter(folder, self._describe)
        self.state = self._writer.state
        self._tracker = Tracker(job.settings, self)
        self._task_context = contextlib.ExitStack()
        self._capture = contextlib.ExitStack()
        self._stop: tuple[str, bool] | None = None
        self._stop_deadline = 0.0

    def start(self, existing_objects: bool, reseed: bool = True) -> None:
        """With `existing_objects`, look for optimizers that were made before the probe."""
        global _current
        _current = self
        settings = self._job.settings
        if settings.seed is not None and reseed:
            _seed(settings.seed)
        if settings.deterministic:
            self._capture.enter_context(_deterministic())
        self._tracker.guarded(self._start_task)
        self._tracker.guarded(install_capture, self._tracker, self._capture, existing_objects)

    def _start_task(self) -> None:
        session = Session(self._tracker, self._writer, self.request_stop)
        context = self._job.plugin.hooks.probe_observe(session=session, options=self._job.options)
        if context is not None:
            self._task_context.enter_context(context)

    def close(self, error: BaseException | None) -> None:
        """Remove the capture, let the task finish, and write what is left."""
        global _current
        tracker = self._tracker
        if isinstance(error, Exception) and not isinstance(error, ProbeAbort):
            tracker.crash = error
        tracker.closing = True
        tracker.guarded(tracker.end_last_step)
        self._remove_capture()
        tracker.guarded(self._task_context.close)
        _current = None
        self._record_ending(error)
        if self.state.status == "probe_failed" or tracker.seen or tracker.world.distributed:
            tracker.guarded(self._flush)

    def abandon(self) -> None:
        """Leave without writing, in a forked copy of the process or a DataLoader's worker."""
        global _current
        self._remove_capture()
        _abandoned.append(self)
        _current = None

    def _remove_capture(self) -> None:
        self._tracker.halt()
        self._capture.close()

    def manual_step(self) -> None:
        if self._job.settings.step_on == "manual" and self._tracker.running:
            self._tracker.guarded(self._tracker.clock.end_step)

    def between_handlers(self, action: Callable[[], None]) -> None:
        """Run `action` now or, if a handler is in the middle of writing, when that returns."""
        if self._tracker.thread.busy:
            self._tracker.interruption = action
        else:
            action()

    def request_stop(self, reason: str, abort: bool) -> None:
        if self._stop is not None or self._tracker.closing:
            return
        self._stop = reason, abort
        if self._tracker.world.size == 1:
            self._stop_now()
        else:
            self._stop_deadline = time.monotonic() + STOP_PATIENCE_SECONDS
            self._writer.request_stop(self._tracker.clock.step)

    def _stop_now(self) -> None:
        self._writer.request_stop(self._tracker.clock.step)
        self.state.status = "stopped"
        self._tracker.watching = False
        self._tracker.interruption = self._raise_stop

    def _raise_stop(self) -> None:
        # Raised again at the next event, in case the script swallows it with a bare `except`.
        self._tracker.interruption = self._raise_stop
        raise self._on_stop(*(self._stop or ("another rank has the answer", False)))

    # What the tracker tells its owner.

    def model_called(self) -> None:
        if self._stop_deadline and time.monotonic() > self._stop_deadline:
            self._stop_now()

    def step_ended(self, step: int) -> None:
        if self._tracker.closing:
            return
        stop_step = self._writer.stop_step()
        if stop_step is not None and stop_step <= step:
            self._stop_now()
        if self._writer.is_behind():
            self._flush()

    def note(self, text: str) -> None:
        self._writer.note(text)

    def failed(self, error: Exception) -> None:
        if self.state.status == "probe_failed":
            return
        self.state.status = "probe_failed"
        if isinstance(error, OSError) and error.errno:
            self.state.error = (
                f"It cannot write to {self.folder}: {error.strerror}. "
                "Free some space, or set output_dir to another folder."
            )
        else:
            trace = "".join(traceback.format_exception(error))
            self.state.error = f"Nothing after step {self._tracker.clock.step} was seen.\n{trace}"
        self._writer.write_failure()

    def _flush(self) -> None:
        if not self._tracker.rank_is_chosen:  # It was watched until it learned its rank.
            self._writer.discard()
        self._writer.put_modules(self._tracker.paths.classes)
        self._writer.flush()

    def _describe(self, state: ProcessState) -> None:
        tracker = self._tracker
        world = tracker.world.refreshed()
        state.rank, state.world_size, state.distributed = world.rank, world.size, world.distributed
        state.steps, state.observed_steps = tracker.clock.steps_begun, tracker.observed_steps
        state.modules_called, state.updates = tracker.modules_called, tracker.updates
        state.seen, state.observed = tracker.seen, tracker.observed
        state.watches_calls = tracker.wants_calls or tracker.wants_kernels
        if state.watches_calls:  # Else the filters are the task's to read.
            state.unmatched = tracker.selection.unmatched()
        if not state.runtime or tracker.closing:
            state.runtime = describe_runtime()

    def _record_ending(self, error: BaseException | None) -> None:
        if self.state.status != "running":
            return
        if self._stop is not None:
            self.state.status = "stopped"
        elif isinstance(error, KeyboardInterrupt):
            self.state.status = "interrupted"
        elif error is None or _is_clean_exit(error):
            self.state.status = "finished"
        else:
            self.state.status = "raised"
            self.state.error = f"{type(error).__name__}: {error}"[:2000]


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, StopRun) or isinstance(error, SystemExit) and not error.code


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS refuses without it.
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _abandon_current() -> None:
    if _current is not None:
        _current.abandon()


os.register_at_fork(after_in_child=_abandon_current)
