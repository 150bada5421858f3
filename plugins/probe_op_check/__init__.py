"""op_check: prove a new operator before it goes into a model."""

from probe_op_check.options import Options, check_targets
from probe_runner.plugin import Analysis, Run, Task, hookimpl


@hookimpl
def probe_task() -> Task:
    return Task(
        "op_check",
        Options,
        summary="Check an operator's values, gradients, sharding and speed against a reference",
        needs_entrypoint=False,
        check=check_targets,
    )


@hookimpl
def probe_analyze(run: Run, options: Options) -> Analysis:
    from probe_op_check.analyze import analyze

    return analyze(run, options)
