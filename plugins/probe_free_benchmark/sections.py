"""The report's chart and tables."""

import os

import pandas as pd

from probe_free_benchmark.findings import Totals
from probe_free_benchmark.options import Options
from probe_runner.plugin import BarChart, Section, Table

MAX_BARS = 25


def by_site(totals: Totals) -> pd.DataFrame:
    """One row for each call site, phase and perturbation: the judged ones first, worst first."""
    places = totals.places.drop(columns="calls").rename(columns={"worst": "bits_lost"})
    places = places.round({"bits_lost": 2})
    return places.sort_values(["set_aside", "bits_lost"], ascending=[True, False])


def checked(totals: Totals, options: Options) -> list[Section]:
    sites = by_site(totals)
    judged, aside = sites[sites.set_aside == ""], sites[sites.set_aside != ""]
    sections: list[Section] = []
    if len(judged):
        sections += [_chart(judged, options), _table("What was checked", judged)]
    if len(aside):
        caption = "These results are near zero by their nature, so a relative change means little."
        sections.append(_table("What was set aside", aside, caption))
    return sections


def skipped(skips: pd.DataFrame) -> list[Section]:
    rows = [
        (reason, purpose or "all", int(group.calls.sum()), ", ".join(group.op))
        for (reason, purpose), group in skips.groupby(["reason", "perturbation"])
    ]
    columns = ["reason", "perturbation", "calls", "ops"]
    return [Table("What was skipped", columns, rows)] if rows else []


def _chart(judged: pd.DataFrame, options: Options) -> BarChart:
    worst = judged.drop_duplicates(["op", "file", "line"])
    shown = worst.head(MAX_BARS)
    labels = [
        f"{row.op}{' backward' * (row.phase == 'backward')}  {_where(row.file, row.line)}"
        for row in shown.itertuples()
    ]
    return BarChart(
        "Bits lost by op",
        labels,
        shown.bits_lost.tolist(),
        x_label="bits lost in the worst call",
        limits={f"high for {dtype}": options.high_from(dtype) for dtype in sorted({*shown.dtype})},
        caption=f"The worst {len(shown)} of {len(worst)} call sites.",
    )


def _table(title: str, sites: pd.DataFrame, caption: str = "") -> Table:
    sites = sites.assign(where=list(map(_where, sites.file, sites.line)))
    columns = ["op", "where", "phase", "perturbation", "dtype", "bits_lost", "checks"]
    columns += ["set_aside"] if sites.set_aside.any() else []
    headings = [column.replace("_", " ") for column in columns]
    return Table(title, headings, sites[columns].values.tolist(), caption)


def _where(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}" if file else ""
