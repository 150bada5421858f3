"""The charts, table and CSV files of a comparison of gradients."""

import pandas as pd

from probe_runner.plugin import Finding, Heatmap, LineChart, Run, Section, Table, write_csv

MAX_RANK_SERIES = 6

_CSV = [
    "rank", "step", "repeat", "name", "agreement", "error", "limit", "verdict",
    "norm_baseline", "norm_candidate", "skipped_baseline", "skipped_candidate",
]  # fmt: skip


def write_tables(run: Run, pairs: pd.DataFrame) -> None:
    write_csv(run.path / "gradient_agreement.csv", pairs[_CSV])
    write_csv(run.path / "gradient_agreement_by_step.csv", _by_step(pairs).reset_index())


def build(pairs: pd.DataFrame, first: Finding | None) -> list[Section]:
    mark = None if first is None else (first.step or 0, f"{first.name} parts")
    overall = _by_step(pairs)
    sections: list[Section] = []
    if pairs["agreement"].notna().any():
        sections += [
            LineChart(
                "Direction agreement by step", _agreement_series(pairs), "step",
                "share of values with the same direction", mark=mark,
            ),
            _heatmap(pairs, 1 - pairs["agreement"], "Directions that differ", "share of values"),
        ]  # fmt: skip
    if (overall["max_error"] > 0).any():
        series = {
            "largest": _series(overall["max_error"]),
            "median": _series(overall["median_error"]),
        }
        sections += [
            LineChart("Gradient error by step", series, "step", "relative error", True, mark),
            _heatmap(pairs, pairs["error"], "Gradient error", "relative error", log=True),
        ]
    return [*sections, _table(pairs)]


def overall_agreement(pairs: pd.DataFrame) -> float:
    return 1 - pairs["flips"].sum() / pairs.loc[pairs["flips"].notna(), "values"].sum()


def _by_step(pairs: pd.DataFrame) -> pd.DataFrame:
    steps = pairs.assign(values=pairs["values"].where(pairs["flips"].notna())).groupby("step")
    return pd.DataFrame(
        {
            "agreement": 1 - steps["flips"].sum(min_count=1) / steps["values"].sum(),
            "median_error": steps["error"].median(),
            "max_error": steps["error"].max(),
        }
    )


def _agreement_series(pairs: pd.DataFrame) -> dict[str, tuple[list[float], list[float]]]:
    series = {
        "overall": _series(_by_step(pairs)["agreement"]),
        "worst parameter": _series(pairs.groupby("step")["agreement"].min()),
    }
    if 1 < pairs["rank"].nunique() <= MAX_RANK_SERIES:
        for rank, rows in pairs.groupby("rank"):
            series[f"rank {rank}"] = _series(_by_step(rows)["agreement"])
    return series


def _series(values: pd.Series) -> tuple[list[float], list[float]]:
    return values.dropna().index.tolist(), values.dropna().tolist()


def _heatmap(
    pairs: pd.DataFrame, values: pd.Series, title: str, label: str, log: bool = False
) -> Heatmap:
    grid = values.groupby([pairs["name"], pairs["step"]]).max().unstack()
    grid = grid.loc[pairs.sort_values("order")["name"].unique()]
    return Heatmap(
        f"{title} by parameter and step", list(grid.index), [str(step) for step in grid.columns],
        grid.to_numpy().tolist(), "step", label, log,
        "The largest over the ranks." if pairs["rank"].nunique() > 1 else "",
    )  # fmt: skip


def _table(pairs: pd.DataFrame) -> Table:
    parted = pairs["step"].where(pairs["verdict"].isin(["parted", "drifted"]))
    table = pairs.assign(parted=parted.astype("Int64")).groupby("name").agg(
        order=("order", "min"), parted=("parted", "min"), mean=("agreement", "mean"),
        lowest=("agreement", "min"), error=("error", "max"),
    )  # fmt: skip
    table = table.sort_values("order").drop(columns="order").reset_index().astype(object)
    return Table(
        "Parameters",
        ["name", "parts at step", "mean agreement", "lowest agreement", "largest error"],
        table.where(table.notna(), None).to_numpy().tolist(),
        "gradient_agreement.csv has every parameter, step and rank.",
    )
