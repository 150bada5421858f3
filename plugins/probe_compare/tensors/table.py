"""The full table: a grade for every tensor."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from probe_compare.inputs.records import Columns, mapped
from probe_compare.options import Options
from probe_compare.tensors.align import Alignment
from probe_compare.tensors.measure import TINY, Measures
from probe_compare.tensors.tolerance import floors

FILE = "comparison.csv"
ROWS_AT_ONCE = 50_000

GRADES = (
    "identical", "within rounding", "diverged", "only in baseline", "only in candidate",
    "not compared",
)  # fmt: skip
IDENTICAL, ROUNDING, DIVERGED, ONLY_BASELINE, ONLY_CANDIDATE, NOT_COMPARED = range(len(GRADES))


@dataclass
class Grades:
    """For each row: an index into GRADES, where its error came from, and rounding's limit."""

    grade: np.ndarray
    origin: np.ndarray
    tolerance: np.ndarray


def grade(measures: Measures, options: Options, causes: list[int], parted: bool) -> Grades:
    """An error beyond the tolerance is a divergence only if a cause precedes it."""
    alignment, size = measures.alignment, len(measures.error)
    tolerance = floors(np.maximum(measures.eps, measures.mixed_eps) * (measures.eps > 0), options)
    beyond = measures.error > tolerance
    diverged = beyond if parted or causes else np.zeros(size, bool)
    if causes and not parted:
        diverged = beyond & (np.arange(size) >= min(causes))
    origin = np.full(size, None, object)
    origin[beyond] = "no cause found"
    origin[diverged] = "inherited"
    origin[causes], diverged[causes] = "introduced", True
    lone = [alignment.index_b < 0, alignment.index_a < 0, np.isnan(measures.error)]
    grades = np.select(
        [*lone, measures.identical, diverged],
        [ONLY_BASELINE, ONLY_CANDIDATE, NOT_COMPARED, IDENTICAL, DIVERGED],
        ROUNDING,
    )
    return Grades(grades, origin, tolerance)


def pieces(rank: int, measures: Measures, grades: Grades) -> Iterator[Columns]:
    modules = measures.alignment.per_row(lambda match: match.call.module)
    for start in range(0, len(modules), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        yield _piece(rank, modules[part], measures, grades, part)


def _piece(
    rank: int, modules: np.ndarray, measures: Measures, grades: Grades, part: slice
) -> Columns:
    whole = measures.alignment
    rows = Alignment(whole.a, whole.b, [], whole.index_a[part], whole.index_b[part])
    error = measures.error[part]
    columns = {
        "rank": np.full(len(modules), rank),
        "step": rows.either("step"),
        "phase": rows.either("phase"),
        "module": modules,
        "name": rows.either("name"),
        "slot": rows.either("slot"),
        "grade": np.array(GRADES, object)[grades.grade[part]],
        "origin": grades.origin[part],
        "error": np.where(error <= TINY, 0, error).astype(np.float32),
        "tolerance": grades.tolerance[part].astype(np.float32),
        "basis": measures.basis[part],
        "cosine": measures.cosine[part],
        "largest_error": measures.largest_error[part],
        "baseline_name": rows.both("name")[0],
    }
    for key in ("dtype", "shape", "norm"):
        columns[f"baseline_{key}"], columns[f"candidate_{key}"] = rows.both(key)
    for key in ("baseline_shape", "candidate_shape"):
        columns[key] = mapped(
            lambda shape: None if shape is None else str(list(shape)), columns[key]
        )
    columns["baseline_norm"][rows.index_a < 0] = columns["candidate_norm"][rows.index_b < 0] = (
        np.nan
    )
    return columns | {"file": rows.either("file"), "line": rows.either("line")}


def frames(steps: Iterable[Columns]) -> Iterator[pd.DataFrame]:
    """Join small steps, because making a DataFrame takes longer than comparing one of them."""
    waiting, rows = [], 0
    for piece in steps:
        waiting.append(piece)
        rows += len(piece["rank"])
        if rows >= ROWS_AT_ONCE:
            yield _frame(waiting)
            waiting, rows = [], 0
    if waiting:
        yield _frame(waiting)


def _frame(parts: list[Columns]) -> pd.DataFrame:
    columns = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    frame = pd.DataFrame(
        {key: pd.Series(values, dtype=values.dtype) for key, values in columns.items()}
    )
    frame["line"] = frame["line"].astype("Int64").mask(frame["line"] == 0)
    return frame
