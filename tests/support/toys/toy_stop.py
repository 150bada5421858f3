"""A task that records nothing, and stops the run when rank 0 ends a chosen step."""

import contextlib
import os
from dataclasses import dataclass

from probe_runner.plugin import Task, hookimpl


@dataclass
class Options:
    at: int = -1


@hookimpl
def probe_task():
    return Task("stopper", Options, "Stops at a step.")


@hookimpl
def probe_observe(session, options):
    def step_end(step):
        if step == options.at and os.environ.get("RANK", "0") == "0":
            session.stop("Told to stop.")

    session.subscribe(after_call=lambda call: None, step_end=step_end)
    return contextlib.nullcontext()
