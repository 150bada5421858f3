"""grad_probe's charts, tables and CSV files."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from probe_grad_probe.history import MOMENT, History
from probe_grad_probe.options import Options
from probe_grad_probe.tables import STATISTICS
from probe_runner.plugin import (
    BarChart,
    Finding,
    Heatmap,
    LineChart,
    Run,
    Section,
    Table,
    write_csv,
)

MAX_BARS, MAX_LINES = 60, 6

_MODEL = "(model)"
_WHOLE = [
    "rank", *MOMENT, "name", "shards", "shards_seen", "numel", "num_nan", "num_inf", "num_zero",
    "min", "max", "mean", "norm", "weight_norm", "has_grad", "skipped",
]  # fmt: skip


def _write_tables(run: Run, history: History, options: Options, table: pd.DataFrame) -> None:
    write_csv(run.path / "gradients.csv", _records(run, options))
    write_csv(run.path / "parameters.csv", table)
    if (history.whole["shards"] > 1).any():
        write_csv(run.path / "whole_gradients.csv", history.whole[_WHOLE])


def build(
    run: Run, history: History, options: Options, findings: Sequence[Finding]
) -> list[Section]:
    """The report's sections. The CSV files are written on the way."""
    norms = _layer_norms(history)
    marked = _with_non_finite(norms, history)
    table = _by_parameter(history)
    _write_tables(run, history, options, table)
    sections: list[Section] = [
        _heatmap(marked, history),
        _by_step(marked, findings),
        _by_layer(norms),
        Table(
            "Parameters",
            [column.replace("_", " ") for column in table.columns],
            table.astype(object).where(table.notna(), None).to_numpy().tolist(),
            "Over the steps that were applied, with shards combined. Also in parameters.csv.",
        ),
    ]
    if run.level in ("L2", "mix"):
        sections.append(_intervals(run, history, options))
    return sections if norms.notna().any(axis=None) else sections[3:]


def _interval_labels(bounds: Sequence[float]) -> list[str]:
    edges = ["-inf", *map(str, bounds), "inf"]
    return [f"({low}, {high}]" for low, high in pairwise(edges)]


def _records(run: Run, options: Options) -> Iterator[pd.DataFrame]:
    columns = [*MOMENT, "name", "module", *STATISTICS, "has_grad", "skipped", "lr", "weight_norm"]
    with_shares = run.level in ("L2", "mix")
    for rank in run.ranks:
        rows = run.table("records", columns + ["zero_share", "shares"] * with_shares, rank)
        if with_shares:
            labels = _interval_labels(options.bounds)
            rows[labels] = _matrix(rows.pop("shares"), len(labels))
        yield rows


def _matrix(shares: pd.Series, width: int) -> np.ndarray:
    missing = np.full(width, np.nan)
    return np.array([missing if row is None else row for row in shares]).reshape(-1, width)


def _by_parameter(history: History) -> pd.DataFrame:
    rows = history.distinct
    kept = ~rows["skipped"]
    rows = rows.assign(
        norm=rows["norm"].mask(rows["bad"], np.inf).where(kept),
        zeros=(rows["num_zero"] / rows["numel"]).where(kept & rows["has_grad"]),
        lost=rows["update_lost"] * kept,
        tried=rows["update_tried"] * kept,
    )
    table = rows.groupby(["order", "rank"]).agg(
        name=("name", "first"), numel=("numel", "first"), shards=("shards", "first"),
        steps=("step", "size"), with_gradient=("live", "sum"), non_finite=("bad", "sum"),
        first_norm=("norm", "first"), median_norm=("norm", "median"), max_norm=("norm", "max"),
        last_norm=("norm", "last"), zero_share=("zeros", "mean"),
        weight_norm=("weight_norm", "last"), lost_updates=("lost", "sum"), tried=("tried", "sum"),
    )  # fmt: skip
    applied = rows[kept].set_index(["order", "rank"]).sort_values(MOMENT, kind="stable")
    for end in ("first", "last"):
        table[f"{end}_norm"] = _norms(applied[~applied.index.duplicated(end)])
    worst = applied.sort_values(["num_nan", "norm"], na_position="first")
    table["max_norm"] = _norms(worst[~worst.index.duplicated("last")])
    table["lost_updates"] /= table.pop("tried")
    table = table.reset_index("rank").reset_index(drop=True)
    return table if history.several_ranks else table.drop(columns="rank")


def _norms(rows: pd.DataFrame) -> pd.Series:
    """NaN is written as a word, because the page and the CSV leave the number NaN blank."""
    has_nan = rows["num_nan"] > 0
    return rows["norm"].astype(object).mask(has_nan, "NaN") if has_nan.any() else rows["norm"]


def _layer_norms(history: History) -> pd.DataFrame:
    """Layers in running order by steps. Where ranks differ, the largest norm."""
    rows = history.distinct
    norms = rows["norm"].where(~rows["skipped"] & ~rows["bad"])
    squares = (norms.groupby([rows["name"], rows["step"]]).max() ** 2).unstack()
    layers = history.layers.loc[history.layers.index.isin(squares.index), "layer"]
    norms = squares.loc[layers.index].groupby(layers, sort=False).sum(min_count=1) ** 0.5
    return norms.rename(index={"": _MODEL})


def _with_non_finite(norms: pd.DataFrame, history: History) -> pd.DataFrame:
    """Inf where a layer's gradient was applied and not finite, which the charts draw in red."""
    spoilt = history.distinct.query("bad and not skipped")
    counts = pd.crosstab(spoilt["layer"].replace("", _MODEL), spoilt["step"])
    return norms.mask(counts.reindex_like(norms) > 0, np.inf)


def _merged(values: pd.DataFrame, most: int) -> pd.DataFrame:
    """At most so many rows: neighbours become one, which holds their largest values."""
    if len(values) <= most:
        return values.rename(index=str)
    bins = np.arange(len(values)) * most // len(values)
    groups = pd.Series(values.index).groupby(bins).agg(["first", "size"]).to_numpy()
    labels = [f"{first} and {size - 1} more" if size > 1 else str(first) for first, size in groups]
    return values.groupby(bins).max().set_axis(labels)


def _heatmap(norms: pd.DataFrame, history: History) -> Heatmap:
    caption = "Layers are in running order. A skipped step has no values."
    return Heatmap(
        "Gradient norms by layer and step", list(norms.index), list(map(str, norms.columns)),
        norms.to_numpy().tolist(), "step", "gradient norm", log=True,
        caption=caption + " The largest over the ranks." * history.several_ranks,
    )  # fmt: skip


def _by_step(norms: pd.DataFrame, findings: Sequence[Finding]) -> LineChart:
    """The whole model, the layers that findings name, and others from along the model."""
    findings = sorted(findings, key=lambda each: not each.reaches("high"))
    named = [_layer_of(each) for each in findings]
    spread = norms.index[np.linspace(0, len(norms) - 1, MAX_LINES - 1).astype(int)]
    chosen = [name for name in dict.fromkeys([*named, *spread]) if name in norms.index]
    chosen = chosen[: MAX_LINES - 1]
    lines = {"all layers": (norms**2).sum(min_count=1) ** 0.5}
    lines |= {name: norms.loc[name] for name in chosen}
    caption = ""
    if len(chosen) < len(norms):
        caption = (
            f"{len(chosen)} of {len(norms):,} layers are drawn: those with a finding, then others "
            "from along the model. The heatmap has them all."
        )
    first = next((each for each in findings if each.reaches("high")), None)
    return LineChart(
        "Gradient norm by step",
        {_label(name, line): (line.index.tolist(), line.tolist()) for name, line in lines.items()},
        "step", "gradient norm", log_y=True, caption=caption,
        mark=None if first is None else (first.step or 0, first.kind.replace("_", " ")),
    )  # fmt: skip


def _layer_of(finding: Finding) -> str:
    return str(finding.name) if finding.module is None else finding.module or _MODEL


def _label(name: str, norms: pd.Series) -> str:
    """A logarithmic axis has no place for zero, so the legend says why a line is missing."""
    if norms.isna().all():
        return f"{name} (no gradient)"
    zeros = int((norms == 0).sum())
    if not zeros:
        return name
    return f"{name} ({'always 0' if zeros == norms.count() else f'0 in {zeros:,} of the steps'})"


def _by_layer(norms: pd.DataFrame) -> BarChart:
    medians = _merged(norms.median(axis=1).dropna().to_frame("norm"), MAX_BARS)["norm"]
    return BarChart(
        "Gradient norm by layer", list(medians.index), medians.tolist(),
        x_label="median gradient norm over the steps", log_x=True,
        caption="Layers that never had a finite gradient are left out.",
    )  # fmt: skip


def _intervals(run: Run, history: History, options: Options) -> Table:
    labels = _interval_labels(options.bounds)
    rank = int(history.local["rank"].min())
    rows = run.table("records", ["name", "step", "skipped", "zero_share", "shares"], rank)
    rows = rows[rows["zero_share"].notna()].sort_values("skipped", ascending=False, kind="stable")
    rows = rows.drop_duplicates("name", keep="last")
    return Table(
        "Share of values in each interval",
        ["name", "step", "zero", *labels],
        [[row.name, row.step, row.zero_share, *row.shares] for row in rows.itertuples()],
        f"The last applied step of rank {rank}. gradients.csv has every step and rank.",
    )
