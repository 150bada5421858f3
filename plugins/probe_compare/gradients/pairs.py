"""Pairs the rows of two grad_probe runs, and measures how far apart each pair is."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from probe_compare.options import Options
from probe_runner.plugin import Run

KEY = ["step", "repeat", "name"]
SIDES = ("_baseline", "_candidate")

_COLUMNS = [
    *KEY, "module", "shape", "numel", "num_nan", "num_inf", "num_zero", "norm", "hash", "sketch",
    "dtype", "precision", "has_grad", "skipped", "weight_norm", "weight_hash",
]  # fmt: skip
# The relative error that rounding alone leaves in a gradient, by the coarsest dtype on its way.
# These are far above one epsilon, since a ReLU that rounds to the other side drops a whole path.
_ROUNDING = {"float64": 1e-7, "float32": 1e-3, "float16": 0.2, "bfloat16": 0.45}
# A gradient that cancels, like that of a bias before a normalisation, is all rounding error. So it
# is measured against at least this share of the largest gradient in its module.
_SMALLEST_SHARE = 0.1


def read_side(run: Run, rank: int, shift: int, options: Options | None = None) -> pd.DataFrame:
    """One rank's rows. With `options`, they are the baseline's and take the candidate's names."""
    rows = run.table("records", _COLUMNS, rank).drop(columns="rank")
    rows["step"] += shift
    if options is not None:
        rows["name"] = rows["name"].map({n: options.renamed(n) for n in rows["name"].unique()})
    rows["repeat"] = rows.groupby(["step", "name"]).cumcount()
    rows["shape"] = [str(shape.tolist()) for shape in rows["shape"]]
    rows[["norm", "weight_norm"]] = rows[["norm", "weight_norm"]].astype(float).fillna(0.0)
    rows["bad"] = rows["num_nan"].astype(float) + rows["num_inf"].astype(float) > 0
    rounding = [rows[key].map(_ROUNDING).astype(float) for key in ("dtype", "precision")]
    rows["rounding"] = np.fmax(*rounding).fillna(_ROUNDING["float32"])
    return rows


def whole(run: Run, rows: pd.DataFrame, shift: int, options: Options | None = None) -> pd.DataFrame:
    """These rows of one rank, with the norms of the whole gradients in place of the shards'."""
    known = run.table("parameters", ["name", "shape", "shards"]).drop_duplicates("name")
    known = known.set_index(known["name"].map(options.renamed if options else str))
    ranks = pd.concat(read_side(run, rank, shift, options) for rank in run.ranks)
    by_key = ranks.assign(square=ranks["norm"] ** 2).groupby(KEY)
    rows = rows.drop(columns="bad").join(by_key.agg({"square": "mean", "bad": "any"}), on=KEY)
    return rows.assign(
        norm=np.sqrt(rows["square"] * rows["name"].map(known["shards"])),
        shape=rows["name"].map(known["shape"].map(lambda shape: str(shape.tolist()))),
        hash=str(options is None), sketch=None, weight_hash=None,
    ).drop(columns="square")  # fmt: skip


def measure(baseline: pd.DataFrame, candidate: pd.DataFrame) -> pd.DataFrame:
    """The rows that both have, with `error`, `identical` and `rounding`."""
    pairs = baseline.merge(candidate, on=KEY, suffixes=SIDES)
    sketches = [_sketches(pairs.pop(f"sketch{side}"), pairs[f"norm{side}"]) for side in SIDES]
    distance = np.linalg.norm(sketches[0] - sketches[1], axis=1)
    # The sketches give an estimate, and the norms a bound that it must not fall under.
    distance = np.maximum(distance, (pairs["norm_baseline"] - pairs["norm_candidate"]).abs())
    norm = np.maximum(pairs["norm_baseline"], pairs["norm_candidate"])
    module = pairs["module_candidate"].where(pairs["module_candidate"].notna(), pairs["name"])
    largest = norm.groupby([pairs["step"], module]).transform("max")
    pairs["error"] = (distance / np.maximum(norm, _SMALLEST_SHARE * largest)).fillna(0.0)
    pairs["identical"] = same(pairs, "hash") & same(pairs, "shape")
    pairs["rounding"] = np.maximum(pairs["rounding_baseline"], pairs["rounding_candidate"])
    return pairs


def same(pairs: pd.DataFrame, column: str) -> pd.Series:
    baseline, candidate = (pairs[column + side] for side in SIDES)
    return (baseline == candidate) | (baseline.isna() & candidate.isna())


def _sketches(stored: pd.Series, norms: pd.Series) -> np.ndarray:
    blank = bytes(256)
    joined = b"".join(each if isinstance(each, bytes) else blank for each in stored)
    return np.frombuffer(joined, "<f4").reshape(-1, 64) * norms.to_numpy()[:, None]


def add_agreement(
    pairs: pd.DataFrame, runs: tuple[Run, Run], rank: int, shifts: tuple[int, int], options: Options
) -> None:
    """Add the share of values whose direction agrees. One step's bits are in memory at a time."""
    flips: dict[tuple[int, int, str], int] = {}
    candidates = _steps(runs[1], rank, shifts[1])
    step: float = -1
    theirs: dict[tuple[int, str], bytes] = {}
    for wanted, ours in _steps(runs[0], rank, shifts[0]):
        while step < wanted:
            step, theirs = next(candidates, (np.inf, {}))
        for (repeat, name), signs in ours.items() if step == wanted else ():
            key = (repeat, options.renamed(name))
            if len(theirs.get(key, b"")) == len(signs):
                flips[(wanted, *key)] = _flips(signs, theirs[key])
    counts = [flips.get(key, np.nan) for key in zip(*(pairs[each] for each in KEY), strict=True)]
    # A complex value has a bit for each of its parts.
    pairs["values"] = pairs["numel_candidate"] * (
        1 + pairs["dtype_candidate"].str.startswith("complex")
    )
    pairs["flips"] = pd.Series(counts, pairs.index, float).where(same(pairs, "shape"))
    pairs["agreement"] = 1 - pairs["flips"] / pairs["values"]


def _steps(run: Run, rank: int, shift: int) -> Iterator[tuple[int, dict[tuple[int, str], bytes]]]:
    rows = (row for batch in run.batches("directions", rank=rank) for row in batch.to_pylist())
    for step, group in itertools.groupby(rows, lambda row: row["step"]):
        yield step + shift, {(row["repeat"], row["name"]): row["signs"] for row in group}


def _flips(ours: bytes, theirs: bytes) -> int:
    if ours == theirs:
        return 0
    return (int.from_bytes(ours, "big") ^ int.from_bytes(theirs, "big")).bit_count()
