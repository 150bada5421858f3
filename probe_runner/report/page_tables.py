"""The page's tables, each cut to a number of rows and of bytes."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from markupsafe import Markup, escape

from probe_runner.report import text
from probe_runner.results.sections import Matrix, Table

MAX_ROWS = 2000
MAX_COLUMNS = 60
CELL_LENGTH = 400

_CELL_MARKUP = 19  # The bytes of HTML around one cell.
_MINUS_INF = re.compile(r"(?<!\w)-inf\b", re.IGNORECASE)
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
    """`rows` hold HTML. `numeric` has the indices of the columns that are set flush right.

    If they are fewer than the `total`, `held` says which ones they are and where the others are.
    """

    columns: list[str]
    rows: list[list[Markup]]
    numeric: set[int]
    remarks: list[str] = field(default_factory=list)
    total: int = 0
    held: str = ""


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
    made.total = total
    if len(made.rows) < total:
        made.held = f"This page holds the first {len(made.rows):,} of {total:,} rows. {rest}"
    if len(columns) > MAX_COLUMNS:
        made.remarks.append(f"Only the first {MAX_COLUMNS} of {len(columns):,} columns are shown.")
    return made


class Html(Markup):
    """A cell that the page made itself. Only these go unescaped: a plugin's Markup does not."""


def _html(value: Any) -> Markup:
    return value if isinstance(value, Html) else prose(text.cell(value, CELL_LENGTH))


def prose(words: str) -> Markup:
    """Escaped text in which a line cannot break between a minus and its Inf."""
    return Markup(_MINUS_INF.sub(r'<span class="n">\g<0></span>', str(escape(words))))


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
