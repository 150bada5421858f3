"""One tensor's summary, and the distance between two sides that may hold it in other pieces."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from probe_compare.inputs.records import Columns, Shape
from probe_runner.plugin import dtype_info

ROW_SUMS = 8


@dataclass(slots=True, eq=False)
class Value:
    """`sketch` is scaled to the tensor's norm. `rows` has a few signed sums of each row.

    `broken` says that it holds NaN or +Inf. The statistics are those of the finite values.
    """

    name: str
    module: str | None
    site: tuple[str | None, int | None]
    dtype: str
    shape: Shape
    numel: int
    broken: bool
    min: float
    max: float
    mean: float
    norm: float
    hash: str | None
    sketch: np.ndarray | None
    rows: np.ndarray | None = None
    requires_grad: bool = False
    rank: int = 0

    @classmethod
    def of_record(cls, columns: Columns, index: int, name: str, rank: int) -> "Value":
        low, high, mean, norm = (float(columns[k][index]) for k in ("min", "max", "mean", "norm"))
        bad = columns["num_nan"][index] + columns["num_inf"][index] - columns["num_neg_inf"][index]
        sketch = columns["sketch"][columns["sketch_row"][index]] if "sketch" in columns else None
        return cls(
            name, columns["module"][index], (columns["file"][index], int(columns["line"][index])),
            columns["dtype"][index], columns["shape"][index], int(columns["numel"][index]),
            bool(bad), low, high, mean, norm,
            None if sketch is None else columns["hash"][index],
            None if sketch is None else sketch.astype(float) * norm, rank=rank,
        )  # fmt: skip

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(max(self.numel, 1))

    @property
    def eps(self) -> float:
        return dtype_info(self.dtype).eps

    @property
    def axes(self) -> Shape:
        return tuple(size for size in self.shape if size != 1) if 1 in self.shape else self.shape

    def divided(self, by: float) -> "Value":
        sketch = None if self.sketch is None else self.sketch / by
        return replace(
            self, min=self.min / by, max=self.max / by, mean=self.mean / by, norm=self.norm / by,
            sketch=sketch, hash=self.hash and f"{self.hash}/{by}",
        )  # fmt: skip


def pooled(pieces: Sequence[Value]) -> Value:
    """The statistics of all the pieces' values together. Their order is lost."""
    if len(pieces) == 1:
        return pieces[0]
    full = [each for each in pieces if each.numel] or pieces
    numel = sum(each.numel for each in full)
    return replace(
        full[0], shape=(numel,), numel=numel, broken=any(each.broken for each in full),
        min=min(each.min for each in full), max=max(each.max for each in full),
        mean=sum(each.mean * each.numel for each in full) / max(numel, 1),
        norm=math.hypot(*(each.norm for each in full)), hash=None, sketch=None, rows=None,
    )  # fmt: skip


def holds_copies(a: Value, b: Value) -> bool:
    """Whether one could hold the other's values, once or once for each rank."""
    small, large = sorted((a.numel, b.numel))
    return small > 0 and large % small == 0


def in_step(a: Sequence[Value], b: Sequence[Value]) -> list[tuple[Value, Value]]:
    """The pieces that hold the same elements: shards cut alike, or whole copies on every rank."""
    if len(a) == len(b):
        pairs = list(zip(a, b, strict=True))
    else:
        pairs = [(each, b[0]) for each in a[1:]] + [(a[0], each) for each in b]
    alike = all(
        x.axes == y.axes and x.sketch is not None and y.sketch is not None for x, y in pairs
    )
    return pairs if alike else []


def error(a: Sequence[Value], b: Sequence[Value], same_order: bool = True) -> float:
    """The relative error |a - b| / max(|a|, |b|), by sketches if the pieces match.

    Otherwise it rests on statistics, which no transposing, splitting or sharding changes.
    """
    if any(each.broken for each in a) != any(each.broken for each in b):
        return 1.0
    pairs = in_step(a, b) if same_order else []
    if not pairs:
        return statistics_error(pooled(a), pooled(b))
    size = math.hypot(*(max(x.norm, y.norm) for x, y in pairs))
    return math.hypot(*(distance(x, y) for x, y in pairs)) / size if size else 0.0


def distance(a: Value, b: Value) -> float:
    if a.sketch is None or b.sketch is None or a.hash and a.hash == b.hash:
        return 0.0
    # The norms are exact, and no two tensors are closer than their norms.
    return max(math.dist(a.sketch.tolist(), b.sketch.tolist()), abs(a.norm - b.norm))


def statistics_error(a: Value, b: Value) -> float:
    rms, peak = max(a.rms, b.rms), max(map(abs, (a.min, a.max, b.min, b.max)))
    if not rms > 0 or not peak > 0:
        return 0.0
    spread = max(abs(a.rms - b.rms), abs(a.mean - b.mean)) / rms
    return max(spread, abs(a.min - b.min) / peak, abs(a.max - b.max) / peak)


def row_errors(a: Sequence[Value], b: Sequence[Value]) -> np.ndarray | None:
    """Look for each of one side's rows among the other's, wherever it stands in a batch.

    A side may have more rows, as a padded batch has. So this is tried both ways, and the better
    one counts. The result has each row's distance from the nearest, relative to a typical row.
    """
    if any(each.rows is None for each in (*a, *b)):
        return None
    x, y = (np.concatenate([np.asarray(each.rows, float) for each in side]) for side in (a, b))
    x, y = (rows[np.isfinite(rows).all(1) & rows.any(1)] for rows in (x, y))
    if not len(x) or not len(y):
        return None
    return min(_nearest(x, y), _nearest(y, x), key=lambda errors: (errors**2).mean())


def _nearest(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    among = np.unique(among, axis=0)
    halves = (among**2).sum(1) / 2
    chunks = np.array_split(rows, len(rows) * len(among) // 2**22 + 1)
    best = np.concatenate([(halves - chunk @ among.T).argmin(1) for chunk in chunks])
    return np.linalg.norm(rows - among[best], axis=1) / math.sqrt((rows**2).sum(1).mean())
