"""The Python API: probe a block of code in the running process, or run a whole job."""

import atexit
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

from probe_runner.errors import ProbeAbort, ProbeError, StopRun, UsageError
from probe_runner.job import planning, verdict
from probe_runner.store.folders import unwritable
from probe_runner.store.run import Run

if TYPE_CHECKING:
    from probe_runner.job.observation import Observation

_COMMAND_LINE_ONLY = ("entrypoint", "args", "nproc")


class Probe:
    """Probes what runs between `start()` and `stop()`, or in a `with` block."""

    def __init__(self, job: planning.Job | None) -> None:
        self._job = job
        self._observation: Observation | None = None
        self._in_block = False
        self.run: Run | None = None

    def start(self) -> "Probe":
        if self._job is None:
            return self
        from probe_runner.job.observation import Observation, current

        if current() is not None:
            raise UsageError("A probe is already running in this process. Stop that one first.")
        folder = planning.create_folder(self._job, sys.argv)
        self._observation = Observation(self._job, folder, on_stop=self._stopped_by_task)
        self._observation.start(existing_objects=True)
        return self

    def stop(self) -> Run | None:
        """Remove every hook, write the reports and return the run."""
        self._finish(None)
        return self.run

    def __enter__(self) -> "Probe":
        self._in_block = True
        return self.start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._in_block = False
        self._finish(error)
        return self._job is not None and isinstance(error, StopRun)

    def _stopped_by_task(self, reason: str, abort: bool) -> BaseException:
        if not self._in_block:
            # No `with` block will catch this, and the user's `stop()` may never be reached.
            atexit.register(self.stop)
        return ProbeAbort(reason) if abort else StopRun(f"probe_runner stopped the run: {reason}")

    def _finish(self, error: BaseException | None) -> None:
        observation, self._observation = self._observation, None
        if observation is None:
            return
        observation.close(error)
        try:
            self.run = _conclude(observation.folder, observation.state.status)
        except OSError as cause:
            raise ProbeError(str(unwritable(observation.folder, cause))) from error
        if observation.state.status == "probe_failed" and error is None:
            raise ProbeError(observation.state.error)


def _conclude(folder: Path, status: str) -> Run:
    endings = {
        "raised": verdict.Ending("failed", "The probed code failed."),
        "interrupted": verdict.Ending("interrupted", "The probed code was interrupted."),
    }
    return verdict.conclude(folder, endings.get(status, verdict.Ending()))[0]


def probe(
    task: str = "overflow_check",
    *,
    options: Mapping[str, Any] | None = None,
    enabled: bool = True,
    **settings: Any,
) -> Probe:
    """Make a probe. `options` are the task's `task.*` keys, and `settings` the common keys."""
    if not enabled:
        return Probe(None)
    for key in _COMMAND_LINE_ONLY:
        if key in settings:
            raise UsageError(f"{key} is for the command line: a probe watches its own process.")
    job = planning.plan(task, settings, options or {})
    if not job.plugin.task.needs_entrypoint:
        raise UsageError(f"{task} watches no code. Use run_task, or: probe-runner task={task}")
    return Probe(job)


def run_task(
    task: str = "overflow_check",
    command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    *,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Run:
    """Run a job as the command line does, and return its run, whatever the verdict.

    `command` is a script, or the words that would follow `--`.
    """
    from probe_runner.launch.request import LaunchKeys, make_request
    from probe_runner.launch.run_job import run_job
    from probe_runner.launch.signals import Signals

    words = [command] if isinstance(command, str | os.PathLike) else command
    own = {key: settings.pop(key) for key in vars(LaunchKeys()) if key in settings}
    options = {
        key: each.path if isinstance(each, Run) else each for key, each in (options or {}).items()
    }
    request = make_request(task, settings, options, LaunchKeys(**own), list(map(str, words)))
    started: list[Path] = []
    with Signals() as signals:
        run_job(request, signals, started.append)
    return Run(started[0])


def step() -> None:
    """End the current step under `step_on=manual`. Otherwise, and with no probe, do nothing."""
    # Looked up, not imported: with no probe running, there is no reason to load torch.
    module = sys.modules.get("probe_runner.job.observation")
    if module is not None and (observation := module.current()) is not None:
        observation.manual_step()
