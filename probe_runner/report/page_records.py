"""Chooses the records that the page holds, and says which they are."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe_runner.report import text
from probe_runner.report.page_tables import MAX_ROWS, PageTable, fitted
from probe_runner.store.run import Run

_PIECE_ROWS = 100_000
_MAX_NAMED = MAX_ROWS // 10
_INDEX = "_index"  # A record's place in the run.
_FIRST_COLUMNS = "rank step name module slot shape norm min max mean num_nan num_inf dtype"
_GROUPS = ("module", "phase")
# The columns in which an extreme is worth a row, most telling first. -1 looks for the smallest.
_MEASURES = {"norm": 1, "bits_lost": 1, "num_nan": 1, "num_inf": 1, "max": 1, "min": -1}


def of_records(run: Run, size: int) -> PageTable | None:
    """All of them if they fit. Otherwise those that findings name, the extremes, and the first."""
    total, first, named, extremes = 0, None, None, None
    for piece in _pieces(run):
        total += piece.num_rows
        first = _joined(first, piece).slice(0, MAX_ROWS)
        named = _joined(named, _named_by_findings(piece, run)).slice(0, _MAX_NAMED)
        extremes = _extremes(_joined(extremes, piece))
    if first is None or named is None or extremes is None:
        return None
    wanted = pa.concat_tables([named, extremes.slice(0, MAX_ROWS), first]).to_pylist()
    records = list({record.pop(_INDEX): record for record in wanted}.items())
    columns = _columns([record for _, record in records])
    rows = ([_short(name, record[name]) for name in columns] for _, record in records)
    table = fitted(columns, rows, total, size)
    kept = dict(records[: len(table.rows)])
    table.rows = [row for _, row in sorted(zip(kept, table.rows, strict=True))]
    if len(kept) < total:
        table.held = _held(kept, total, named.num_rows > 0, extremes)
    return table


def _pieces(run: Run) -> Iterator[pa.Table]:
    """The records that a page can show, numbered. A batch is often one step, which is too few."""
    opaque = (pa.large_binary(), pa.list_(pa.float64()))
    waiting: list[pa.RecordBatch] = []
    start = end = 0
    for batch in run.batches("records"):
        waiting.append(batch.select([x.name for x in batch.schema if x.type not in opaque]))
        end += batch.num_rows
        if end - start >= _PIECE_ROWS:
            yield pa.Table.from_batches(waiting).append_column(_INDEX, [np.arange(start, end)])
            waiting, start = [], end
    if end > start:
        yield pa.Table.from_batches(waiting).append_column(_INDEX, [np.arange(start, end)])


def _joined(earlier: pa.Table | None, later: pa.Table) -> pa.Table:
    return later if earlier is None else pa.concat_tables([earlier, later])


def _named_by_findings(piece: pa.Table, run: Run) -> pa.Table:
    types = {each.name: each.type for each in piece.schema}
    if (types.get("name"), types.get("step")) != (pa.string(), pa.int64()):
        return piece.slice(0, 0)
    findings = [each for each in run.findings[:100] if each.name and each.step is not None]
    names = pa.array([text.printable(each.name) for each in findings], pa.string())
    steps = pa.array([each.step for each in findings], pa.int64())
    return piece.filter(pc.and_(pc.is_in(piece["name"], names), pc.is_in(piece["step"], steps)))


def _extremes(records: pa.Table) -> pa.Table:
    """For each measure, the extreme record of each module and phase. The run's own come first."""
    groups = np.zeros(records.num_rows, np.int64)
    for name in set(_GROUPS) & set(records.column_names):
        codes = pc.dictionary_encode(records[name].combine_chunks(), null_encoding="encode")
        groups = groups * len(codes.dictionary) + codes.indices.to_numpy()
    ranked = []
    for name in _measures(records):
        values = _MEASURES[name] * records[name].to_numpy().astype(float)
        order = np.argsort(-values, kind="stable")  # A missing value is NaN, which comes last.
        order = order[values[order] > (0 if name.startswith("num_") else -np.inf)]
        ranked.append(order[np.sort(np.unique(groups[order], return_index=True)[1])])
    chosen = [index for each in (*(x[:1] for x in ranked), *ranked) for index in each.tolist()]
    return records.take(np.array(list(dict.fromkeys(chosen)), np.int64))


def _measures(records: pa.Table) -> list[str]:
    numeric = {each.name for each in records.schema if each.type in (pa.int64(), pa.float64())}
    return [name for name in _MEASURES if name in numeric]


def _columns(records: list[dict[str, Any]]) -> list[str]:
    used = [name for name in records[0] if any(each[name] is not None for each in records)]
    first = [name for name in _FIRST_COLUMNS.split() if name in used]
    return first + [name for name in used if name not in first]


def _short(column: str, value: Any) -> Any:
    return os.path.basename(value) if column == "file" and isinstance(value, str) else value


def _held(kept: dict[int, dict[str, Any]], total: int, has_named: bool, extremes: pa.Table) -> str:
    parts = ["those that a finding names"] if has_named else []
    if extremes.num_rows:
        whose = "each module's" if "module" in extremes.column_names else "the"
        if not kept.keys() >= set(extremes[_INDEX].to_pylist()):
            whose = "as many as fit of the modules'"
        parts.append(f"{whose} extremes over all steps ({', '.join(_measures(extremes))})")
    if unbroken := next(index for index in range(total) if index not in kept):
        last = kept[unbroken - 1]
        place = [f"{key} {last[key]}" for key in ("rank", "step") if last.get(key) is not None]
        place.append(text.printable(last.get("name") or f"row {unbroken}", 100))
        parts.append(f"all from the start up to {', '.join(place)}")
    return (
        f"This page holds {len(kept):,} of {total:,} rows: {'; '.join(parts)}. "
        "load_run(folder).records has them all."
    )
