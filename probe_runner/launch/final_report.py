"""Ends a job with its report, in its folder and in the terminal."""

import shlex
import signal
from pathlib import Path

from probe_runner.errors import ExitCode
from probe_runner.job import verdict
from probe_runner.job.hooks import Analysis, load_plugin
from probe_runner.launch.signals import Signals
from probe_runner.report.printing import say
from probe_runner.store.run import Run


def report_job(folder: Path, ending: verdict.Ending, signals: Signals) -> int:
    """Analyse, write and print the report, and return the exit code.

    A task that runs no script may still refuse its input here, with UsageError.
    """
    from probe_runner.report.terminal import print_report

    try:
        run, analysis = _conclude(folder, ending, signals)
    except OSError as error:
        say(
            f"Cannot write the report in {folder}: {error.strerror}. The data written so far is "
            f"kept. Make room, then run: probe-runner --report {shlex.quote(str(folder))}"
        )
        return ExitCode.FAILED
    print_report(run, analysis.sections)
    return verdict.exit_code(run)


def _conclude(folder: Path, ending: verdict.Ending, signals: Signals) -> tuple[Run, Analysis]:
    run = Run(folder)
    if load_plugin(run.task).task.needs_entrypoint:
        return _after_command(run, ending, signals)
    if ending.status != "finished":  # A subjob did not finish, so there is nothing to analyse.
        return verdict.conclude(folder, ending, Analysis())
    try:
        with signals.raising():
            if not signals.received:
                return verdict.conclude(folder, ending)
    except KeyboardInterrupt:
        pass
    return verdict.conclude(folder, verdict.Ending("interrupted", signals.reason), Analysis())


def _after_command(run: Run, ending: verdict.Ending, signals: Signals) -> tuple[Run, Analysis]:
    try:
        # Only Ctrl-C interrupts the analysis. A scheduler may repeat its SIGTERM, but it leaves
        # time for the analysis before it kills the job.
        with signals.raising(only=signal.SIGINT):
            return verdict.conclude(run.path, ending)
    except KeyboardInterrupt:
        failure = f"The analysis was interrupted. Finish it with: probe-runner --report {run.path}"
        return verdict.conclude(run.path, ending, Analysis(run.reported, failure=failure))
