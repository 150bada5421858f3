"""One task inside a probed process: its session, its place on the bus and its files."""

import contextlib
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from probe_runner.capture.bus import Subscriber
from probe_runner.capture.tracker import Tracker
from probe_runner.config.patterns import Ranges
from probe_runner.job.disk_budget import DiskBudget
from probe_runner.job.planning import Job
from probe_runner.job.session import Session
from probe_runner.store.state import ProcessState
from probe_runner.store.writer import ProcessWriter


class RunningTask:
    """`describe` fills in the part of the stored state that all of the process's tasks share."""

    def __init__(
        self,
        job: Job,
        folder: Path,
        tracker: Tracker,
        describe: Callable[[ProcessState], None],
        is_member: bool = False,
    ) -> None:
        self.writer = ProcessWriter(folder, self._describe)
        self._job = job
        self._tracker = tracker
        self._describe_process = describe
        self._is_member = is_member
        self._subscriber = Subscriber(Ranges("steps", job.settings.steps), self._failed)
        self._subscriber.has_own_steps = job.settings.steps != tracker.settings.steps
        self._context = contextlib.ExitStack()
        self._budget = DiskBudget(job.settings, self.writer, self._leave_bus)
        self.writer.on_long_step = lambda: self._budget.step_is_long(tracker.clock.step)
        tracker.bus.subscribers.append(self._subscriber)

    def sleep(self) -> None:
        """Watch only the steps that are replayed."""
        self._subscriber.dormant = True

    def start(self, request_stop: Callable[[str, bool], None]) -> None:
        job = self._job
        session = Session(job.settings, self._tracker, self._subscriber, self.writer, request_stop)

        def enter() -> None:
            context = job.plugin.hooks.probe_observe(session=session, options=job.options)
            if context is not None:
                self._context.enter_context(context)

        self._as_handler(enter)

    def finish(self) -> None:
        self._as_handler(self._context.close)

    def flush(self) -> None:
        self._as_handler(self._write)  # A row that does not fit its table fails only its task.

    def step_ended(self) -> None:
        self._as_handler(self._write_step)

    def _write_step(self) -> None:
        clock = self._tracker.clock
        if self.writer.is_behind():
            self._write()
            self._budget.step_was_written(clock.step)
        self.writer.put_counts(clock.steps_begun, self._observed_steps(), self._observed())

    def _leave_bus(self) -> None:
        """The task gets no more events, as if its chosen steps were over."""
        self._subscriber.is_done = True
        self._tracker.bus.choose(self._tracker.clock.step, self._tracker.replays)

    def _write(self) -> None:
        # A process counts as rank 0 until it joins its group, and may have recorded rows by then.
        if not self._tracker.rank_is_chosen:
            self.writer.discard()
        self.writer.put_modules(self._tracker.paths.classes)
        self.writer.flush()

    def _as_handler(self, action: Callable[[], Any]) -> None:
        self._tracker.bus.send(((self._subscriber, action),))

    def _failed(self, error: Exception) -> None:
        record_failure(self.writer, error, self._tracker.clock.step)
        if not self._is_member:
            self._tracker.halt()

    def _describe(self, state: ProcessState) -> None:
        self._describe_process(state)
        state.observed = self._observed()
        state.observed_steps = self._observed_steps()
        state.watches_calls = self._subscriber.watches_calls
        if state.watches_calls:  # A task that watches no calls applies the filters itself.
            state.unmatched = self._tracker.selection.unmatched()

    def _observed(self) -> int:
        return sum(each.observed for each in self._covered())

    def _observed_steps(self) -> int:
        return max(each.observed_steps for each in self._covered())

    def _covered(self) -> list[Subscriber]:
        """A task with members has observed whatever its members observed."""
        if self._is_member:
            return [self._subscriber]
        is_replay = self._job.settings.replay is not None
        return [each for each in self._tracker.bus.subscribers if each.dormant or not is_replay]


def record_failure(writer: ProcessWriter, error: Exception, step: int) -> None:
    state = writer.state
    if state.status == "probe_failed":
        return
    state.status = "probe_failed"
    if isinstance(error, OSError) and error.errno:
        state.error = (
            f"It cannot write to {writer.run_folder}: {error.strerror}. "
            "Free some space, or set output_dir to another folder."
        )
    else:
        trace = "".join(traceback.format_exception(error))
        state.error = f"Nothing after step {step} was seen.\n{trace}"
    writer.write_failure()
