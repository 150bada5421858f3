"""What the report keeps of the full table, in bounded memory."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probe_compare.tensors import table
from probe_compare.tensors.measure import SHAPE, TINY, UNRELATED, Measures
from probe_compare.tensors.table import GRADES, Grades

MAX_LONE = 2000
MAX_ROWS = 300
MAX_POINTS = 1500


@dataclass
class Profile:
    """One step in detail: the error of the outputs, in execution order."""

    rank: int
    step: int
    series: dict[str, tuple[list[float], list[float]]]
    mark: tuple[float, str] | None
    rows: list[list[Any]]
    peaks: dict[str, str]
    names: dict[float, str]


@dataclass
class Totals:
    grades: np.ndarray = field(default_factory=lambda: np.zeros(len(GRADES), np.int64))
    comparable: int = 0
    bases: Counter[str] = field(default_factory=Counter)
    dtypes: Counter[tuple[str, str]] = field(default_factory=Counter)
    lone: dict[tuple[Any, ...], list[Any]] = field(default_factory=dict)
    lone_calls: int = 0
    modules: tuple[set[str | None], set[str | None]] = field(default_factory=lambda: (set(), set()))
    phases: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    by_step: dict[int, float] = field(default_factory=dict)
    profiles: dict[tuple[int, int], Profile] = field(default_factory=dict)

    def add(self, rank: int, measures: Measures, grades: Grades, causes: list[int]) -> None:
        alignment = measures.alignment
        self.grades += np.bincount(grades.grade, minlength=len(GRADES))
        compared = ~np.isnan(measures.error)
        telling = compared & (measures.basis != SHAPE) & (measures.eps > 0)
        self.comparable += int(telling[alignment.model_start :].sum())
        self.bases.update(measures.basis[compared].tolist())
        a, b = alignment.both("dtype")
        self.dtypes.update(zip(a[compared & (a != b)], b[compared & (a != b)], strict=True))
        for side, step in enumerate((alignment.a, alignment.b)):
            self.modules[side].update({call.module for call in step.calls})
            self.phases[side].update({call.phase for call in step.calls})
        self._add_lone(measures)
        self._add_step(measures, telling)
        if causes or not self.profiles:
            self.profiles[rank, alignment.b.number] = _profile(rank, measures, grades, causes)

    def _add_step(self, measures: Measures, telling: np.ndarray) -> None:
        alignment = measures.alignment
        results = telling & alignment.is_output & (alignment.either("phase") == "forward")
        results[: alignment.model_start] = False
        errors, step = measures.error[results] if results.any() else [0.0], alignment.b.number
        self.by_step[step] = max(self.by_step.get(step, 0), float(np.median(errors)))

    def _add_lone(self, measures: Measures) -> None:
        for match in measures.alignment.matches:
            if match.paired:
                continue
            self.lone_calls += 1
            call = match.call
            key = (
                "candidate" if match.b else "baseline",
                call.phase,
                call.module,
                call.op,
                call.site,
            )
            if key in self.lone:
                self.lone[key][1] += 1
            elif len(self.lone) < MAX_LONE:
                self.lone[key] = [call.name, 1]


def _profile(rank: int, measures: Measures, grades: Grades, causes: list[int]) -> Profile:
    alignment = measures.alignment
    shown = alignment.is_output & ~np.isnan(measures.error) & ~measures.parameter_gradient
    shown &= alignment.either("phase") != "optimizer"
    shown[: alignment.model_start] = False
    shown[causes] = True
    rows = np.flatnonzero(shown)
    # Consecutive rows of one module share a point. With a point for each op, the constants and
    # masks among them would make the chart zigzag.
    places = alignment.per_row(lambda match: hash((match.call.module, match.call.phase)), np.int64)
    by_op = alignment.model_start == 0 and not alignment.parent_modules
    starts = np.flatnonzero(by_op | np.isin(rows, causes) | (np.diff(places[rows], prepend=0) != 0))
    errors = np.nan_to_num(measures.error[rows], nan=UNRELATED)
    errors = (
        np.maximum.reduceat(np.where(errors > TINY, errors, 0), starts) if rows.size else errors
    )
    phases, series, peaks = alignment.either("phase")[rows[starts]], {}, {}
    for phase in ("forward", "backward", "optimizer"):
        if (positions := np.flatnonzero(phases == phase)).size:
            series[phase] = _thinned(positions, errors[positions])
            if errors[peak := positions[errors[positions].argmax()]]:
                call = alignment.match_of(rows[starts[peak]]).call
                peaks[phase] = call.module or call.name
    mark = None
    if causes:
        call = alignment.match_of(causes[0]).call
        position = float(np.searchsorted(rows[starts], causes[0]))
        mark = position, f"first divergence: {call.module or call.name}"
    named = range(0, len(starts), len(starts) // MAX_POINTS + 1)
    calls = {float(at): alignment.match_of(rows[starts[at]]).call for at in named}
    names = {at: call.name if by_op else call.module or "" for at, call in calls.items()}
    around = _rows(measures, grades, causes)
    return Profile(rank, alignment.b.number, series, mark, around, peaks, names)


def _thinned(x: np.ndarray, y: np.ndarray) -> tuple[list[float], list[float]]:
    starts = np.arange(0, len(x), -(-len(x) // MAX_POINTS))
    return x[starts].tolist(), np.maximum.reduceat(y, starts).tolist()


def _rows(measures: Measures, grades: Grades, causes: list[int]) -> list[list[Any]]:
    """The rows from just before the first cause, or else those with the largest errors."""
    alignment = measures.alignment
    rows = np.flatnonzero(grades.grade <= table.DIVERGED)
    if causes:
        rows = rows[max(np.searchsorted(rows, causes[0]) - 10, 0) :][:MAX_ROWS]
    else:
        rows = rows[np.argsort(-measures.error[rows], kind="stable")[:MAX_ROWS]]
    return [
        [
            alignment.match_of(row).call.name, alignment.match_of(row).call.module,
            alignment.either_at(row, "slot"), GRADES[grades.grade[row]], grades.origin[row],
            round(float(measures.error[row]), 20), measures.basis[row],
        ]
        for row in rows.tolist()
    ]  # fmt: skip
