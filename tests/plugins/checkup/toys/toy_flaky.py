"""A task that fails where it is told to."""

from contextlib import nullcontext
from dataclasses import dataclass

from probe_runner.plugin import Task, hookimpl


@dataclass
class Options:
    fails_in: str = "handler"


def fail_if(options, place):
    if options.fails_in == place:
        raise RuntimeError(f"planted in the {place}")


@hookimpl
def probe_task():
    return Task("flaky", Options)


@hookimpl
def probe_observe(session, options):
    fail_if(options, "start")
    table = session.table("records", {"step": "int"})

    def after_call(call):
        table.append(("no number" if options.fails_in == "table" else call.step,))
        fail_if(options, "handler")

    session.subscribe(after_call=after_call)
    return nullcontext()


@hookimpl
def probe_analyze(options):
    fail_if(options, "analysis")
