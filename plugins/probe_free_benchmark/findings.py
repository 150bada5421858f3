"""Sums up the checks, and makes one finding of each call site that lost too many bits."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyarrow as pa

from probe_free_benchmark.options import Options
from probe_runner.plugin import Finding, Run, dtype_info, parse_record

PLACE = ["file", "line", "op"]
_ROWS_AT_ONCE = 200_000

# A sum of terms with random signs loses b bits once in about 2 ** (b - 2) tries. A finding must be
# 2 ** 9 times less likely than that.
_CHANCE_BITS = 2
_EVIDENCE_BITS = 9

_REMEDY = (
    "Use a form that does not cancel (var, log1p, expm1, logsumexp, centred or rescaled inputs), "
    "or a finer dtype here. task.fix=true shows whether this is what spoils the run."
)


@dataclass
class Totals:
    """`places` has the `checks`, `calls` and `worst` bits by site, phase and perturbation.

    `suspects` are the records that may become findings.
    """

    places: pd.DataFrame
    suspects: pd.DataFrame


def read_totals(run: Run) -> Totals | None:
    """Sum up the records part by part, to bound the memory. None if nothing was checked."""
    keys = [*PLACE, "phase", "perturbation", "dtype", "set_aside"]
    places, suspects = [], []
    for records in _in_parts(run):
        records = records.fillna({"file": "", "line": 0, "set_aside": ""}).astype({"line": int})
        call = records[["rank", "seq"]]
        records["first"] = (call != call.shift()).any(axis=1)
        groups = records.groupby(keys, as_index=False)
        counts = {"checks": ("seq", "size"), "calls": ("first", "sum")}
        places.append(groups.agg(**counts, worst=("bits_lost", "max")))
        suspects.append(records[records.details.notna()])
    if not places:
        return None
    totals = {"checks": "sum", "calls": "sum", "worst": "max"}
    merged = pd.concat(places).groupby(keys, as_index=False).agg(totals)
    return Totals(merged, pd.concat(suspects, ignore_index=True))


def _in_parts(run: Run) -> Iterator[pd.DataFrame]:
    """A stored batch is one step, and pandas takes as long for a few rows as for thousands."""
    batches, rows = [], 0
    for batch in run.batches("records"):
        batches.append(batch)
        rows += batch.num_rows
        if rows >= _ROWS_AT_ONCE:
            yield pa.Table.from_batches(batches).to_pandas()
            batches, rows = [], 0
    if rows:
        yield pa.Table.from_batches(batches).to_pandas()


def find(totals: Totals, options: Options) -> tuple[list[Finding], int]:
    """The findings by bits lost, and how many call sites were put down to chance."""
    checks = totals.places.groupby(PLACE).checks.sum()
    findings, by_chance = [], 0
    groups = list(totals.suspects.groupby(PLACE))
    credible = {place: _credible(rows, checks[place], options) for place, rows in groups}
    hidden = _enclosing_calls(list(credible.values()))
    for place, rows in groups:
        kept = credible[place]
        by_chance += kept.empty
        kept = kept[[_call(row) not in hidden for row in kept.itertuples()]] if len(kept) else kept
        if len(kept):
            findings.append(_finding(kept, rows, int(checks[place])))
    findings.sort(key=lambda finding: -finding.details["bits_lost"])
    return _without_backward_repeats(findings), by_chance


def _credible(rows: pd.DataFrame, checks: int, options: Options) -> pd.DataFrame:
    """The rows of the highest severity that chance does not explain, with that severity."""
    high = rows[rows.bits_lost >= rows.dtype.map(options.high_from)]
    varying = rows[rows.perturbation == "no_change"]
    if options.threshold is not None and len(high) or _beats_chance(high, checks):
        return high.assign(severity="high")
    if len(varying):
        return varying.assign(severity="medium")
    return rows.assign(severity="info") if _beats_chance(rows, checks) else rows[:0]


def _beats_chance(rows: pd.DataFrame, checks: int) -> bool:
    """Whether these losses are too large or too frequent for sums that came out small by luck."""
    if rows.empty:
        return False
    calls = rows.assign(surprise=(rows.bits_lost - _CHANCE_BITS) * rows.elements)
    surprises = calls.groupby(["rank", "seq"]).surprise.max()
    tries = max(round(checks * len(surprises) / len(rows)), len(surprises))
    count = len(surprises)
    ways = math.lgamma(tries + 1) - math.lgamma(count + 1) - math.lgamma(tries - count + 1)
    together = surprises.sum() - ways / math.log(2)
    return max(together, surprises.max() - math.log2(tries)) >= _EVIDENCE_BITS


def _call(row: Any, name: str | None = None) -> tuple[int, str]:
    """Identifies a call across steps, and a backward with its forward."""
    return row.rank, parse_record(name or row.name).forward


def _enclosing_calls(credible: list[pd.DataFrame]) -> set[tuple[int, str]]:
    """The calls that lose bits only because one inside them does."""
    return {
        _call(row, name)
        for rows in credible
        for row in rows.itertuples()
        for name in json.loads(row.details)["inside"]
    }


def _without_backward_repeats(findings: list[Finding]) -> list[Finding]:
    """Drop the findings on backward kernels whose line has a finding in the forward already."""
    lines = {(each.file, each.line, each.severity) for each in findings if each.phase == "forward"}
    return [
        each
        for each in findings
        if each.phase == "forward"
        or parse_record(each.name or "").family != "Aten"
        or (each.file, each.line, each.severity) not in lines
    ]


def _finding(kept: pd.DataFrame, rows: pd.DataFrame, checks: int) -> Finding:
    """It points at the first call over the threshold, and has the worst one's figures."""
    forward = kept[kept.phase == "forward"]
    kept = forward if len(forward) else kept
    worst = next(kept.nlargest(1, "bits_lost").itertuples())
    first = next(kept.sort_values(["step", "rank", "seq"]).itertuples())
    worst_first = map(json.loads, rows.sort_values("bits_lost").details[::-1])
    details = next(each for each in worst_first if "operands" in each)
    del details["inside"]
    varies = worst.perturbation == "no_change"
    details |= {
        "bits_lost": round(worst.bits_lost, 2),
        "relative_change": worst.relative_change,
        "dtype": worst.dtype,
        "perturbation": worst.perturbation,
        "count": kept.groupby(["rank", "seq"]).ngroups,
        "checks": checks,
        **_explanation(worst, varies),
    }
    return Finding(
        first.severity,
        "nondeterministic" if varies else "unstable",
        _message(worst, varies),
        rank=first.rank,
        step=first.step,
        phase=first.phase,
        name=first.name,
        op=first.op,
        module=None if pd.isna(first.module) else first.module,
        file=first.file or None,
        line=first.line or None,
        details=details,
    )


def _message(worst: Any, varies: bool) -> str:
    subject = worst.op if worst.phase == "forward" else f"The backward of {worst.op}"
    lost = (
        f"{worst.bits_lost:.1f} of {worst.dtype}'s {dtype_info(worst.dtype).fraction_bits + 1} bits"
    )
    if varies:
        return f"{subject} gives different results for the same inputs, which costs {lost}."
    return f"{subject} loses {lost}."


def _explanation(worst: Any, varies: bool) -> dict[str, str]:
    moved = f"its result moved by {worst.relative_change:.2g} of its own size"
    if varies:
        remedy = "Try deterministic=true, and look for state that the call keeps."
        return {"cause": f"Run again as it was, {moved}.", "remedy": remedy}
    cause = (
        f"Under {worst.perturbation}, {moved}, where a stable op moves by about "
        f"{dtype_info(worst.dtype).eps:.1g}. Nearly equal values cancel, or the problem is "
        "ill-conditioned."
    )
    return {"cause": cause, "remedy": _REMEDY}
