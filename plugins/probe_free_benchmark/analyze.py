"""Turns the stored checks into findings, and says what was not checked."""

import pandas as pd

from probe_free_benchmark import sections
from probe_free_benchmark.findings import PLACE, Totals, find, read_totals
from probe_free_benchmark.options import Options
from probe_runner.plugin import Analysis, Run, counted, merge_by_site, write_csv


def analyze(run: Run, options: Options) -> Analysis:
    totals, skips = read_totals(run), _skips(run)
    notes = _skip_notes(skips) + _option_notes(run, options)
    # What a narrow dtype has lost comes first, since it may be why a later call is unstable.
    in_order = sorted(run.reported, key=lambda finding: finding.moment)
    in_order.sort(key=lambda finding: not finding.reaches("high"))
    narrow = merge_by_site(in_order, lambda each: (each.kind, each.file, each.line))
    if totals is None and narrow:
        return Analysis(narrow, sections.skipped(skips), notes)
    if totals is None:
        failure = "No call could be checked. The notes say what was skipped, and why."
        return Analysis(sections=sections.skipped(skips), notes=notes, failure=failure)
    findings, by_chance = find(totals, options)
    write_csv(run.path / "bits_lost.csv", sections.by_site(totals))
    shown = [*sections.checked(totals, options), *sections.skipped(skips)]
    notes += _set_aside_notes(totals, by_chance)
    return Analysis(narrow + findings, shown, notes, _summary(totals, skips))


def _skips(run: Run) -> pd.DataFrame:
    keys = ["reason", "perturbation", "op"]
    skips = run.table("skips", [*keys, "calls"]).fillna({"perturbation": ""})
    return skips.groupby(keys, as_index=False).calls.sum()


def _summary(totals: Totals, skips: pd.DataFrame) -> str:
    places = totals.places
    return (
        f"Checked {places.calls.sum():,} calls at {places.groupby(PLACE).ngroups:,} call sites "
        f"with {', '.join(sorted(set(places.perturbation)))}, and skipped "
        f"{skips.calls[skips.perturbation == ''].sum():,}."
    )


def _skip_notes(skips: pd.DataFrame) -> list[str]:
    notes = []
    for purpose, rows in skips.groupby("perturbation"):
        counts = rows.groupby("reason").calls.sum().sort_values(ascending=False)
        reasons = "; ".join(f"{calls:,} because {reason}" for reason, calls in counts.items())
        what = {"": "Calls skipped", "fix": "Calls not fixed"}.get(purpose)
        notes.append(f"{what or f'Calls skipped by {purpose}'}: {reasons}.")
    return notes


def _option_notes(run: Run, options: Options) -> list[str]:
    notes = []
    if len(options.phases) == 1:
        notes.append(f"Only the {options.phases[0]} was checked.")
    if "to_cpu" in options.perturb:
        notes.append("For a call that is on the CPU already, to_cpu tests no more than no_change.")
    if options.fix:
        fixed = int(run.table("fixes", ["calls"]).calls.sum())
        notes.append(f"task.fix changed the run: {fixed:,} calls got a higher-precision result.")
        if fixed and "backward" in options.phases and run.level != "L2":
            notes.append("The backward of a fixed call runs in that precision, and is not checked.")
    return notes


def _set_aside_notes(totals: Totals, by_chance: int) -> list[str]:
    aside = totals.places[totals.places.set_aside != ""].groupby("set_aside").checks.sum()
    notes = [f"Not judged, as {reason}: {checks:,} checks." for reason, checks in aside.items()]
    if by_chance:
        sites = counted(by_chance, "call site")
        notes.append(f"{sites} lost many bits no more often than chance explains.")
    return notes
