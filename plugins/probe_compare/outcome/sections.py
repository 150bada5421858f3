"""The outcome and the pairing, as a sentence, tables and a chart."""

import itertools
from collections.abc import Iterable, Iterator

import pandas as pd

from probe_compare.outcome.gaps import ROLES, Gap
from probe_compare.outcome.judge import OutcomeJudge
from probe_compare.outcome.pairing import Pairing
from probe_runner.plugin import Finding, LineChart, Section, Table, spans

FILE = "outcome.csv"
ROWS_AT_ONCE = 50_000

_COLUMNS = ["step", "role", "name", "module", "error", "noise", "limit", "norm_ratio"]
_WORDS = dict(zip(ROLES, ("outputs", "loss", "gradients", "updates", "state"), strict=True))


def frames(gaps: Iterable[tuple[int, Gap, float]]) -> Iterator[pd.DataFrame]:
    rows = (
        (step, gap.role, gap.value.name, gap.value.module, gap.error, gap.noise, limit, gap.ratio)
        for step, gap, limit in gaps
    )
    yield pd.DataFrame(itertools.islice(rows, ROWS_AT_ONCE), columns=_COLUMNS)
    while more := list(itertools.islice(rows, ROWS_AT_ONCE)):
        yield pd.DataFrame(more, columns=_COLUMNS)


def opening(judge: OutcomeJudge, first: Finding | None) -> str:
    """The sentence that the verdict opens with."""
    if not (shown := _shown(judge, first)):
        return ""
    numbers = ", ".join(f"{_WORDS[role]} {error:.2g}" for role, (error, _) in shown.items())
    if first is not None:
        return f"The runs differ in step {first.step}, by a relative error of: {numbers}."
    steps = spans(step for step, each in judge.steps.items() if each.figures)
    where = "the rows that they share" if judge.pooled_steps else f"step {steps}"
    words = [_WORDS[role] for role in shown]
    if not any(error for error, _ in shown.values()):
        return f"The runs agree in {where}, with no difference in: {', '.join(words)}."
    return f"The relative error in {where} is at most: {numbers}."


def _shown(judge: OutcomeJudge, first: Finding | None) -> dict[str, tuple[float, float]]:
    """Each role's error and noise in the step of the first finding, or else in its worst step."""
    if first is not None:
        return judge.verdict(first.step or 0).figures
    steps = [each.figures for each in judge.steps.values()]
    by_role = {role: [each[role] for each in steps if role in each] for role in ROLES}
    return {role: max(figures) for role, figures in by_role.items() if figures}


def figures(judge: OutcomeJudge, first: Finding | None) -> Iterator[Section]:
    measured = judge.limits.measured
    rows = [
        [_WORDS[role], float(f"{error:.3g}"), *[float(f"{noise:.3g}")] * measured]
        for role, (error, noise) in _shown(judge, first).items()
    ]
    if not rows:
        return
    when = "Each in its worst step" if first is None else f"In step {first.step}"
    columns = ["of the", "relative error", *["made by rounding-sized noise"] * measured]
    yield Table("Outcome", columns, rows, f"{when}. Every tensor is in {FILE}.")
    if len(judge.steps) > 1:
        series = {}
        for role in ROLES:
            if steps := [step for step, each in judge.steps.items() if role in each.figures]:
                series[_WORDS[role]] = steps, [judge.steps[step].figures[role][0] for step in steps]
        yield LineChart("Error by step", series, "step", "relative error", log_y=True)


def pairing(found: Pairing) -> Iterator[Section]:
    groups = [each for each in found.groups if each.a != each.b or each.how != "name"]
    rows: list[list[str | None]]
    rows = [[", ".join(each.a), ", ".join(each.b), each.how] for each in groups]
    rows += [[name, None, "no partner"] for name in found.lone[0]]
    rows += [[None, name, "no partner"] for name in found.lone[1]]
    if rows:
        caption = f"{len(found.groups) - len(groups):,} more have the same name in both runs."
        yield Table("Pairing of parameters", ["baseline", "candidate", "paired by"], rows, caption)
    if modules := [[a, b] for a, b in found.modules.items() if a != b]:
        yield Table("Pairing of modules", ["baseline", "candidate"], modules)
