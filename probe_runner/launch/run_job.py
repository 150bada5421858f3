"""Runs one job: its folder, its command, its report."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from probe_runner.errors import ExitCode, UsageError
from probe_runner.job import planning, verdict
from probe_runner.launch import multinode, subjobs
from probe_runner.launch.final_report import report_job
from probe_runner.launch.request import Request
from probe_runner.launch.signals import Signals
from probe_runner.launch.supervisor import supervise
from probe_runner.report.printing import say
from probe_runner.store import files

_DEMO = (
    "This is the bundled demo, because no script was named. "
    "To probe your own script: probe-runner task={task} -- train.py --your-args"
)


def run_job(
    request: Request, signals: Signals, started: Callable[[Path], None] = lambda folder: None
) -> int:
    """Return the exit code. `started` is called with the job's folder as soon as that exists.

    A job that is refused raises UsageError and leaves no folder.
    """
    job = request.plan()
    if request.is_demo:
        say(_DEMO.format(task=request.task))
    if not request.command:
        return _run_in_parent(job, request.literal, signals, started)
    rendezvous = multinode.find_rendezvous(request)
    node = multinode.join(request, job, rendezvous) if rendezvous else None
    folder = node.folder if node else planning.create_folder(job, request.command)
    started(folder)
    try:
        if node and rendezvous:
            return multinode.run_node(request, node, rendezvous.size, signals)
        ending = supervise(request.command, folder, folder / files.LOG, signals)
        return report_job(folder, ending, signals)
    except (UsageError, OSError) as error:  # The command has run, so this is not exit code 2.
        say(f"Cannot finish the job in {folder}. {error}")
        return ExitCode.FAILED


def _run_in_parent(
    job: planning.Job, literal: list[str], signals: Signals, started: Callable[[Path], None]
) -> int:
    """Run a task that watches no script. If it refuses its input, remove its new folders."""
    parent = job.parent_folder
    new = [path for path in (parent, *parent.parents) if not os.path.exists(path)]
    folder = planning.create_folder(job, literal)
    started(folder)
    if subjobs.wanted(job, {}):
        try:
            return report_job(folder, subjobs.run_all(job, folder, literal, signals), signals)
        except (UsageError, OSError) as error:  # The command has run, so this is not exit code 2.
            return report_job(folder, verdict.Ending("failed", str(error)), signals)
    try:
        return report_job(folder, verdict.Ending(), signals)
    except UsageError:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # Another job may be using these folders by now.
            for path in new:
                path.rmdir()
        raise
