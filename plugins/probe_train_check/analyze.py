"""Joins the ranks' findings and verdicts, and compares what the ranks were fed."""

from collections import Counter
from typing import Any

from probe_runner.plugin import Analysis, Finding, Run, merge_by_site, site_details, spans
from probe_train_check.sections import sections
from probe_train_check.verdicts import FAILED, INPUTS_TABLE, SKIPPED, TABLE, VERDICTS, Verdict

MIN_EQUAL_CALLS = 3

_NO_TRAINING = "train_check needs a backward pass or an optimizer's step, and saw neither."
_ONE_RANK = "repeated_batches: only one rank was watched, so the ranks' inputs were not compared."
_NO_OPTIMIZER = (
    "No torch.optim optimizer took a step, so the rules about updates could not be checked."
)


def analyze(run: Run) -> Analysis:
    across_ranks, notes = _compare_ranks(run)
    found = [*run.reported, *across_ranks]
    verdicts = _verdicts(run, found)
    order = {each.kind: number for number, each in enumerate(verdicts)}
    findings = merge_by_site(sorted(found, key=lambda each: order.get(each.kind, 0)))
    notes += _skipped(verdicts)
    if not any(process.state.observed for process in run.processes):
        return Analysis(findings, sections(verdicts), failure=_NO_TRAINING)
    if not any(process.state.updates for process in run.processes):
        notes.append(_NO_OPTIMIZER)
    counts = Counter(each.verdict for each in verdicts)
    outcomes = ", ".join(f"{counts[each]} {each}" for each in VERDICTS if counts[each])
    return Analysis(findings, sections(verdicts), notes, f"{len(verdicts)} rules: {outcomes}.")


def _skipped(verdicts: list[Verdict]) -> list[str]:
    kinds: dict[str, list[str]] = {}
    for each in verdicts:
        if each.verdict == SKIPPED:
            kinds.setdefault(each.reason, []).append(each.kind)
    return [f"{', '.join(listed)}: {reason}" for reason, listed in kinds.items()]


def _verdicts(run: Run, findings: list[Finding]) -> list[Verdict]:
    """Each rule's worst verdict among the ranks, in the order of the rules."""
    rows = run.table(TABLE)
    if rows.empty:
        return []
    worst: dict[str, Verdict] = {}
    for row in rows.drop_duplicates(["rank", "kind"], keep="last").itertuples():
        verdict = Verdict(row.kind, row.purpose, row.verdict, row.reason)
        known = worst.setdefault(row.kind, verdict)
        worst[row.kind] = min(known, verdict, key=lambda each: VERDICTS.index(each.verdict))
    for finding in reversed(findings):
        worst[finding.kind] = worst[finding.kind]._replace(verdict=FAILED, reason=finding.message)
    return list(worst.values())


def _compare_ranks(run: Run) -> tuple[list[Finding], list[str]]:
    inputs, findings, notes = run.table(INPUTS_TABLE), [], []
    for _, rows in [] if inputs.empty else inputs.groupby("group"):
        digests = rows.groupby("rank")["digest"].agg(tuple)
        calls = min(map(len, digests))
        ranks_by_inputs: dict[tuple[str, ...], list[int]] = {}
        for rank, each in digests.items():
            ranks_by_inputs.setdefault(each[:calls], []).append(rank)
        shared, ranks = max(ranks_by_inputs.items(), key=lambda item: len(item[1]))
        if len(digests) < 2:
            notes = [_ONE_RANK]
        elif len(ranks) > 1 and calls >= MIN_EQUAL_CALLS:
            findings.append(_equal_inputs(rows.iloc[0], ranks, shared))
    return findings, notes


def _equal_inputs(first: Any, ranks: list[int], digests: tuple[str, ...]) -> Finding:
    message = (
        f"Ranks {spans(ranks)} fed the model the same inputs in its first {len(digests)} calls, "
        "so they do the work of one."
    )
    varies = len(set(digests)) > 1
    if not varies:
        message += " That is deliberate if one fixed batch is meant, as in a benchmark."
    file, line = (first["file"], int(first["line"])) if first["line"] > 0 else (None, None)
    remedy = "Give the DataLoader a DistributedSampler, or add the rank to the data's seed."
    return Finding(
        "high" if varies else "medium", "repeated_batches", message, step=int(first["step"]),
        file=file, line=line, details={**site_details(file, line), "remedy": remedy},
    )  # fmt: skip
