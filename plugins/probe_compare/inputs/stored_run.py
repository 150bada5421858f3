"""Reads a tensor_check run, one step at a time."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from probe_compare.inputs.records import (
    COUNTS,
    FLAGS,
    SKETCH_SIZE,
    STATISTICS,
    TEXTS,
    Columns,
    joined,
)
from probe_runner.plugin import Run, UsageError


class StoredRun:
    """`shift` is added to its step numbers."""

    statistics_only = False

    def __init__(self, run: Run, shift: int = 0) -> None:
        self.run, self.shift = run, shift
        self.path = run.path
        self.ranks = [rank for rank in run.ranks if _has_records(run, rank)]
        self.step_count = max((each.state.steps for each in run.processes), default=0)
        by_level = {"L0": {"module"}, "L1": {"api"}, "L2": {"kernel"}, "mix": {"module", "api"}}
        self.kinds = by_level[run.level]

    def steps(self, rank: int) -> Iterator[Columns]:
        for _, pieces in itertools.groupby(self._pieces(rank), lambda piece: piece["step"][0]):
            yield _joined_with_sketches(list(pieces))

    def facts(self) -> dict[str, Any]:
        return run_facts(self.run)

    def _pieces(self, rank: int) -> Iterator[Columns]:
        for batch in self.run.batches("records", rank=rank):
            if not batch.num_rows:
                continue
            try:
                columns = _columns(batch)
            except (KeyError, ValueError, pa.ArrowException) as error:
                raise UsageError(
                    f"The records of {self.path} are not as tensor_check writes them ({error}). "
                    "Record the run again."
                ) from None
            columns["step"] = columns["step"] + self.shift
            cuts = [0, *np.flatnonzero(np.diff(columns["step"])) + 1, batch.num_rows]
            for start, end in itertools.pairwise(cuts):
                yield _sharing_sketches({key: each[start:end] for key, each in columns.items()})


def _sharing_sketches(piece: Columns) -> Columns:
    """Keep each distinct value's sketch once: they are most of a step's memory."""
    piece["sketch_row"] = pd.factorize(piece["hash"])[0]
    piece["sketch"] = piece["sketch"][np.unique(piece["sketch_row"], return_index=True)[1]]
    return piece


def _joined_with_sketches(pieces: list[Columns]) -> Columns:
    before = 0
    for piece in pieces:
        piece["sketch_row"] += before
        before += len(piece["sketch"])
    return joined(pieces)


def run_facts(run: Run) -> dict[str, Any]:
    return {**run.environment, **vars(run.settings), "task": run.options}


def _has_records(run: Run, rank: int) -> bool:
    return any(each.state.observed for each in run.processes if each.state.rank == rank)


def _columns(batch: pa.RecordBatch) -> Columns:
    columns = {key: _texts(batch.column(key)) for key in TEXTS}
    columns["shape"] = _shapes(batch.column("shape"))
    for keys, blank in ((COUNTS, 0), (STATISTICS, 0.0), (FLAGS, False)):
        for key in keys:
            columns[key] = batch.column(key).fill_null(blank).to_numpy(zero_copy_only=False)
    sketches = batch.column("sketch").fill_null(bytes(4 * SKETCH_SIZE)).to_pylist()
    values = np.frombuffer(b"".join(sketches), "<f4")
    columns["sketch"] = values.reshape(batch.num_rows, SKETCH_SIZE)
    return columns


def _texts(array: pa.Array) -> np.ndarray:
    """Equal texts share one Python object, which keeps a million rows small."""
    encoded = array.dictionary_encode()
    distinct = np.array([*encoded.dictionary.to_pylist(), None], object)
    return distinct[encoded.indices.fill_null(-1).to_numpy()]


def _shapes(array: pa.Array) -> np.ndarray:
    """Equal shapes share one tuple. Arrow cannot find equal lists, so it is given them as text."""
    texts = pc.binary_join(array.cast(pa.list_(pa.string())), ",")
    codes = texts.dictionary_encode(null_encoding="encode").indices.to_numpy()
    distinct = array.take(np.unique(codes, return_index=True)[1]).to_pylist()
    return np.fromiter((tuple(sizes or ()) for sizes in distinct), object)[codes]
