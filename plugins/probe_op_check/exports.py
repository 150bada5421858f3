"""The files for people: a summary for a pull-request comment, and every case and timing."""

import re
from pathlib import Path

import pandas as pd

from probe_op_check.cases.case import sizes_text
from probe_op_check.runner import SuiteResult
from probe_runner.plugin import Analysis, Finding, Table, write_csv

MAX_FINDINGS = 10
_OUTCOME = ("status", "kind", "phase", "message")


def write_exports(folder: Path, results: list[SuiteResult], analysis: Analysis) -> None:
    (folder / "summary.md").write_text(_markdown(analysis), "utf-8", "backslashreplace")
    cases = [
        (x.name, each.label, str(each.case), *(getattr(each.outcome, key) for key in _OUTCOME))
        for x in results
        for each in x.tried
    ]
    write_csv(
        folder / "cases.csv", pd.DataFrame(cases, columns=["operator", "group", "case", *_OUTCOME])
    )
    timings = [
        {"operator": x.name, "device": x.device, "sizes": sizes_text(each.case.sizes), **row}
        for x in results
        for each in x.timed
        for row in each.outcome.timings
    ]
    if timings:
        write_csv(folder / "speed.csv", pd.DataFrame(timings).drop(columns="case"))


def _markdown(analysis: Analysis) -> str:
    state = "incomplete" if analysis.failure else "findings" if analysis.findings else "passed"
    blocks = [f"### op_check: {state}", _text(analysis.failure or "")]
    blocks += [_table(section) for section in analysis.sections if isinstance(section, Table)]
    blocks += map(_finding, analysis.findings[:MAX_FINDINGS])
    if len(analysis.findings) > MAX_FINDINGS:
        blocks.append(f"report.html has {len(analysis.findings) - MAX_FINDINGS} more findings.")
    blocks.append("\n".join(f"- {_text(note)}" for note in analysis.notes))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(table: Table) -> str:
    rows = [table.columns, ["---"] * len(table.columns), *table.rows]
    lines = ["| " + " | ".join(_text(str(cell)) for cell in row) + " |" for row in rows]
    return "\n".join([*lines, "", _text(table.caption)]).strip()


def _finding(finding: Finding) -> str:
    command = finding.details["command"]
    fence = "`" * max(3, *(len(ticks) + 1 for ticks in re.findall("`*", command)))
    text = _text(f"{finding.message} {finding.details.get('cause', '')}")
    return f"**{_text(finding.kind)}** in {finding.phase}: {text}\n\n{fence}sh\n{command}\n{fence}"


def _text(text: str) -> str:
    """Keep names and error messages from being read as markup. Inside a word, `_` is not."""
    return re.sub(
        r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
    )
