"""guard: stays on for the whole run, and replays the step that goes bad under overflow_check."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from probe_guard.options import TRACER, Options
from probe_runner.plugin import Analysis, Run, Task, hookimpl

if TYPE_CHECKING:
    from probe_runner.observing import Session


@hookimpl
def probe_task() -> Task:
    return Task(
        "guard",
        Options,
        "Watch a whole run at next to no cost, and replay the step that makes a NaN or Inf",
        members=lambda options, settings: {TRACER: settings.steps},
        members_sleep=True,
    )


@hookimpl
def probe_observe(session: "Session", options: Options) -> AbstractContextManager[None] | None:
    from probe_guard.observe import observe

    # With `replay`, the bad step is known already, and the tracer alone has work to do.
    return None if session.settings.replay else observe(session, options)


@hookimpl
def probe_combine(run: Run, members: Mapping[str, Analysis]) -> Analysis:
    from probe_guard.analyze import combine

    return members[TRACER] if run.settings.replay else combine(run, members[TRACER])
