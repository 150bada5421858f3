"""Runs the check, and says what it found and what it could not see."""

from collections import Counter
from collections.abc import Iterator

from probe_op_check.cases.case import sizes_text
from probe_op_check.cases.generate import MAX_GRID
from probe_op_check.exports import write_exports
from probe_op_check.findings import findings_of, ran, verdict
from probe_op_check.options import Options
from probe_op_check.pool import WorkerError, open_pool
from probe_op_check.runner import CaseResult, SuiteResult, check_all
from probe_op_check.sections import sections
from probe_runner.plugin import Analysis, Run, listed


def analyze(run: Run, options: Options) -> Analysis:
    seed = run.settings.seed or 0
    try:
        with open_pool(options, seed, run.path) as pool:
            results = check_all(pool, options)
    except WorkerError as error:
        return Analysis(failure=str(error))
    analysis = Analysis(
        findings=[each for checked in results for each in findings_of(checked, options, seed)],
        sections=sections(results, options),
        notes=[f"{x.name}: {note}." for x in results for note in _notes(x, options)],
        summary=" ".join(map(_summary, results)),
        failure="\n".join(each for x in results for each in _failures(x, options)) or None,
    )
    write_exports(run.path, results, analysis)
    return analysis


def _summary(checked: SuiteResult) -> str:
    count = len(ran(checked.tried))
    failed = sum(each.outcome.failed for each in checked.tried)
    share = f"{failed} of {count}" if failed else count
    return f"{checked.name} {verdict(checked)} ({share} case{'s' * (count != 1)})."


def _failures(checked: SuiteResult, options: Options) -> Iterator[str]:
    """The checks that were asked for and never ran. Each makes the job fail."""
    calls = [each for each in checked.unsharded if "rejected" not in each.case.traits]
    filled = [each for each in calls if not each.case.is_empty] or calls
    if filled and not ran(filled) and not checked.causes:
        cases = "case that holds data" if ran(calls) else "case"
        yield (
            f"Every {cases} of {checked.name} was skipped, most often because {_reason(filled)}. "
            "Check that the inputs and task.dtypes suit it."
        )
    elif checked.sharded and not ran(checked.sharded) and not checked.causes:
        yield f"Every sharded case of {checked.name} was skipped: {_reason(checked.sharded)}."
    elif options.min_speedup and checked.timed and not ran(checked.timed):
        yield f"task.min_speedup is not proven for {checked.name}: {_reason(checked.timed)}."


def _reason(skips: list[CaseResult]) -> str:
    return Counter(each.outcome.message for each in skips).most_common(1)[0][0].rstrip(".")


def _notes(checked: SuiteResult, options: Options) -> Iterator[str]:
    total = len(checked.tried)
    if skips := [each for each in checked.tried if each.outcome.status == "skip"]:
        unchecked = {each.case.dtype for each in skips} - {x.case.dtype for x in ran(checked.tried)}
        groups = [f"all of {dtype}" for dtype in sorted(unchecked)]
        groups += [each.label for each in skips if each.case.dtype not in unchecked]
        yield (
            f"{len(skips)} of {total} cases were skipped ({listed(groups, 4)}), "
            f"most often because {_reason(skips)}"
        )
    gaps = Counter(gap for each in checked.tried for gap in each.outcome.gaps)
    yield from (f"in {count} of {total} cases, {gap}" for gap, count in gaps.most_common(5))
    if not checked.has_reference:
        yield "with no reference, it was compared with itself in float64, so a wrong formula passes"
    if not options.backward:
        yield "gradients were not checked (task.backward=false)"
    if checked.grid_size > MAX_GRID and not options.case:
        yield f"{MAX_GRID} of {checked.grid_size} combinations of arguments were sampled"
    if checked.sharded and options.device != "cpu":
        yield "sharded cases ran on the CPU"
    for each in checked.timed:
        if each.outcome.status != "pass":
            yield f"{sizes_text(each.case.sizes)} was not timed: {each.outcome.message.rstrip('.')}"
        yield from each.outcome.gaps
