"""Runs the jobs that a task asks for, one after the other, each in a folder inside the task's."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from probe_runner.errors import UsageError
from probe_runner.job import planning, verdict
from probe_runner.job.hooks import Subjob
from probe_runner.launch.command import build_command, is_program
from probe_runner.launch.signals import Signals
from probe_runner.launch.supervisor import supervise
from probe_runner.report.printing import say
from probe_runner.store import files
from probe_runner.store.run import Run

# How much of the end of its log is quoted when a subjob fails.
LOG_BYTES = 2000


def wanted(job: planning.Job, finished: dict[str, Run]) -> list[Subjob]:
    ask = job.plugin.task.subjobs
    asked = ask(job.options, job.settings, finished) if ask else ()
    return [subjob for subjob in asked if subjob.name not in finished]


def plan(
    job: planning.Job, subjob: Subjob, literal: Sequence[str]
) -> tuple[planning.Job, list[str]]:
    """Check a subjob, and return it with its command. Nothing is written."""
    settings: dict[str, Any] = {**vars(job.settings), "ignore": [], **subjob.settings}
    if literal and settings["entrypoint"] != job.settings.entrypoint:
        if is_program(literal[0]):
            raise UsageError(
                f"The {subjob.name}'s entrypoint replaces a script, and {literal[0]} is a program. "
                "Name the script itself after --."
            )
        settings["args"], literal = [*literal[1:], *settings["args"]], []
    planned = planning.plan(subjob.task, settings, subjob.options)
    return planned, build_command(planned.settings, literal)


def run_all(
    job: planning.Job, folder: Path, literal: Sequence[str], signals: Signals
) -> verdict.Ending:
    """Stop at an interruption, or at the first required subjob that fails."""
    finished: dict[str, Run] = {}
    while not signals.received and (waiting := wanted(job, finished)):
        subjob = waiting[0]
        say(f"Starting the run {subjob.name}.")
        run = _run(*plan(job, subjob, literal), folder / subjob.name, signals)
        finished[subjob.name] = run
        if subjob.required and run.status in ("failed", "interrupted"):
            return verdict.Ending(run.status, _failure(subjob, run))
    return verdict.Ending("interrupted", signals.reason) if signals.received else verdict.Ending()


def _run(job: planning.Job, command: list[str], folder: Path, signals: Signals) -> Run:
    folder.mkdir()
    planning.describe_job(job, folder, command)
    # The task chose how many steps a subjob records, so the size of a long run is of no interest.
    ending = supervise(command, folder, folder / files.LOG, signals, forecasts=False)
    return verdict.conclude(folder, ending)[0]


def _failure(subjob: Subjob, run: Run) -> str:
    log = run.path / files.LOG
    head = f"The {subjob.name} did not finish. {run.report['error']}"
    return "\n".join([head, *_last_lines(log), f"Its log is {log}"])


def _last_lines(log: Path) -> list[str]:
    if not log.exists():
        return []
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - LOG_BYTES, 0))
        return file.read().decode(errors="replace").splitlines()
