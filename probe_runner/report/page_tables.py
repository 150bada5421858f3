"""The page's tables, each cut to a number of rows and of bytes."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from markupsafe import Markup, escape

from probe_runner.report import text
from probe_runner.results.sections import Matrix, Table
from probe_runner.store.run import Run

if TYPE_CHECKING:
    import pyarrow as pa

MAX_ROWS = 2000
MAX_COLUMNS = 60
CELL_LENGTH = 400

_CELL_MARKUP = 19  # The bytes of HTML around one cell.
_FIRST_COLUMNS = (
    "rank",
    "step",
    "name",
    "slot",
    "dtype",
    "shape",
    "num_nan",
    "num_inf",
    "min",
    "max",
    "mean",
    "norm",
)
_OUTCOMES = {"pass": "✓", "fail": "✗", "skip": "–"}


class Budget:
    """The bytes left to a part of the page."""

    def __init__(self, size: int) -> None:
        self.left = size

    def spend(self, html: str, extra: int = 0) -> bool:
        size = len(html.encode()) + extra
        if size > self.left:
            return False
        self.left -= size
        return True


@dataclass
class PageTable:
    """`rows` hold HTML. `numeric` has the indices of the columns that are set flush right."""

    columns: list[str]
    rows: list[list[Markup]]
    numeric: set[int]
    remarks: list[str] = field(default_factory=list)


def fitted(
    columns: Sequence[Any], rows: Iterable[Sequence[Any]], total: int, size: int, rest: str = ""
) -> PageTable:
    """Keep the first rows, up to `size` bytes. `rest` says where the others are."""
    made = PageTable([text.printable(each, 100) for each in columns[:MAX_COLUMNS]], [], set())
    budget, worded = Budget(size), set()
    for row in itertools.islice(rows, MAX_ROWS):
        values = list(row)
        if len(values) != len(columns):
            raise ValueError(f"a row has {len(values)} values for {len(columns)} columns")
        cells = [_html(value) for value in values[:MAX_COLUMNS]]
        if not budget.spend("".join(cells), _CELL_MARKUP * (len(cells) + 1)):
            break
        made.rows.append(cells)
        worded |= {i for i, value in enumerate(values) if type(value) is str and value}
        made.numeric |= {i for i, value in enumerate(values) if text.is_number(value)}
    made.numeric -= worded
    if len(made.rows) < total:
        made.remarks.append(f"This page holds {len(made.rows):,} of {total:,} rows. {rest}".strip())
    if len(columns) > MAX_COLUMNS:
        made.remarks.append(f"Only the first {MAX_COLUMNS} of {len(columns):,} columns are shown.")
    return made


class Html(Markup):
    """A cell that the page made itself. Only these go unescaped: a plugin's Markup does not."""


def _html(value: Any) -> Markup:
    return value if isinstance(value, Html) else escape(text.cell(value, CELL_LENGTH))


def of_table(table: Table, size: int) -> PageTable:
    rows = table.rows if isinstance(table.rows, Sequence) else list(table.rows)
    return fitted(list(table.columns), rows, len(rows), size)


def of_matrix(matrix: Matrix, size: int) -> PageTable:
    pairs = zip(matrix.rows, matrix.cells, strict=True)
    rows = ([str(label), *(_outcome(*cell) for cell in cells)] for label, cells in pairs)
    return fitted(["", *matrix.columns], rows, len(matrix.rows), size)


def _outcome(outcome: str, words: str) -> Html:
    # The outcome has a sign as well as a colour, for those who cannot tell red from green.
    label = f"{_OUTCOMES[outcome]} {text.printable(words or outcome, 120)}"
    return Html(Markup('<span class="outcome {}">{}</span>').format(outcome, label))


def of_records(run: Run, size: int) -> PageTable | None:
    """The run's first records, preceded by any later record that a finding names."""
    first: list[dict[str, Any]] = []
    named: list[dict[str, Any]] = []
    total = 0
    for batch in run.batches("records"):
        batch = _readable_columns(batch)
        total += batch.num_rows
        room = MAX_ROWS - len(first)
        first += batch.slice(0, room).to_pylist()
        if batch.num_rows > room and len(named) < MAX_ROWS // 10:
            named += _named_by_findings(batch.slice(room), run).slice(0, MAX_ROWS // 10).to_pylist()
    if not total:
        return None
    records = named + first
    columns = [name for name in records[0] if any(row.get(name) is not None for row in records)]
    columns.sort(
        key=lambda name: (
            _FIRST_COLUMNS.index(name) if name in _FIRST_COLUMNS else len(_FIRST_COLUMNS)
        )
    )
    rows = ([_short(name, row.get(name)) for name in columns] for row in records)
    order = "Later records that a finding names come first. " if named else ""
    return fitted(columns, rows, total, size, f"{order}load_run(folder).records has them all.")


def _short(column: str, value: Any) -> Any:
    return os.path.basename(value) if column == "file" and isinstance(value, str) else value


def _readable_columns(batch: "pa.RecordBatch") -> "pa.RecordBatch":
    import pyarrow as pa

    opaque = (pa.large_binary(), pa.list_(pa.float64()))
    return batch.select([each.name for each in batch.schema if each.type not in opaque])


def _named_by_findings(batch: "pa.RecordBatch", run: Run) -> "pa.RecordBatch":
    import pyarrow as pa
    import pyarrow.compute as pc

    types = {each.name: each.type for each in batch.schema}
    if (types.get("name"), types.get("step")) != (pa.string(), pa.int64()):
        return batch.slice(0, 0)
    findings = [each for each in run.findings[:100] if each.name and each.step is not None]
    names = pa.array([text.printable(each.name) for each in findings], pa.string())
    steps = pa.array([each.step for each in findings], pa.int64())
    return batch.filter(pc.and_(pc.is_in(batch["name"], names), pc.is_in(batch["step"], steps)))
