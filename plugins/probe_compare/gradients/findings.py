"""Compares two grad_probe runs, and names the first step and parameter that part."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from probe_compare.gradients import sections as gradient_sections
from probe_compare.gradients.pairs import SIDES, add_agreement, measure, read_side, same, whole
from probe_compare.inputs.resuming import resumed_shifts, shift_notes
from probe_compare.options import Options
from probe_compare.outcome.findings import factor_sentence
from probe_runner.plugin import Analysis, Finding, Run, counted, site_details, spans

# Rounding errors grow from step to step. An error this many times all earlier ones is a fault.
LEAP = 10.0
MIN_LATE_ERROR = 0.01
# A fault reaches other gradients too, such as through clipping, but is smaller there. So the
# origin's error is at least this share of the largest.
NEAR_LARGEST = 0.3
MAX_LISTED = 50

# What only one side has: steps, ranks or parameters, by the kind and the side.
Unmatched = defaultdict[tuple[str, str], set[Any]]


def compare_gradients(baseline: Run, candidate: Run, run: Run, options: Options) -> Analysis:
    unmatched: Unmatched = defaultdict(set)
    shifts = resumed_shifts(baseline, candidate)
    pairs = _pair(baseline, candidate, shifts, options, unmatched)
    notes = shift_notes(shifts) + _unmatched_notes(unmatched) + _level_notes(baseline, candidate)
    notes += _rename_notes(baseline, options)
    if pairs.empty:
        failure = "The runs have no gradient of the same rank, step and parameter to compare."
        return Analysis(notes=notes, failure=failure)
    pairs["order"] = _running_order(pairs, candidate)
    _judge(pairs, options)
    if (pairs["verdict"] == "skipped").any():
        steps = spans(pairs.loc[pairs["verdict"] == "skipped", "step"])
        notes.append(f"Both runs skipped step {steps}, which was not judged.")
    findings = _first_parting(pairs, candidate)
    gradient_sections.write_tables(run, pairs)
    sections = gradient_sections.build(pairs, findings[0] if findings else None)
    return Analysis(findings + _unmatched_findings(unmatched), sections, notes, _summary(pairs))


def _pair(
    baseline: Run, candidate: Run, shifts: tuple[int, int], options: Options, unmatched: Unmatched
) -> pd.DataFrame:
    parts = []
    for rank in sorted({*baseline.ranks, *candidate.ranks}):
        ours, theirs = (
            read_side(baseline, rank, shifts[0], options),
            read_side(candidate, rank, shifts[1]),
        )
        if ours.empty or theirs.empty:
            if len(ours) or len(theirs):
                unmatched["rank", "baseline" if len(ours) else "candidate"].add(rank)
            continue
        for side, one, other in (("baseline", ours, theirs), ("candidate", theirs, ours)):
            shared = one["step"].isin(other["step"])
            unmatched["step", side].update(one.loc[~shared, "step"].unique())
            alone = shared & ~_keys(one).isin(_keys(other))
            unmatched["parameter", side].update(one.loc[alone, "name"].unique())
        if names := _resharded(baseline, candidate, rank, options):
            unmatched["shard", ""].update(names)
            ours = _with_whole(baseline, ours, names, shifts[0], options)
            theirs = _with_whole(candidate, theirs, names, shifts[1], None)
        pairs = measure(ours, theirs).assign(rank=rank)
        if len(pairs):
            add_agreement(pairs, (baseline, candidate), rank, shifts, options)
            parts.append(pairs)
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def _with_whole(
    run: Run, rows: pd.DataFrame, names: list[str], shift: int, options: Options | None
) -> pd.DataFrame:
    """Join the shards of these parameters, or leave them out if a rank was not recorded."""
    cut = rows["name"].isin(names)
    if len(run.ranks) < run.processes[0].state.world_size:
        return rows[~cut]
    return pd.concat([rows[~cut], whole(run, rows[cut], shift, options)], ignore_index=True)


def _keys(rows: pd.DataFrame) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(rows[["step", "repeat", "name"]])


def _resharded(baseline: Run, candidate: Run, rank: int, options: Options) -> list[str]:
    """The parameters of which this rank holds another piece in each run."""
    ours, theirs = (
        side.table("parameters", ["name", "shards"], rank) for side in (baseline, candidate)
    )
    shards = dict(zip(theirs["name"], theirs["shards"], strict=True))
    names = map(options.renamed, ours["name"])
    return [
        n for n, count in zip(names, ours["shards"], strict=True) if shards.get(n, count) != count
    ]


def _running_order(pairs: pd.DataFrame, candidate: Run) -> pd.Series:
    """Innermost modules in the order in which they ran. Other parameters follow their neighbour."""
    ran = list(candidate.table("modules", ["module"])["module"].unique())
    outer = {path.rpartition(".")[0] for path in ran}
    order = {path: number for number, path in enumerate(ran) if path not in outer}
    modules = pairs.drop_duplicates("name").set_index("name")["module_candidate"]
    places = modules.map(order).astype(float).ffill().fillna(-1).rank(method="first")
    return pairs["name"].map(places)


def _judge(pairs: pd.DataFrame, options: Options) -> None:
    """Add `limit`, and `verdict`: identical, close, drifted, parted or skipped."""
    skipped = pairs["skipped_baseline"] & pairs["skipped_candidate"]
    unlike = ~same(pairs, "shape") | ~same(pairs, "skipped") | ~same(pairs, "bad")
    pairs["error"] = pairs["error"].mask(skipped | unlike)
    floor, pairs["limit"] = _limits(pairs, options)
    over = ~pairs["identical"] if options.exact else ~skipped & (pairs["error"] > pairs["limit"])
    pairs["verdict"] = np.select(
        [unlike & ~skipped | over, skipped, pairs["identical"], pairs["error"] > floor],
        ["parted", "skipped", "identical", "drifted"],
        "close",
    )


def _limits(pairs: pd.DataFrame, options: Options) -> tuple[Any, Any]:
    """The errors past which a pair has drifted, and past which it has parted."""
    if options.exact or options.tolerance is not None:
        return (0.0, 0.0) if options.exact else (options.tolerance, options.tolerance)
    earlier = pairs["step"].map(pairs.groupby("step")["error"].max().fillna(0).cummax().shift())
    # Runs that have had identical gradients round in the same way, so their limit is lower.
    in_part = (pairs["identical"] & (pairs["norm_baseline"] > 0)).groupby(pairs["step"])
    alike = (earlier == 0) | (earlier.isna() & in_part.transform("any"))
    floor = pairs["rounding"].mask(alike, pairs["rounding"] / LEAP)
    grown = np.maximum(LEAP * earlier, np.maximum(floor, MIN_LATE_ERROR))
    return floor, grown.where(earlier > 0, floor)


def _first_parting(pairs: pd.DataFrame, candidate: Run) -> list[Finding]:
    """Only the first step that parts gets a finding, since every later one differs too."""
    for verdict in ("parted", "drifted"):
        rows = pairs[pairs["verdict"] == verdict]
        if len(rows):
            now = pairs[pairs["step"] == rows["step"].min()]
            rows = now[now["verdict"] == verdict]
            return [_finding(_origin(rows, now), rows, now, pairs, candidate)]
    return []


def _origin(rows: pd.DataFrame, now: pd.DataFrame) -> pd.Series:
    """Of the gradients with large errors, the nearest to the loss: backward starts there."""
    changed = ~same(now, "weight_hash")
    if changed.mean() <= 0.5 and changed[rows.index].any():
        rows = rows[changed[rows.index]]
    errors = rows["error"].fillna(np.inf)
    rows = rows[errors >= NEAR_LARGEST * errors.max()]
    nearest = rows.loc[rows["order"].idxmax()]
    rows = rows[
        (rows["module_candidate"] == nearest["module_candidate"])
        | (rows["name"] == nearest["name"])
    ]
    return rows.sort_values(["order", "error"], ascending=[True, False]).iloc[0]


def _finding(
    first: pd.Series, rows: pd.DataFrame, now: pd.DataFrame, pairs: pd.DataFrame, candidate: Run
) -> Finding:
    drifted = first["verdict"] == "drifted"
    message = (
        f"The gradients {'drift apart' if drifted else 'part'} at step {first['step']}, in "
        f"{first['name']}: {_difference(first)}. {rows['name'].nunique()} of "
        f"{now['name'].nunique()} parameters differ in that step.{_factor(now)}"
    )
    module = None if pd.isna(first["module_candidate"]) else first["module_candidate"]
    calls = candidate.table("modules", rank=int(first["rank"])).dropna().to_dict("records")
    sites = ((call["file"], int(call["line"])) for call in calls if call["module"] == module)
    file, line = next(sites, (None, None))
    details = {
        **site_details(file, line),
        "cause": _cause(first, now, pairs),
        "parameters": list(rows.sort_values("order")["name"].unique()[:MAX_LISTED]),
        **{key: None if pd.isna(first[key]) else first[key] for key in ("error", "agreement")},
    }
    return Finding(
        "medium" if drifted else "high", "drift" if drifted else "divergence", message,
        int(first["rank"]), int(first["step"]), "backward", first["name"],
        module=module, file=file, line=line, details=details,
    )  # fmt: skip


def _factor(now: pd.DataFrame) -> str:
    """A sentence, if all the gradients of a step are off by one factor."""
    ratios = (now["norm_candidate"] / now["norm_baseline"])[now["verdict"] == "parted"]
    factor = ratios.median()
    alike = (ratios - factor).abs() < abs(factor - 1) / LEAP
    return f" That is, {factor_sentence(factor)}." if alike.sum() >= 0.9 * len(now) else ""


def _difference(pair: pd.Series) -> str:
    if pair["shape_baseline"] != pair["shape_candidate"]:
        return f"its shape is {pair['shape_candidate']} against {pair['shape_baseline']}"
    states = {"skipped": "skipped the step", "bad": "has NaN or Inf", "has_grad": "has a gradient"}
    for column, text in states.items():
        ours, theirs = (pair[column + side] for side in SIDES)
        if ours != theirs:
            return f"only the {'baseline' if ours else 'candidate'} {text}"
    figures = (
        f"relative error {pair['error']:.2g}, norm {pair['norm_candidate']:.4g} against "
        f"{pair['norm_baseline']:.4g}"
    )
    agreement = pair["agreement"]
    return figures if pd.isna(agreement) else f"{figures}, {agreement:.1%} of directions agree"


def _cause(first: pd.Series, now: pd.DataFrame, pairs: pd.DataFrame) -> str:
    before = pairs[pairs["step"] < first["step"]]
    if first["verdict"] == "drifted":
        return "The error grew step by step, as rounding errors do, or a slightly other setting's."
    if same(now, "weight_hash").all():
        return "The weights were still identical: the data, the forward or the backward differs."
    if len(before) and before["identical"].all():
        return "Earlier gradients were identical, but the weights are not: the update differs."
    if before.empty and (now["rounding_baseline"] == now["rounding_candidate"]).all():
        return "The weights differ from the first compared step on: check the seed and checkpoint."
    return "The error is beyond what rounding, and its growth over the earlier steps, explains."


def _unmatched_notes(unmatched: Unmatched) -> list[str]:
    notes = []
    for (kind, side), values in unmatched.items():
        if values and kind == "shard":
            notes.append(f"Sharded in other ways, and compared by norm alone: {_few(values)}.")
        elif values:
            which = _few(values) if kind == "parameter" else spans(values)
            notes.append(f"Only the {side} has {kind} {which}, which was not compared.")
    return notes


def _unmatched_findings(unmatched: Unmatched) -> list[Finding]:
    remedy = "If it was renamed, pair the names with task.rename."
    return [
        Finding(
            "medium", "unmatched", f"Only the {side} has gradients for {_few(names)}.",
            name=min(names), details={"parameters": sorted(names)[:MAX_LISTED], "remedy": remedy},
        )
        for (kind, side), names in unmatched.items()
        if kind == "parameter" and names
    ]  # fmt: skip


def _level_notes(baseline: Run, candidate: Run) -> list[str]:
    return [
        f"The {side} was recorded at level L0, which has no directions: only norms, hashes and "
        "sketches were compared. Record both at L1 for direction agreement."
        for side, run in (("baseline", baseline), ("candidate", candidate))
        if run.level == "L0"
    ]


def _rename_notes(baseline: Run, options: Options) -> list[str]:
    names = baseline.table("parameters", ["name"])["name"].unique() if options.rename else ()
    unused = [old for old in options.rename if not any(f".{old}." in f".{n}." for n in names)]
    return [f"task.rename: {old} matched no parameter of the baseline." for old in unused]


def _few(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _summary(pairs: pd.DataFrame) -> str:
    text = (
        f"Compared the gradients of {pairs['name'].nunique()} parameters over "
        f"{counted(pairs['step'].nunique(), 'step')} on {counted(pairs['rank'].nunique(), 'rank')}"
    )
    if pairs["identical"].all():
        return f"{text}: all are bit-identical."
    if pairs["flips"].notna().any():
        return f"{text}: {gradient_sections.overall_agreement(pairs):.2%} of directions agree."
    return f"{text}."
