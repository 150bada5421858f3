"""Runs a sweep: checks every job, hands them to Hydra's launcher, and prints a table of them."""

import contextlib
import itertools
import math
import shutil
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from probe_runner.cli.sweep_table import write_sweep_table
from probe_runner.compose import hydra_private
from probe_runner.compose.composer import Composer
from probe_runner.compose.overrides import as_typed, quoted
from probe_runner.config.schema import escaped
from probe_runner.errors import ExitCode, UsageError
from probe_runner.launch.request import Request
from probe_runner.launch.run_job import run_job
from probe_runner.launch.signals import Signals
from probe_runner.progress import waiting
from probe_runner.report.printing import say
from probe_runner.report.text import counted
from probe_runner.store import folders
from probe_runner.store.sweeps import SWEEPS, Progress, SweepFolder

MAX_JOBS = 1000
CANCEL_SECONDS = 40


def run_sweep(composer: Composer) -> int:
    overrides = _expand(composer)
    labels = [" ".join(map(as_typed, each)) for each in overrides]
    requests = [_checked(composer, *job) for job in zip(overrides, labels, strict=True)]
    _check_launcher(composer)
    sweep = SweepFolder(_allocate(composer.config, requests[0]))
    say(f"A sweep of {counted(len(requests), 'job')} starts. Its summary will be in {sweep.path}")
    with Signals(notify=sweep.request_stop) as signals:
        _launch(composer, _Jobs(sweep, requests, labels), overrides, signals)
        sweep.remove_pickles()
        return write_sweep_table(sweep, labels)


@dataclass
class _Jobs:
    """The function that the launcher calls for each job, perhaps on another machine."""

    sweep: SweepFolder
    requests: list[Request]
    labels: list[str]

    def __call__(self, _: DictConfig) -> None:
        number = HydraConfig.get().job.num
        if self.sweep.stop_requested():
            return
        say(f"Job {number + 1} of {len(self.requests)}: {self.labels[number]}")
        with Signals() as signals, _stopping_with(self.sweep):
            progress = self._run(number, signals)
            with contextlib.suppress(OSError):  # The sweep's table then shows exit code 3.
                self.sweep.record(number, progress)

    def _run(self, number: int, signals: Signals) -> Progress:
        request, progress = self.requests[number], Progress()
        if request.run_id is not None:
            request = replace(request, run_id=f"{request.run_id} job {number}")

        def started(folder: Path) -> None:
            progress.folder = str(folder)
            self.sweep.record(number, progress)

        try:
            progress.code = int(run_job(request, signals, started))
        except UsageError as error:
            say(str(error))
            return Progress(None, int(ExitCode.REFUSED), str(error))
        except Exception as error:  # If it reached Hydra, the whole sweep would end.
            traceback.print_exc()
            return Progress(progress.folder, int(ExitCode.FAILED), f"The probe failed: {error!r}")
        return progress


@contextlib.contextmanager
def _stopping_with(sweep: SweepFolder) -> Iterator[None]:
    """Turn the sweep's request to stop into a SIGTERM for this job."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(1):
            if sweep.stop_requested():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _expand(composer: Composer) -> list[list[str]]:
    """Each job's overrides: the grid over the swept keys, in Hydra's order."""
    sweeper = composer.config.hydra.sweeper
    if not sweeper._target_.endswith(".BasicSweeper"):
        raise UsageError("Only hydra/sweeper=basic works: a job has no score for one to optimise.")
    with composer.refusing():
        preset = composer.parse([f"{key}={text}" for key, text in (sweeper.params or {}).items()])
        given = [each for each in preset + composer.overrides if not each.is_hydra_override()]
        axes = {each.get_key_element(): _axis(each) for each in given}
    if not 0 < math.prod(map(len, axes.values())) <= MAX_JOBS:
        raise UsageError(f"A sweep takes 1 to {MAX_JOBS} jobs. Change the values, or split it.")
    return [list(job) for job in itertools.product(*axes.values())]


def _axis(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
    return [f"{override.get_key_element()}={value}" for value in values]


def _checked(composer: Composer, overrides: list[str], label: str) -> Request:
    try:
        return composer.request(composer.compose(overrides))
    except UsageError as error:
        raise UsageError(f"No job was started, because `{label}` is refused. {error}") from None


def _is_slurm(config: DictConfig) -> bool:
    return config.hydra.launcher._target_.endswith(".SlurmLauncher")


def _check_launcher(composer: Composer) -> None:
    if _is_slurm(composer.config) and not (shutil.which("sbatch") and shutil.which("srun")):
        raise UsageError("Slurm's sbatch and srun are not on PATH. Run this on a login node.")


def _allocate(config: DictConfig, first: Request) -> Path:
    parent = first.plan().parent_folder.with_name(SWEEPS)
    folder = folders.allocate(Path(config.hydra.sweep.dir or parent).absolute())
    override = f"hydra.sweep.dir={quoted(escaped(folder))}"
    config.hydra.sweep.dir = escaped(folder)
    # The launcher composes each job's config again from the overrides, so they need it too.
    config.hydra.overrides.hydra.append(escaped(override))
    return folder


def _launch(composer: Composer, jobs: _Jobs, overrides: list[list[str]], signals: Signals) -> None:
    config = composer.config
    try:
        launcher = hydra_private.make_launcher(composer.loader, config, jobs)
        # Jobs in Slurm's queue cannot see a request to stop, so a signal must end this wait.
        with contextlib.ExitStack() as stack:
            if _is_slurm(config):
                stack.enter_context(signals.raising())
                stack.enter_context(waiting("waiting for Slurm's jobs"))
            launcher.launch(overrides, initial_job_idx=0)
    except (Exception, KeyboardInterrupt) as error:
        if not signals.received:
            say(f"The launcher reports: {type(error).__name__}: {error}")
        submitted = hydra_private.submitit_jobs(error)
        _await_jobs(submitted, jobs.sweep, signals, cancel=_is_slurm(config))


def _await_jobs(submitted: list[Any], sweep: SweepFolder, signals: Signals, cancel: bool) -> None:
    """Wait for the jobs that outlived their launcher. After a signal, wait only briefly."""
    while not signals.received and not all(job.done() for job in submitted):
        time.sleep(1)
    for job in submitted if cancel and signals.received else ():
        job.cancel(check=False)
    deadline = time.monotonic() + CANCEL_SECONDS
    for number, job in enumerate(submitted):
        while (
            _is_running(sweep.progress(number)) and not job.done() and time.monotonic() < deadline
        ):
            time.sleep(0.5)


def _is_running(progress: Progress) -> bool:
    return progress.folder is not None and progress.code is None
