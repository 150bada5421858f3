"""A run's gradients as one table of whole parameters, which is what the checks read."""

from collections.abc import Container, Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from probe_grad_probe.tables import MANUAL
from probe_runner.plugin import Finding, Run, site_details

SERIES = ["rank", "name"]
MOMENT = ["step", "repeat"]
MAX_LISTED = 50

_FLOATS = ["min", "max", "mean", "norm", "lr", "weight_norm"]
_COUNTS = ["numel", "num_nan", "num_inf", "num_zero", "update_tried", "update_lost"]
_COLUMNS = [
    *MOMENT, "name", "hash", "weight_hash", "weight_constant", "optimizer",
    "has_grad", "skipped", "called", "partial", *_FLOATS, *_COUNTS,
]  # fmt: skip


class History:
    """What a run stored, in the shapes that the checks need.

    parameters  one row per rank and parameter, watched or not
    local       one row per rank, parameter and step, for the values that the rank holds
    whole       the same with shards combined, under the lowest rank that holds one
    distinct    `whole` with one of each set of identical replicas
    applied     `distinct` without skipped steps, up to the first non-finite gradient
    """

    def __init__(self, run: Run) -> None:
        self.parameters = run.table("parameters")
        self.local = _read_records(run)
        self.several_ranks = any(process.state.world_size > 1 for process in run.processes)
        self.all_finished = all(each.state.status == "finished" for each in run.processes)
        self.all_steps = not run.settings.steps
        self._run = run

    @cached_property
    def by_hand(self) -> bool:
        """Whether no optimizer stepped at all."""
        return bool((self.local["optimizer"] == MANUAL).all())

    @cached_property
    def losses(self) -> pd.Series:
        """The mean of the finite losses of each step, over its backward passes and ranks."""
        rows = self._run.table("losses", ["step", "loss"]).astype({"loss": float}).dropna()
        return rows.groupby("step")["loss"].mean()

    @cached_property
    def watched(self) -> pd.DataFrame:
        watched = self.parameters[self.parameters["state"] == "watched"]
        # Until a trainer's first update, its parameters look like plain ones.
        sharded = watched["name"].isin(watched.loc[watched["sharing"] == "zero", "name"])
        watched = watched[~sharded | (watched["sharing"] == "zero")]
        return watched.drop_duplicates(SERIES, keep="last")

    @cached_property
    def layers(self) -> pd.DataFrame:
        """One row per name, in the order in which the modules first ran, with where they did.

        `main` marks the parameter that speaks for its module: the largest, so never a bias.
        """
        layers = self.watched.drop_duplicates("name")[["name", "module", "shape", "weight_dtype"]]
        layers = layers.set_index("name")
        layers["size"] = [int(np.prod(shape)) for shape in layers["shape"]]
        layers["ndim"] = [len(shape) for shape in layers["shape"]]
        # A tensor outside any module is a layer by itself.
        layers["layer"] = layers["module"].where(layers["module"].notna(), layers.index)
        layers["bias"] = ["bias" in name.rpartition(".")[2] for name in layers.index]
        largest = layers.sort_values(["bias", "size"], ascending=[True, False], kind="stable")
        layers["main"] = ~largest["layer"].duplicated()
        calls = self._run.table("modules").drop_duplicates("module").set_index("module")
        callers = layers["module"].map(lambda module: _nearest_called(module, calls.index))
        layers = layers.assign(caller=callers).join(calls[["file", "line"]], on="caller")
        layers["order"] = _running_order(calls.index, layers["module"])
        layers = layers.sort_values("order", kind="stable")
        return layers.assign(order=np.arange(len(layers)))

    @cached_property
    def whole(self) -> pd.DataFrame:
        rows = self.local.merge(self.watched[[*SERIES, "home", "shards"]], on=SERIES)
        sharded = rows["shards"] > 1
        parts = [rows[~sharded].assign(shards_seen=1)]
        if sharded.any():
            parts.append(_combine_shards(rows[sharded]))
        whole = pd.concat(parts, ignore_index=True).drop(columns="home")
        whole["complete"] = (whole["shards_seen"] >= whole["shards"]) & ~whole["partial"]
        whole["live"] = whole["has_grad"] & (whole["num_zero"] < whole["numel"])
        whole["bad"] = whole["num_nan"] + whole["num_inf"] > 0
        return whole.sort_values([*MOMENT, "rank"], kind="stable", ignore_index=True)

    @cached_property
    def distinct(self) -> pd.DataFrame:
        whole = self.whole
        values = whole[[*MOMENT, "norm", "mean", "bad", "weight_norm"]]
        digests = pd.util.hash_pandas_object(values, index=False)
        series = digests.groupby([whole["rank"], whole["name"]]).sum().reset_index(name="digest")
        kept = series.drop_duplicates(["name", "digest"])[SERIES]
        about = self.layers[["layer", "order", "main", "bias", "ndim", "weight_dtype"]]
        return whole.merge(kept, on=SERIES).join(about, on="name")

    @cached_property
    def applied(self) -> pd.DataFrame:
        rows = self.distinct[~self.distinct["skipped"]]
        if rows["bad"].any():  # From then on, everything is an effect of that step.
            rows = rows[rows["step"] < rows.loc[rows["bad"], "step"].min()]
        return rows

    def finding(
        self, severity: str, kind: str, message: str, row: Any, phase: str, **details: Any
    ) -> Finding:
        """A finding on the rank, step and parameter of a row, at its module's first call."""
        layer = self.layers.loc[row["name"]]
        file, line, module = (_or_none(layer[key]) for key in ("file", "line", "module"))
        line = None if line is None else int(line)
        return Finding(
            severity, kind, message, int(row["rank"]), int(row["step"]), phase, row["name"],
            module=module, file=file, line=line, details={**site_details(file, line), **details},
        )  # fmt: skip

    def concerned(self, rows: pd.DataFrame) -> dict[str, Any]:
        """The details that say which parameters and modules a finding stands for."""
        names = rows["name"].drop_duplicates()
        modules = self.layers.loc[names, "module"].dropna().drop_duplicates()
        return {"parameters": list(names[:MAX_LISTED]), "modules": list(modules[:MAX_LISTED])}


def _read_records(run: Run) -> pd.DataFrame:
    rows = run.table("records", _COLUMNS)
    rows[_FLOATS] = rows[_FLOATS].astype(float)
    rows[_COUNTS] = rows[_COUNTS].fillna(0).astype("int64")
    if len(run.processes) > len(run.ranks):
        # Steps restart in a second process of one rank, so its rows follow the first one's.
        rows["repeat"] = rows.groupby([*SERIES, "step"]).cumcount()
    return rows


def _combine_shards(rows: pd.DataFrame) -> pd.DataFrame:
    finite = rows["numel"] - rows["num_nan"] - rows["num_inf"]
    rows = rows.assign(
        rank=rows["home"],
        finite=finite,
        mean=rows["mean"] * finite,
        norm=rows["norm"] ** 2,
        weight_norm=rows["weight_norm"] ** 2,
    )
    groups = rows.groupby([*SERIES, *MOMENT], sort=False)
    sums = groups[[*_COUNTS, "finite", "mean", "norm", "weight_norm"]].sum(min_count=1)
    flags = ["has_grad", "skipped", "called", "partial"]
    whole = pd.concat(
        [
            sums,
            groups[["min", "weight_constant"]].min(),
            groups[["max", "lr", "optimizer", "shards", *flags]].max(),
        ],
        axis=1,
    )
    whole["mean"] /= whole.pop("finite")
    whole[["norm", "weight_norm"]] **= 0.5
    return whole.assign(shards_seen=groups.size()).reset_index()


def _running_order(ended: Iterable[str], modules: Iterable[Any]) -> list[int]:
    """A module begins with its first child, and one that never ran with the one that holds it."""
    begun: dict[str, int] = {}
    for module in ended:
        for path in reversed(_lineage(module)):
            begun.setdefault(path, len(begun))
    lineages = (_lineage(module) if isinstance(module, str) else [] for module in modules)
    return [
        next((begun[path] for path in paths if path in begun), len(begun)) for paths in lineages
    ]


def _nearest_called(module: Any, called: Container[str]) -> str | None:
    """The module, or the one around it if its own call was not seen, as in compiled code."""
    paths = _lineage(module) if isinstance(module, str) else []
    return next((path for path in paths if path in called), None)


def _lineage(path: str) -> list[str]:
    """`a.b` gives `a.b`, `a` and the outermost module's empty path."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def _or_none(value: Any) -> Any:
    return None if pd.isna(value) else value
