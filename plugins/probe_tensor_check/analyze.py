"""Merges the ranks' findings, and sums up what was recorded."""

from collections.abc import Hashable
from typing import Any

from probe_runner.plugin import Analysis, Finding, Run, counted, merge_by_site
from probe_tensor_check import sections
from probe_tensor_check.options import Options


def analyze(run: Run, options: Options) -> Analysis:
    calls = sections.count_calls(run)
    parts = [
        sections.flagged_table(run, options),
        *sections.range_charts(run, options),
        sections.dtype_table(calls),
    ]
    return Analysis(
        findings=merge_ranks(run.reported),
        sections=[part for part in parts if part is not None],
        summary=_summary(run, options, sum(calls.values())),
    )


def merge_ranks(findings: list[Finding]) -> list[Finding]:
    """One finding for a call site, with its count over all ranks."""
    return merge_by_site(_cause_first(findings), _merge_key)


def _merge_key(finding: Finding) -> Hashable:
    """NaN and +Inf, which are the `high` kinds, make one finding at a call site."""
    kind = "non_finite" if finding.severity == "high" else finding.kind
    return finding.site, kind, finding.severity


def _cause_first(findings: list[Finding]) -> list[Finding]:
    """By step, then by rank, then as they ran.

    Ranks share no clock, so within a step the rank that went bad in the earliest phase comes first.
    Between two such ranks, one that made its bad value comes before one that was given it. A
    rank whose first bad value came through a collective is last.
    """
    in_order = sorted(findings, key=lambda each: each.details["seq"])
    onsets: dict[Hashable, tuple[Any, ...]] = {}
    for each in in_order:
        step, phase = each.moment
        onset = step, each.details.get("received", False), phase, not each.details["made_here"]
        onsets.setdefault((each.severity, each.step, each.rank), (*onset, each.details["seq"]))
    return sorted(in_order, key=lambda each: onsets[each.severity, each.step, each.rank])


def _summary(run: Run, options: Options, calls: int) -> str:
    rows = sum(batch.num_rows for batch in run.batches("records", ["seq"]))
    steps = max((process.state.observed_steps for process in run.processes), default=0)
    sought = "NaN and Inf"
    if options.mode == "overflow":
        sought = f"NaN, Inf and values outside {options.target_dtype}"
    # Calls are summed every few seconds, so a process that died has not stored its last ones.
    at_least = "at least " * any(each.state.status == "running" for each in run.processes)
    return (
        f"Checked {at_least}{counted(calls, 'call')} in {counted(steps, 'step')} for {sought}, "
        f"and recorded {counted(rows, 'tensor')}."
    )
