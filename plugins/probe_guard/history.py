"""The loss and the gradient norm of each step, in bounded memory, and their spikes."""

import json
import math
import statistics
from collections import deque
from pathlib import Path

FILE = "history.json"
SERIES = ("loss", "gradient norm")

MAX_POINTS = 2000
# The latest steps are kept whole, and a spike is measured against them.
RECENT = 100
WARM_UP = 10

Point = tuple[int, float]


class Series:
    """Older steps are merged in ever wider groups. Each keeps its largest value, so peaks stay."""

    def __init__(self) -> None:
        self._recent: deque[Point] = deque()
        self._older: list[Point] = []
        self._width = 1
        self._in_last_group = 0
        self._early: list[float] = []
        self._at_first = math.inf

    def rise(self, value: float) -> float:
        """How many times the recent peak this value is. 0 where that says nothing.

        A loss that has all but vanished jumps by orders of magnitude, so the value must also be
        above what the run began with.
        """
        if value <= self._at_first or value <= self._recent[-1][1]:
            return 0
        peak = max(abs(each) for _, each in self._recent)
        return value / peak if peak else 0

    def add(self, step: int, value: float) -> None:
        if len(self._early) < WARM_UP:
            self._early.append(abs(value))
            if len(self._early) == WARM_UP:
                self._at_first = statistics.median(self._early)
        self._recent.append((step, value))
        if len(self._recent) > RECENT:
            self._merge(self._recent.popleft())

    def _merge(self, point: Point) -> None:
        if self._in_last_group % self._width:
            self._older[-1] = _higher(self._older[-1], point)
        else:
            if len(self._older) == MAX_POINTS:
                self._older = list(map(_higher, self._older[::2], self._older[1::2]))
                self._width *= 2
            self._older.append(point)
            self._in_last_group = 0
        self._in_last_group += 1

    def points(self) -> list[Point]:
        return [*self._older, *self._recent]


def _higher(first: Point, second: Point) -> Point:
    return second if second[1] > first[1] else first


class History:
    def __init__(self) -> None:
        self.series = {name: Series() for name in SERIES}

    def add(self, step: int, name: str, value: float | None) -> float:
        """Keep a finite value, and return its `rise`."""
        if value is None or not math.isfinite(value):
            return 0
        rise = self.series[name].rise(value)
        self.series[name].add(step, value)
        return rise

    def write(self, folder: Path) -> None:
        draft = folder / f".{FILE}"
        draft.write_text(json.dumps({name: each.points() for name, each in self.series.items()}))
        draft.replace(folder / FILE)


def read(folder: Path) -> dict[str, list[Point]]:
    path = folder / FILE
    return json.loads(path.read_text()) if path.exists() else {}
