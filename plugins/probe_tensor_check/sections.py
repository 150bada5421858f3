"""The report's tables and charts. Each reads its table in pieces, so any run fits in memory."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from probe_runner.plugin import BarChart, Run, Table, dtype_info, parse_slot
from probe_tensor_check.options import TARGET_DTYPES, Options

MAX_BARS = 60
MAX_SITES = 1000

_SITE = ["file", "line", "op", "phase"]
_COUNTS = ["num_nan", "num_inf", "num_overflow", "num_underflow"]
_TITLES = {"forward": "Value ranges by layer", "backward": "Gradient ranges by layer"}

Calls = Counter[tuple[str, ...]]
Ranges = dict[str, tuple[float, float]]


def count_calls(run: Run) -> Calls:
    calls: Calls = Counter()
    for op, phase, inputs, outputs, count in _rows(run, "calls"):
        calls[op, phase, inputs, outputs] += count
    return calls


def dtype_table(calls: Calls) -> Table | None:
    if not calls:
        return None
    return Table(
        "Calls by op and dtype",
        ["op", "phase", "input dtypes", "output dtypes", "calls"],
        [(*key, count) for key, count in sorted(calls.items())],
        "Under autocast, the output dtype is the one that the op really ran in.",
    )


def flagged_table(run: Run, options: Options) -> Table | None:
    """Every call site that a bad value came out of: the findings, and those that passed it on."""
    sites: dict[tuple[Any, ...], dict[str, Any]] = {}
    for group in _flagged_groups(run):
        key = tuple(group[column] for column in _SITE)
        if key in sites:
            for column in ("numel", *_COUNTS):
                sites[key][f"{column}_sum"] += group[f"{column}_sum"]
        elif len(sites) < MAX_SITES:
            sites[key] = group
    if not sites:
        return None
    shares = ["NaN", "Inf", "overflow", "underflow"][: 4 if options.mode == "overflow" else 2]
    ordered = sorted(sites.values(), key=lambda site: (site["step_min"], site["seq_min"]))
    cut = f" Only the first {MAX_SITES} sites are listed." if len(sites) == MAX_SITES else ""
    return Table(
        "Call sites with flagged outputs",
        ["first step", "phase", "op", "site", *shares],
        [_site_row(site, len(shares)) for site in ordered],
        f"In order of first appearance, with the share of the flagged tensors' values.{cut}",
    )


def _flagged_groups(run: Run) -> Iterator[dict[str, Any]]:
    columns = [*_SITE, "step", "seq", "slot", "uninitialized", "numel", *_COUNTS]
    flagged = sum((pc.coalesce(pc.field(name), 0) for name in _COUNTS), pc.scalar(0)) > 0
    flagged &= ~pc.field("uninitialized")
    nulls_as_zero = pc.ScalarAggregateOptions(min_count=0)
    sums = [(name, "sum", nulls_as_zero) for name in ("numel", *_COUNTS)]
    for batch in run.batches("records", columns):
        if any(pc.sum(batch[name]).as_py() for name in _COUNTS):
            rows = pa.table(batch).filter(flagged)
            results = [parse_slot(slot).is_result for slot in rows["slot"].to_pylist()]
            groups = rows.filter(pa.array(results, pa.bool_())).group_by(_SITE)
            yield from groups.aggregate([("step", "min"), ("seq", "min"), *sums]).to_pylist()


def _site_row(site: dict[str, Any], share_count: int) -> tuple[Any, ...]:
    place = f"{site['file']}:{site['line']}" if site["file"] else ""
    shares = [f"{100 * site[f'{name}_sum'] / site['numel_sum']:.3g}%" for name in _COUNTS]
    return site["step_min"], site["phase"], site["op"], place, *shares[:share_count]


def range_charts(run: Run, options: Options) -> list[BarChart]:
    by_phase: dict[str, Ranges] = {phase: {} for phase in _TITLES}
    dtypes = {options.target_dtype}
    for module, phase, dtype, low, high in _rows(run, "ranges"):
        if phase in by_phase:
            layer = "(outside any module)" if module is None else module or "(model)"
            known = by_phase[phase].get(layer, (low, high))
            by_phase[phase][layer] = min(known[0], low), max(known[1], high)
            dtypes.add(dtype)
    narrowest = min(dtypes & {*TARGET_DTYPES}, key=lambda name: dtype_info(name).largest)
    return [_chart(_TITLES[phase], each, narrowest) for phase, each in by_phase.items() if each]


def _chart(title: str, ranges: Ranges, dtype: str) -> BarChart:
    limits = dtype_info(dtype)
    caption = (
        "Each bar runs from the smallest root mean square of a layer's outputs (zeros left out) "
        "to their largest magnitude, over all steps and ranks. A red one reaches +Inf."
    )
    if len(ranges) > MAX_BARS:
        caption += f" Of {len(ranges)} layers, the {MAX_BARS} that reach furthest are shown."
        ranges = _most_extreme(ranges)
    return BarChart(
        title,
        labels=list(ranges),
        values=[high for _, high in ranges.values()],
        starts=[low for low, _ in ranges.values()],
        x_label="magnitude",
        log_x=True,
        limits={
            f"{dtype} smallest": limits.smallest,
            f"{dtype} smallest normal": limits.smallest_normal,
            f"{dtype} largest": limits.largest,
        },
        caption=caption,
    )


def _most_extreme(ranges: Ranges) -> Ranges:
    """Half for the highest values and half for the lowest, in the order that they ran."""
    by_high = sorted(ranges, key=lambda module: -ranges[module][1])
    by_low = sorted(by_high[MAX_BARS // 2 :], key=lambda module: ranges[module][0])
    kept = {*by_high[: MAX_BARS // 2], *by_low[: MAX_BARS // 2]}
    return {module: bounds for module, bounds in ranges.items() if module in kept}


def _rows(run: Run, table: str) -> Iterator[tuple[Any, ...]]:
    """A table's rows without their rank."""
    for batch in run.batches(table):
        yield from zip(*(column.to_pylist() for column in batch.columns[1:]), strict=True)
