"""compare: say whether two runs really differ, and find the first place where they part."""

from probe_compare.options import Options, check
from probe_compare.recording import choose_demo, subjobs
from probe_runner.plugin import Analysis, Run, Task, hookimpl


@hookimpl
def probe_task() -> Task:
    summary = "Say whether two runs really differ, and where they first part"
    return Task(
        "compare",
        Options,
        summary,
        needs_entrypoint=False,
        check=check,
        demo=choose_demo,
        subjobs=subjobs,
    )


@hookimpl
def probe_analyze(run: Run, options: Options) -> Analysis:
    from probe_compare.analyze import analyze

    return analyze(run, options)
