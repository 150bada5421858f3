"""Lays out chart sections, and says what each picture leaves out."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from probe_runner.report.scales import Scale, floats
from probe_runner.report.svg import Canvas, text_width
from probe_runner.report.text import counted, printable
from probe_runner.results.sections import BarChart, Chart, Heatmap, LineChart

MAX_SERIES = 24
MAX_POINTS = 600
MAX_BARS = 80
MAX_LIMITS = 8
MAX_CELLS = 240  # The most rows, and the most columns, of a heatmap.

# style.css replaces INK and GRID in dark mode. The other colours suit light and dark pages.
INK = "#4b5563"
GRID = "#e3e6ea"
ALARM = "#e5484d"
ZERO = "#9ca3af"
COLORS = ("#3b82f6", "#f59e0b", "#10b981", "#a855f7", "#06b6d4", "#ec4899", "#84a31c", "#a1785a")
DASHES = ("solid", "dashed", "dotted")
# Nine evenly spaced colours of the viridis map, which is in the public domain.
SHADES = "#440154 #472d7b #3b528b #2c728e #21918c #28ae80 #5ec962 #addc30 #fde725"

WIDTH = 1000
ROW = 19
LABEL_LENGTH = 52


@dataclass
class Drawing:
    """`remarks` say what the picture leaves out."""

    svg: str
    remarks: list[str]


def draw(chart: Chart) -> Drawing:
    remarks: list[str] = []
    with np.errstate(all="ignore"):
        if isinstance(chart, LineChart):
            plot = _lines(chart, remarks)
        elif isinstance(chart, BarChart):
            plot = _bars(chart, remarks)
        else:
            plot = _heatmap(chart, remarks)
        return Drawing(plot.canvas.to_svg(), remarks)


class _Plot:
    """Axes that run from 0 to 1 both ways, with margins in pixels. Scales place the values."""

    def __init__(self, height: float, left: float, right: float, top: float, bottom: float) -> None:
        self.width, self.height = WIDTH - left - right, height
        self._left, self._top = left, top
        self.canvas = Canvas(WIDTH, top + height + bottom)

    def points(self, x: Any, y: Any) -> np.ndarray:
        across, down = floats(x) * self.width, (1 - floats(y)) * self.height
        return np.column_stack([self._left + across, self._top + down])

    def write(
        self, x: float, y: float, text: str, side: str = "left", color: str = INK, dx: float = 0
    ) -> None:
        across, down = self.points([x], [y])[0]
        self.canvas.text(across + dx, down, text, side, color)

    def row_below(self, row: float) -> float:
        return -row * ROW / self.height

    def row_above(self, row: float) -> float:
        return 1 + row * ROW / self.height

    def line(self, x: Any, y: Any, color: str, width: float = 1.6, dash: str = "solid") -> None:
        self.canvas.line(self.points(x, y), color, width, dash)

    def image(self, colors: np.ndarray, left: float, right: float) -> None:
        start, width = self._left + left * self.width, (right - left) * self.width
        self.canvas.image(colors, start, self._top, width, self.height)

    def x_axis(self, scale: Scale, label: str, names: Mapping[float, str] | None = None) -> None:
        ticks = self._named_ticks(scale, names) if names else zip(*scale.ticks(10), strict=True)
        for place, text in ticks:
            self.line([place, place], [0, 1], GRID, 1)
            self.write(place, self.row_below(0.7), text, "center")
        self.write(0.5, self.row_below(1.7), _axis_label(label, scale), "center")

    def _named_ticks(self, scale: Scale, names: Mapping[float, str]) -> Iterator[tuple[float, str]]:
        """As many of the names as fit side by side."""
        free = -ROW / self.width
        for x in sorted(names):
            place, text = scale.place(floats([x]))[0], printable(names[x], LABEL_LENGTH // 2)
            half = (text_width(text) + ROW) / self.width / 2
            if place - half >= free - ROW / self.width and place + half <= 1 + ROW / self.width:
                yield place, text
                free = place + half + ROW / self.width

    def y_axis(self, scale: Scale, label: str) -> None:
        for place, text in zip(*scale.ticks(), strict=True):
            self.line([0, 1], [place, place], GRID, 1)
            self.write(0, place, text, "right", dx=-6)
        self.write(0, self.row_above(1.6), _axis_label(label, scale))

    def flag(self, x: float, label: Any, row: int = 0) -> None:
        """A labelled line across the plot."""
        self.line([x, x], [0, self.row_above(row + 0.2)], ALARM, 1.2, "dashed")
        text = printable(label, LABEL_LENGTH)
        half = text_width(text) / self.width / 2
        self.write(min(max(x, half), 1 - half), self.row_above(row + 0.6), text, "center", ALARM)


def _lines(chart: LineChart, remarks: list[str]) -> _Plot:
    series = _series(chart, remarks)
    marked = floats([chart.mark[0]] if chart.mark else [])
    x_scale = Scale(np.concatenate([marked, *(x for _, x, _ in series)]))
    y_scale = Scale(np.concatenate([floats([]), *(y for _, _, y in series)]), chart.log_y)
    labels = [label for label, _, _ in series]
    columns = max(int(900 // (_widest(labels) + 50)), 1)
    legend_rows = -(-len(labels) // columns)
    left = max(_widest(y_scale.ticks()[1]) + 14, 50)
    plot = _Plot(260, left, 24, 2.2 * ROW, (2.6 + legend_rows) * ROW)
    plot.x_axis(x_scale, chart.x_label, chart.x_names)
    plot.y_axis(y_scale, chart.y_label)
    for index, (label, x, y) in enumerate(series):
        color, dash = COLORS[index % len(COLORS)], DASHES[index // len(COLORS)]
        _curve(plot, x_scale.place(x), y_scale.place(y), np.isinf(y), color, dash)
        at, row = index % columns / columns, plot.row_below(2.9 + index // columns)
        plot.line([at, at + 0.022], [row, row], color, 2.4, dash)
        plot.write(at + 0.03, row, label)
    if chart.mark and np.isfinite(marked[0]):
        plot.flag(x_scale.place(marked)[0], chart.mark[1])
    remarks += _undrawn([y for _, _, y in series], y_scale)
    return plot


def _series(chart: LineChart, remarks: list[str]) -> list[tuple[str, np.ndarray, np.ndarray]]:
    if len(chart.series) > MAX_SERIES:
        remarks.append(f"Only the first {MAX_SERIES} of {len(chart.series):,} series are drawn.")
    series, longest = [], 0
    for label, (xs, ys) in itertools.islice(chart.series.items(), MAX_SERIES):
        x, y = floats(xs), floats(ys)
        if x.shape != y.shape or x.ndim != 1:
            raise ValueError(f"series {label!r} has {x.size} x values and {y.size} y values")
        longest = max(longest, x.size)
        kept = _extremes(y)
        series.append((printable(label, LABEL_LENGTH), x[kept], y[kept]))
    if longest > MAX_POINTS:
        remarks.append(f"Up to {longest:,} points a series are thinned, keeping highs and lows.")
    return series


def _extremes(y: np.ndarray) -> np.ndarray:
    """The indices to draw: a lone spike is what people look for, so thinning must keep it."""
    if y.size <= MAX_POINTS:
        return np.arange(y.size)
    kept = {0, y.size - 1}
    for part in np.array_split(np.arange(y.size), MAX_POINTS // 2):
        missing = np.isnan(y[part])
        kept.add(part[np.where(missing, np.inf, y[part]).argmin()])
        kept.add(part[np.where(missing, -np.inf, y[part]).argmax()])
    return np.array(sorted(kept))


def _curve(
    plot: _Plot, x: np.ndarray, y: np.ndarray, infinite: np.ndarray, color: str, dash: str
) -> None:
    finite = np.where(infinite, np.nan, y)
    gaps = np.isnan(np.pad(finite, 1, constant_values=np.nan))
    dotted = (gaps[:-2] & gaps[2:]) | (x.size <= 40)  # A point with no neighbour makes no line.
    plot.line(x, finite, color, dash=dash)
    plot.canvas.marks(plot.points(x[dotted], finite[dotted]), color)
    plot.canvas.marks(plot.points(x[infinite], y[infinite]), ALARM, cross=True)


def _undrawn(series: Sequence[np.ndarray], scale: Scale) -> list[str]:
    values = np.concatenate([floats([]), *series])
    if not values.size:
        return ["There are no values to draw."]
    remarks = {
        "A red cross stands for a value that is not finite.": np.isinf(values).any(),
        "A gap stands for NaN or no value.": np.isnan(values).any(),
        "Negative values have no place on a log axis.": scale.log and (values < 0).any(),
    }
    return [remark for remark, applies in remarks.items() if applies]


def _bars(chart: BarChart, remarks: list[str]) -> _Plot:
    labels, starts, ends = _bar_values(chart, remarks)
    limits = _limits(chart.limits, remarks)
    origin = floats([] if chart.log_x else [0]) if starts is None else starts
    scale = Scale(np.concatenate([origin, ends, floats(list(limits.values()))]), chart.log_x)
    texts = [f"{end:.3g}" for end in ends]
    if starts is not None:
        texts = [f"{start:.3g} to {end}" for start, end in zip(starts, texts, strict=True)]
    left, right = _widest(labels) + 16, _widest(texts) + 20
    flags = _stacked(limits, scale, WIDTH - left - right)
    top = (1.4 + max(row for _, _, row in flags)) * ROW if flags else 6
    plot = _Plot(max(16 * len(labels), 2 * ROW) + ROW, left, right, top, 2.4 * ROW)
    plot.x_axis(scale, chart.x_label)
    base = scale.place(np.zeros_like(ends))
    spans = zip(base if starts is None else scale.place(starts), scale.place(ends), strict=True)
    for index, (low, high) in enumerate(map(sorted, spans)):
        y = 1 - (index + 0.5) / len(labels)
        color = COLORS[0] if np.isfinite(ends[index]) else ALARM
        span = [low, max(high, low + 2 / plot.width)]
        plot.line(span, [y, y], color, 11)
        plot.write(0, y, labels[index], "right", dx=-8)
        plot.write(1, y, texts[index], color=ALARM if color == ALARM else INK, dx=10)
    for flag in flags:
        plot.flag(*flag)
    return plot


def _bar_values(
    chart: BarChart, remarks: list[str]
) -> tuple[list[str], np.ndarray | None, np.ndarray]:
    ends = floats(chart.values)
    starts = None if chart.starts is None else floats(chart.starts)
    if ends.shape != (len(chart.labels),) or (starts is not None and starts.shape != ends.shape):
        raise ValueError("labels, values and starts differ in length")
    if ends.size > MAX_BARS:
        remarks.append(f"Only the first {MAX_BARS} of {ends.size:,} bars are drawn.")
    if not ends.size:
        remarks.append("There are no values to draw.")
    labels = [printable(label, LABEL_LENGTH) for label in itertools.islice(chart.labels, MAX_BARS)]
    return labels, None if starts is None else starts[:MAX_BARS], ends[:MAX_BARS]


def _limits(limits: Mapping[str, float], remarks: list[str]) -> dict[str, float]:
    if len(limits) > MAX_LIMITS:
        remarks.append(f"Only the first {MAX_LIMITS} of {len(limits):,} limits are drawn.")
    return dict(itertools.islice(limits.items(), MAX_LIMITS))


def _stacked(limits: Mapping[str, float], scale: Scale, width: float) -> list[tuple[Any, ...]]:
    """Each limit's place, label and row, with labels that would collide in different rows."""
    places = zip(scale.place(list(limits.values())), limits, strict=True)
    flags, ends = [], [-1.0] * MAX_LIMITS
    for place, label in sorted(each for each in places if not np.isnan(each[0])):
        half = (text_width(printable(label, LABEL_LENGTH)) + 8) / width / 2
        middle = min(max(place, half), 1 - half)
        row = next(row for row, end in enumerate(ends) if end <= middle - half)
        ends[row] = middle + half
        flags.append((place, label, row))
    return flags


def _heatmap(chart: Heatmap, remarks: list[str]) -> _Plot:
    values = floats(chart.values).reshape(len(chart.rows), len(chart.columns))
    values, rows = _pooled(values, list(chart.rows), "row", remarks)
    values, columns = _pooled(values.T, list(chart.columns), "column", remarks)
    values = values.T
    scale = Scale(values[values != 0] if chart.log else values.ravel(), chart.log)
    plot = _Plot(np.clip(ROW * len(rows), 6 * ROW, 720), _widest(rows) + 16, 110, 1.6 * ROW, 46)
    if not values.size:
        remarks.append("There are no values to draw.")
        return plot
    plot.image(_colors(values, scale, chart.log, remarks), 0, 1)
    for index in _spaced(len(rows), plot.height / 14):
        plot.write(0, 1 - (index + 0.5) / len(rows), rows[index], "right", dx=-8)
    for index in _spaced(len(columns), plot.width / (_widest(columns) + 16)):
        plot.write((index + 0.5) / len(columns), plot.row_below(0.7), columns[index], "center")
    plot.write(0.5, plot.row_below(1.7), printable(chart.x_label, 120), "center")
    key = _shades(np.linspace(1, 0, 128)[:, None])
    plot.image(key, 1 + 16 / plot.width, 1 + 28 / plot.width)
    for place, text in zip(*scale.ticks(5), strict=True):
        plot.write(1, place, text, dx=34)
    plot.write(1, plot.row_above(0.8), _axis_label(chart.value_label, scale), "right", dx=100)
    return plot


def _pooled(
    values: np.ndarray, labels: list[Any], noun: str, remarks: list[str]
) -> tuple[np.ndarray, list[str]]:
    size = max(-(-len(labels) // MAX_CELLS), 1)
    if size > 1 and values.size:
        values = np.fmax.reduceat(values, np.arange(0, len(labels), size))
        remarks.append(f"Each {noun} shows the largest of {counted(size, noun)}.")
    return values, [printable(label, LABEL_LENGTH) for label in labels[::size]]


def _colors(values: np.ndarray, scale: Scale, log: bool, remarks: list[str]) -> np.ndarray:
    places = scale.place(values)
    colors = _shades(np.nan_to_num(places))
    special = [
        (np.isnan(places), "#00000000", "Blank: no value."),
        (np.isinf(values), ALARM, "Red: not finite."),
        ((values == 0) & log, ZERO, "Grey: zero."),
    ]
    for where, color, remark in special:
        if where.any():
            colors[where] = _rgba(color)
            remarks.append(remark)
    return colors


def _shades(places: np.ndarray) -> np.ndarray:
    """The RGBA bytes for each place from 0 to 1."""
    stops = np.array([_rgba(color) for color in SHADES.split()])
    channels = [np.interp(places, np.linspace(0, 1, len(stops)), each) for each in stops.T]
    return np.stack(channels, axis=-1).round()


def _rgba(color: str) -> list[int]:
    return list(bytes.fromhex(color[1:].ljust(8, "f")))


def _axis_label(label: str, scale: Scale) -> str:
    return f"{printable(label, 120)}{' (log scale)' * scale.log}".strip()


def _spaced(count: int, room: float) -> range:
    return range(0, count, int(-(-count // max(room, 1))))


def _widest(labels: Sequence[str]) -> float:
    return min(max((text_width(label) for label in labels), default=0), WIDTH * 0.45)
