"""Compares two recordings, and puts the verdict together."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from probe_compare import coverage, sections
from probe_compare.inputs.sides import Sides
from probe_compare.inputs.stored_run import run_facts
from probe_compare.options import NAMES, Options, locate
from probe_compare.outcome import findings as outcome_findings
from probe_compare.outcome import sections as outcome_sections
from probe_compare.outcome.judge import OutcomeJudge
from probe_compare.tensors import table
from probe_compare.tensors.comparison import RunComparison
from probe_compare.tensors.findings import in_order
from probe_runner.plugin import Analysis, Finding, Run, spans, waiting, write_csv


def analyze(run: Run, options: Options) -> Analysis:
    baseline, candidate = (_side(run, options, name) for name in NAMES)
    if isinstance(baseline, Run) and isinstance(candidate, Run) and baseline.task == "grad_probe":
        from probe_compare.gradients.findings import compare_gradients

        analysis = compare_gradients(baseline, candidate, run, options)
        facts = run_facts(baseline), run_facts(candidate)
    else:
        noisy = [run.subjobs.get(f"{name}_noise") for name in NAMES]
        usable = [each if each and not coverage.is_unfinished(each) else None for each in noisy]
        sides = Sides.open(baseline, candidate, usable)
        analysis = _compare_tensors(sides, run, options)
        analysis.notes += coverage.of_noise(noisy)
        facts = sides.plain[0].facts(), sides.plain[1].facts()
    if isinstance(baseline, Run) and isinstance(candidate, Run):
        how = sections.how_commands_differ(baseline, candidate)
        analysis.summary = f"{analysis.summary} {how}".strip()
    analysis.sections.insert(0, sections.differences_table(*facts))
    analysis.notes += coverage.of_runs(baseline, candidate, recorded_here=options.baseline is None)
    return analysis


def _side(run: Run, options: Options, name: str) -> Run | Path:
    folder = getattr(options, name)
    return locate(name, str(run.path / name) if folder is None else folder)


def _compare_tensors(sides: Sides, run: Run, options: Options) -> Analysis:
    coverage.refuse_unlike_sides(sides)
    outcome = OutcomeJudge(sides, options)
    with waiting("comparing") as advance, _no_cycle_collection():
        write_csv(run.path / outcome_sections.FILE, outcome_sections.frames(outcome.rows()))
        comparison = RunComparison(outcome, options, advance)
        write_csv(run.path / table.FILE, table.frames(comparison.pieces()))
    coverage.refuse_unlike_steps(comparison)
    pairing = list(outcome_sections.pairing(outcome.pairing))
    if reason := coverage.why_not_comparable(comparison):
        return Analysis(sections=pairing, failure=f"The runs are not comparable: {reason}")
    findings = _findings(comparison)
    first = next((finding for finding in findings if finding.reaches("high")), None)
    return Analysis(
        findings + coverage.findings(comparison, parted=first is not None),
        [
            *outcome_sections.figures(outcome, first),
            *sections.sections(comparison.totals, first),
            *pairing,
        ],
        coverage.notes(comparison, first),
        f"{outcome_sections.opening(outcome, first)} {_summary(comparison)}".strip(),
    )


def _findings(comparison: RunComparison) -> list[Finding]:
    """The call that explains the outcome, or else what the outcome shows by itself."""
    outcome, findings = comparison.outcome, in_order(comparison.found)
    fault, first = outcome.fault, next((each for each in findings if each.reaches("high")), None)
    if fault is None or any(each.kind == "random" for each in findings):
        return findings + outcome_findings.remarks(outcome)
    if first is None:
        return [outcome_findings.of_fault(outcome, fault), *outcome_findings.remarks(outcome)]
    if fault.kind == "weights" and first.step == fault.step:
        return [outcome_findings.of_fault(outcome, fault), *findings]
    if fault.is_scaled_gradient and first.step == fault.step:
        first.message += f" As a result, {outcome_findings.factor_sentence(fault.factor)}."
    return findings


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
    if not counts:
        return ""
    ranks = f" of rank {spans(comparison.ranks)}" if comparison.ranks != [0] else ""
    basis = " on statistics alone" if comparison.sides.statistics_only else ""
    steps = f"step{'s' * (len(totals.by_step) > 1)} {spans(totals.by_step)}"
    return f"Compared the tensors of {steps}{ranks}{basis}: {', '.join(counts)}."
