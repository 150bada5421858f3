"""One process's part in a job: it starts the tasks and the capture, and ends both."""

import contextlib
import os
import random
import sys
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
from probe_runner.job.environment import TEST_VARIABLE
from probe_runner.job.planning import Job
from probe_runner.job.replaying import CapsuleReplay
from probe_runner.job.running_task import RunningTask, record_failure
from probe_runner.store.state import ProcessState
from probe_runner.store.writer import ProcessWriter

_current: "Observation | None" = None
# In a forked process, the tasks' contexts must never exit, or they would write into the parent's
# files. Holding them here keeps the garbage collector from closing them.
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
        self.follows_forks = False
        self._job = job
        self._on_stop = on_stop
        self._tracker = Tracker(job.settings, self)
        self._main = RunningTask(job, folder, self._tracker, self._describe)
        self._members = [
            RunningTask(member, folder / name, self._tracker, self._describe, is_member=True)
            for name, member in job.members.items()
        ]
        self._tasks = [*self._members, self._main]
        self._writer: ProcessWriter = self._main.writer
        self.state = self._writer.state
        self._capture = self._tracker.patches
        self._stop: tuple[str, bool] | None = None
        self._stop_deadline = 0.0
        self._seen_at_step_end = 0

    def start(self, existing_objects: bool, reseed: bool = True) -> None:
        """With `existing_objects`, look for optimizers that were made before the probe."""
        global _current
        _current = self
        settings = self._job.settings
        if settings.seed is not None and reseed:
            _seed(settings.seed)
        if settings.deterministic:
            self._capture.enter_context(_deterministic())
        sleepers = self._members if self._job.plugin.task.members_sleep else []
        for task in self._tasks if settings.replay else sleepers:
            task.sleep()
        if settings.replay:
            self._tracker.guarded(CapsuleReplay, self._tracker, self._writer, self._end_replay)
        for task in self._tasks:
            self._tracker.guarded(task.start, self.request_stop)
        self._tracker.guarded(install_capture, self._tracker, self._capture, existing_objects)

    def close(self, error: BaseException | None) -> None:
        """Remove the capture, let the tasks finish, and write what is left."""
        global _current
        tracker = self._tracker
        if isinstance(error, Exception) and not isinstance(error, ProbeAbort):
            tracker.crash = error
        tracker.closing = True
        tracker.guarded(tracker.end_last_step)
        self._remove_capture()
        for task in self._tasks:
            tracker.guarded(task.finish)
        _current = None
        self._record_ending(error)
        if self._any_failed() or tracker.seen or tracker.world.distributed:
            for task in self._tasks:
                tracker.guarded(task.flush)
        for task in self._tasks:
            tracker.guarded(task.writer.close)

    @property
    def training_step(self) -> int | None:
        return self._tracker.clock.step if self._tracker.updates else None

    def _any_failed(self) -> bool:
        return any(task.writer.state.status == "probe_failed" for task in self._tasks)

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

    def end_test(self) -> None:
        """End the step with a test, so that what is judged at a step's end belongs to that test."""
        tracker = self._tracker
        if tracker.running and tracker.seen != self._seen_at_step_end:
            tracker.guarded(tracker.clock.end_step)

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

    def _end_replay(self, failure: str | None) -> None:
        self._set_status("replay_failed" if failure else "replayed", failure)
        self._tracker.halt()
        self._tracker.interruption = self._raise_end

    def _raise_end(self) -> None:
        raise self._on_stop("the replayed step is over", False)

    def _stop_now(self) -> None:
        if TEST_VARIABLE not in os.environ:  # Other processes may be running other tests.
            self._writer.request_stop(self._tracker.clock.step)
        self._set_status("stopped")
        self.flush()  # A pool, such as joblib's, kills all of its workers as soon as one raises.
        self._tracker.watching = False
        self._tracker.interruption = self._raise_stop

    def _raise_stop(self) -> None:
        # Raise again at the next event too, in case the script swallows this with a bare `except`.
        self._tracker.interruption = self._raise_stop
        raise self._on_stop(*(self._stop or ("another rank has the answer", False)))

    # The tracker calls these, as its `Owner`.

    def model_called(self) -> None:
        if self._stop_deadline and time.monotonic() > self._stop_deadline:
            self._stop_now()

    def step_ended(self, step: int) -> None:
        if self._tracker.closing:
            return
        self._seen_at_step_end = self._tracker.seen
        stop_step = self._writer.stop_step()
        if stop_step is not None and stop_step <= step:
            self._stop_now()
        for task in self._tasks:
            task.step_ended()

    def flush(self) -> None:
        for task in self._tasks:
            task.flush()

    def note(self, text: str) -> None:
        self._writer.note(text)

    def failed(self, error: Exception) -> None:
        record_failure(self._writer, error, self._tracker.clock.step)

    def _describe(self, state: ProcessState) -> None:
        """Fill in what is the same for every task of this process."""
        tracker = self._tracker
        world = tracker.world.refreshed()
        state.rank, state.world_size, state.distributed = world.rank, world.size, world.distributed
        state.steps, state.seen = tracker.clock.steps_begun, tracker.seen
        state.first_step = tracker.first_step
        state.modules_called, state.updates = tracker.modules_called, tracker.updates
        state.backward_passes = tracker.backward_passes
        if not state.runtime or tracker.closing:
            state.runtime = describe_runtime(tracker.paths.devices)

    def _record_ending(self, error: BaseException | None) -> None:
        if self._stop is not None:
            self._set_status("stopped")
        elif isinstance(error, KeyboardInterrupt):
            self._set_status("interrupted")
        elif error is None or _is_clean_exit(error):
            self._set_status("finished")
        else:
            self._set_status("raised", f"{type(error).__name__}: {error}"[:2000].removesuffix(": "))

    def _set_status(self, status: str, error: str | None = None) -> None:
        for state in (task.writer.state for task in self._tasks):
            if state.status == "running":
                state.status, state.error = status, error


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


def parents_step() -> int | None:
    """In a forked process: the step that its parent was in, if the parent had begun to train."""
    return _abandoned[-1].training_step if _abandoned else None


def forks_for_the_script() -> bool:
    """In a fork's hook: whether the child will run the script's code, and not only load data."""
    frames = traceback.walk_stack(sys._getframe())
    modules = {frame.f_globals.get("__name__") for frame, _ in frames}
    return modules.isdisjoint({"subprocess", "torch.utils.data.dataloader"})


def _note_fork() -> None:
    if _current is not None and not _current.follows_forks and forks_for_the_script():
        _current.note("A forked process was not observed. The command line observes those too.")


os.register_at_fork(after_in_child=_abandon_current, after_in_parent=_note_fork)
