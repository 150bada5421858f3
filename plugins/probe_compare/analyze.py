"""Compares two recordings, and puts the verdict together."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from probe_compare import sections
from probe_compare.inputs.msprobe import Dump
from probe_compare.inputs.records import Recording
from probe_compare.inputs.stored_run import StoredRun, run_facts
from probe_compare.options import Options, locate
from probe_compare.tensors import coverage, table
from probe_compare.tensors.comparison import RunComparison
from probe_compare.tensors.findings import in_order
from probe_runner.plugin import Analysis, Run, spans, waiting, write_csv


def analyze(run: Run, options: Options) -> Analysis:
    baseline, candidate = (
        locate("baseline", options.baseline),
        locate("candidate", options.candidate),
    )
    if isinstance(baseline, Run) and isinstance(candidate, Run) and baseline.task == "grad_probe":
        from probe_compare.gradients.findings import compare_gradients

        analysis = compare_gradients(baseline, candidate, run, options)
        facts = run_facts(baseline), run_facts(candidate)
    else:
        sides = _open(baseline, candidate), _open(candidate, baseline)
        analysis = _compare_tensors(*sides, run, options)
        facts = sides[0].facts(), sides[1].facts()
    analysis.sections.append(sections.differences_table(sections.differences(*facts)))
    analysis.notes += coverage.of_run("baseline", baseline) + coverage.of_run(
        "candidate", candidate
    )
    return analysis


def _open(side: Run | Path, other: Run | Path) -> Recording:
    return StoredRun(side) if isinstance(side, Run) else Dump(side, isinstance(other, Run))


def _compare_tensors(
    baseline: Recording, candidate: Recording, run: Run, options: Options
) -> Analysis:
    with waiting("comparing") as advance, _no_cycle_collection():
        comparison = RunComparison(baseline, candidate, options, advance)
        coverage.refuse_unlike_sides(comparison)
        write_csv(run.path / table.FILE, table.frames(comparison.pieces()))
    coverage.refuse_nothing_in_common(comparison)
    findings = in_order(comparison.found)
    first = next((finding for finding in findings if finding.reaches("high")), None)
    return Analysis(
        findings + coverage.findings(comparison, parted=first is not None),
        list(sections.sections(comparison.totals, first)),
        coverage.notes(comparison, first),
        _summary(comparison),
    )


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """A step makes many objects and no cycles, so looking for cycles only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _summary(comparison: RunComparison) -> str:
    totals = comparison.totals
    counts = [
        f"{count:,} {name}"
        for name, count in zip(table.GRADES, totals.grades, strict=True)
        if count
    ]
    ranks = f" of rank {spans(comparison.ranks)}" if comparison.ranks != [0] else ""
    basis = " on statistics alone" if comparison.statistics_only else ""
    return (
        f"Compared the tensors of step {spans(totals.by_step)}{ranks}{basis}: {', '.join(counts)}."
    )
