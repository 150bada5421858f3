"""The verdict table, each suite's case matrix, and its speed ratios."""

from collections import Counter, defaultdict
from typing import Any

from probe_op_check.cases.case import Case, sizes_text
from probe_op_check.findings import verdict
from probe_op_check.options import Options
from probe_op_check.runner import CaseResult, SuiteResult
from probe_runner.plugin import BarChart, Matrix, Section, Table

_PASSES = {"forward": "forward", "backward": "+ backward"}


def sections(results: list[SuiteResult], options: Options) -> list[Section]:
    found: list[Section | None] = [verdict_table(results), speed_table(results, options)]
    for checked in results:
        found.append(_matrix(f"Cases of {checked.name}", checked.unsharded))
        found.append(_matrix(f"Placements of {checked.name}", checked.sharded))
        found.append(_speed_chart(checked, options))
    return [section for section in found if section is not None]


def verdict_table(results: list[SuiteResult]) -> Table:
    rows = []
    for checked in results:
        counts = Counter(each.outcome.status for each in checked.tried)
        rows.append(
            [checked.name, verdict(checked), counts["pass"], counts["fail"], counts["skip"]]
        )
    columns = ["operator", "verdict", "passed", "failed", "skipped"]
    return Table("Verdicts", columns, rows, in_terminal=True)


def speed_table(results: list[SuiteResult], options: Options) -> Table | None:
    # One unit for the whole table, so that a column sorts and reads by its numbers.
    times = [row["candidate"] for x in results for each in x.timed for row in each.outcome.timings]
    unit = "us" if max(times, default=0) < 0.1 else "ms"
    rows = [
        [
            checked.name,
            sizes_text(each.case.sizes),
            _PASSES[row["phase"]],
            _duration(row["candidate"], unit),
            *_against_reference(row, unit),
        ]
        for checked in results
        for each in checked.timed
        for row in each.outcome.timings
    ]
    columns = ["operator", "sizes", "pass", "candidate", "reference", "speedup", "quartiles"]
    caption = f"{_setting(results[0], options)} Medians, and the speedup's quartiles."
    return Table("Speed", columns, rows, caption, in_terminal=True) if rows else None


def _against_reference(row: dict[str, Any], unit: str) -> list[str]:
    if "speedup" not in row:
        return ["", "", ""]
    quartiles = f"{row['low']:.2f}-{row['high']:.2f}"
    return [_duration(row["reference"], unit), f"{row['speedup']:.2f}x", quartiles]


def _setting(checked: SuiteResult, options: Options) -> str:
    ranks = f", under DDP with {options.ddp_ranks} ranks sharing it" if options.ddp_ranks else ""
    return f"{options.dtypes[0]} on {checked.device}{ranks}."


def _duration(seconds: float, unit: str) -> str:
    return f"{seconds * 1e6:.1f} us" if unit == "us" else f"{seconds * 1e3:.2f} ms"


def _matrix(title: str, tried: list[CaseResult]) -> Matrix | None:
    cells = defaultdict(list)
    for each in tried:
        cells[each.label, _column(each.case)].append(each)
    rows = list(dict.fromkeys(row for row, _ in cells))
    columns = list(dict.fromkeys(column for _, column in cells))
    grid = [[_cell(cells[row, column]) for column in columns] for row in rows]
    return Matrix(title, rows, columns, grid) if tried else None


def _column(case: Case) -> str:
    return f"{case.dtype}, mesh {case.traits['mesh']}" if case.mesh else case.dtype


def _cell(tried: list[CaseResult]) -> tuple[str, str]:
    if failures := [each.outcome for each in tried if each.outcome.failed]:
        kind = failures[0].kind.replace("_", " ")
        return "fail", f"{len(failures)} of {len(tried)} failed: {kind} in {failures[0].phase}"
    if passed := sum(each.outcome.status == "pass" for each in tried):
        skipped = len(tried) - passed
        return "pass", f"{passed} passed" + (f", {skipped} skipped" if skipped else "")
    return "skip", "skipped" if tried else ""


def _speed_chart(checked: SuiteResult, options: Options) -> BarChart | None:
    speedups = {
        f"{sizes_text(each.case.sizes)} {_PASSES[row['phase']]}": row["speedup"]
        for each in checked.timed
        for row in each.outcome.timings
        if "speedup" in row
    }
    if not speedups:
        return None
    gate = {"task.min_speedup": options.min_speedup} if options.min_speedup else {}
    return BarChart(
        f"Speedup of {checked.name}",
        list(speedups),
        list(speedups.values()),
        x_label="reference time / candidate time",
        limits={"reference": 1.0, **gate},
        caption=_setting(checked, options),
    )
