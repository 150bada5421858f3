"""train_check: finds the faults of a training loop that never make a NaN."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from probe_runner.plugin import Analysis, Run, Task, hookimpl
from probe_train_check.options import Options

if TYPE_CHECKING:
    from probe_runner.observing import Session


@hookimpl
def probe_task() -> Task:
    summary = "Find silent faults of the loop: stale gradients, wrong losses and modes, leaks"
    return Task("train_check", Options, summary, demo="probe_train_check.demo")


@hookimpl
def probe_observe(session: "Session", options: Options) -> AbstractContextManager[object]:
    from probe_train_check.observe import observe

    return observe(session, options)


@hookimpl
def probe_analyze(run: Run) -> Analysis:
    from probe_train_check.analyze import analyze

    return analyze(run)
