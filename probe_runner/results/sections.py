"""The tables and charts that a task may add to its report. All text in them stays text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Table:
    """Rows of plain values. The page cuts a long table and says so."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""
    in_terminal: bool = False


@dataclass
class LineChart:
    """`series` maps a label to its x and y values. `mark` is an x to point at, with its label.

    With `x_names`, the axis shows some of these names, and no numbers.
    """

    title: str
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    x_label: str = ""
    y_label: str = ""
    log_y: bool = False
    mark: tuple[float, str] | None = None
    caption: str = ""
    x_names: Mapping[float, str] = field(default_factory=dict)


@dataclass
class BarChart:
    """One horizontal bar per label, from `starts` (else the axis) to `values`.

    `limits` are labelled lines across the bars, such as a threshold or a dtype's largest value.
    """

    title: str
    labels: Sequence[str]
    values: Sequence[float]
    starts: Sequence[float] | None = None
    x_label: str = ""
    log_x: bool = False
    limits: Mapping[str, float] = field(default_factory=dict)
    caption: str = ""


@dataclass
class Heatmap:
    """`values[row][column]`, with None or NaN where there is no value."""

    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    values: Sequence[Sequence[float | None]]
    x_label: str = ""
    value_label: str = ""
    log: bool = False
    caption: str = ""


@dataclass
class Matrix:
    """A grid of outcomes. `cells[row][column]` is (`pass`, `fail` or `skip`, a short text)."""

    title: str
    rows: Sequence[str]
    columns: Sequence[str]
    cells: Sequence[Sequence[tuple[str, str]]]
    caption: str = ""


@dataclass
class Heading:
    """Opens a part of the page, to which the sections after it belong."""

    title: str
    caption: str = ""


Chart = LineChart | BarChart | Heatmap
Section = Heading | Table | Matrix | Chart
