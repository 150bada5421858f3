"""checkup: several tasks in one pass over the script, with one verdict."""

from collections.abc import Mapping

from probe_checkup.options import Options, members
from probe_runner.plugin import Analysis, Task, hookimpl


@hookimpl
def probe_task() -> Task:
    summary = "Run several checks in one pass; task.NAME.OPTION sets an option of one of them"
    return Task("checkup", Options, summary, scope_lists=True, members=members)


@hookimpl
def probe_combine(members: Mapping[str, Analysis]) -> Analysis:
    from probe_checkup.analyze import combine

    return combine(members)
