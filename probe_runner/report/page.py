"""Writes report.html: one file that needs no network, and is bounded whatever the run's size."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from probe_runner.report import page_tables, text
from probe_runner.report.charts import draw
from probe_runner.report.module_tree import module_tree
from probe_runner.report.page_tables import Budget, Html, PageTable
from probe_runner.report.svg import standalone
from probe_runner.results.findings import SEVERITIES, Finding
from probe_runner.results.sections import Chart, Heading, Matrix, Section, Table
from probe_runner.store import files
from probe_runner.store.run import Run

# The most bytes that each part of the page may take. Together with the lists that the templates
# shorten, they keep the page under 5 MB.
FINDINGS_SIZE = 900_000
DETAILS_SIZE = 400_000  # Counts towards FINDINGS_SIZE.
SECTIONS_SIZE = 1_600_000
TABLE_SIZE = 350_000  # For each table. Counts towards SECTIONS_SIZE.
RECORDS_SIZE = 900_000
MODULES_SIZE = 400_000
FACTS_SIZE = 40_000
NOTES_SIZE = 200_000

MAX_SECTIONS = 50
MAX_DETAILED = 100
TEXT_LENGTH = 2000
LOG_TAIL = 4000
PLOTS = "plots"

_NOT_LINKED = (files.PAGE, files.JOB, files.ENDING, files.STOP)


def write_page(run: Run, sections: Sequence[Section]) -> None:
    """Write the page, and each chart under plots/. A part that cannot be made becomes a note."""
    files.write_text(run.path / files.PAGE, _Page(run).render(sections))


class _Page:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.several_ranks = text.has_several_ranks(run)
        self.macros: Any = _templates().get_template("parts.html").module
        self.notes: list[str] = []
        self.plots: set[str] = set()

    def render(self, sections: Sequence[Section]) -> str:
        run = self.run
        parts = {
            "first": self._attempt("The first finding", self._first),
            "sections": self._attempt("The task's sections", self._sections, sections),
            "findings": self._attempt("The table of findings", self._findings),
            "modules": self._attempt("The module tree", self._modules),
            "records": self._attempt("The records", self._records),
            "environment": self._attempt("The environment", lambda: _facts(run.environment)),
            "config": _facts({"task": {"name": run.task, **run.options}, **vars(run.settings)}),
            "command": _command(run),
            "log": self._attempt("The log", self._log),
            "links": self._attempt("The list of files", self._links),
        }
        return _templates().get_template("page.html").render(
            run=run, verdict=text.verdict(run), notes=self._notes(), **parts
        )  # fmt: skip

    def _attempt(self, what: str, make: Callable[..., Any], *arguments: Any) -> Any:
        # A damaged data file or a plugin's mistake costs one part of the page, not the verdict.
        try:
            return make(*arguments)
        except Exception as error:
            self.notes.append(f"{what} could not be shown. {type(error).__name__}: {error}")
            return None

    def _notes(self) -> list[str]:
        notes, budget = [*self.notes, *self.run.notes], Budget(NOTES_SIZE)
        kept = list(itertools.takewhile(lambda x: budget.spend(self.macros.note(x)), notes))
        if more := len(notes) - len(kept):
            kept.append(f"{text.counted(more, 'more note')} did not fit. See {files.REPORT}.")
        return kept

    def _first(self) -> Markup | None:
        findings = self.run.findings
        if not findings or not findings[0].reaches("medium"):
            return None
        facts = text.facts(findings[0], self.several_ranks)
        if members := text.found_by(findings[0], self.run):
            facts.append(("found by", ", ".join(members)))
        return self.macros.card(findings[0], facts)

    def _findings(self) -> PageTable | None:
        findings = self.run.findings
        shown = findings[: page_tables.MAX_ROWS]
        keys = ["step", "phase", *["rank"] * self.several_ranks, "op", "module"]
        keys += ["task"] if len(self.run.members) > 1 else []
        keys = [key for key in keys if any(each[key] not in (None, "") for each in shown)]
        budget = Budget(DETAILS_SIZE)
        rows = (
            self._finding_row(finding, keys, budget if index < MAX_DETAILED else None)
            for index, finding in enumerate(shown)
        )
        columns, rest = ["severity", "finding", "where", *keys], f"{files.REPORT} has them all."
        table = page_tables.fitted(columns, rows, len(findings), FINDINGS_SIZE, rest)
        if len(findings) > MAX_DETAILED or budget.left == 0:
            table.remarks.append(f"The details of later findings are in {files.REPORT}.")
        return table if findings else None

    def _finding_row(self, finding: Finding, keys: list[str], budget: Budget | None) -> list[Any]:
        body = self.macros.evidence(finding) if budget and budget.left else ""
        if budget and not budget.spend(body):
            body, budget.left = "", 0
        file = os.path.basename(str(finding.file))
        return [
            Html(self.macros.badge(finding.severity)),
            Html(self.macros.opener(finding, body)),
            text.place(file, finding.line) if finding.file else None,
            *(finding[key] for key in keys),
        ]

    def _sections(self, sections: Sequence[Section]) -> list[Markup]:
        sections, made, budget = list(sections), [], Budget(SECTIONS_SIZE)
        for section in sections[:MAX_SECTIONS]:
            what = f"The section {text.printable(getattr(section, 'title', section), 100)!r}"
            html = self._attempt(what, self._section, section, min(TABLE_SIZE, budget.left // 2))
            if html and budget.spend(html):
                made.append(html)
            elif html:
                saved = f" It is saved in {PLOTS}/." if isinstance(section, Chart) else ""
                self.notes.append(f"{what} is left out, to keep this page small.{saved}")
        if len(sections) > MAX_SECTIONS:
            self.notes.append(
                f"Only the first {MAX_SECTIONS} of {len(sections):,} sections are made."
            )
        return made

    def _section(self, section: Section, size: int) -> Markup:
        if isinstance(section, Heading):
            return self.macros.part(section)
        if isinstance(section, Table):
            return self.macros.table_section(section, page_tables.of_table(section, size))
        if isinstance(section, Matrix):
            return self.macros.table_section(section, page_tables.of_matrix(section, size))
        if not isinstance(section, Chart):
            raise TypeError(f"{type(section).__name__} is not a Table, a Matrix or a chart")
        drawing = draw(section)
        link = self._save_plot(section.title, drawing.svg)
        return self.macros.chart_section(section, Markup(drawing.svg), drawing.remarks, link)

    def _save_plot(self, title: str, svg: str) -> str | None:
        stem = "_".join(re.findall(r"[a-z0-9]+", str(title).lower()))[:60] or "chart"
        names = (f"{stem}_{n}.svg" if n > 1 else f"{stem}.svg" for n in itertools.count(1))
        name = next(name for name in names if name not in self.plots)
        self.plots.add(name)
        try:
            (self.run.path / PLOTS).mkdir(exist_ok=True)
            files.write_text(self.run.path / PLOTS / name, standalone(svg))
        except OSError as error:
            self.notes.append(f"{PLOTS}/{name} could not be saved: {error.strerror}.")
            return None
        return f"{PLOTS}/{name}"

    def _records(self) -> PageTable | None:
        if not any("records" in process.state.tables for process in self.run.processes):
            return None
        from probe_runner.report.page_records import of_records  # It loads pyarrow.

        return of_records(self.run, RECORDS_SIZE)

    def _modules(self) -> Markup | None:
        if not self.run.modules:
            return None
        return self.macros.tree(*module_tree(self.run.modules, self.run.findings, MODULES_SIZE))

    def _log(self) -> str:
        """The end of the script's output, where a failed run's traceback is."""
        if self.run.status != "failed":
            return ""
        with contextlib.suppress(FileNotFoundError), (self.run.path / files.LOG).open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - LOG_TAIL, 0))
            return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", log.read().decode(errors="replace"))
        return ""

    def _links(self) -> list[tuple[str, str]]:
        folders = [self.run.path, *(member.path for member in self.run.members.values())]
        paths = [path for folder in folders for path in sorted(folder.iterdir()) if path.is_file()]
        paths = [x for x in paths if x.name not in _NOT_LINKED and x.name[0] != "."]
        names = [str(path.relative_to(self.run.path)) for path in paths]
        return [(name, quote(os.fsencode(name))) for name in names[:30]]


def _command(run: Run) -> str:
    """What was run, without the folder of its program."""
    program, *words = run.command or [""]
    return shlex.join([os.path.basename(program), *words]) if program else ""


def _facts(values: Mapping[str, Any]) -> PageTable:
    rows = list(_flattened(values))
    return page_tables.fitted(["key", "value"], rows, len(rows), FACTS_SIZE)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif key == "command" and isinstance(value, list):
            yield f"{prefix}{key}", shlex.join(map(str, value))
        else:
            yield f"{prefix}{key}", "unset" if value is None else str(value)


def _as_text(value: Any) -> Any:
    """Every value that a template prints passes here, so none is unbounded or unprintable."""
    return value if isinstance(value, Markup) else text.printable(value, TEXT_LENGTH)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["text"] = text
    environment.filters["cut"] = text.printable
    environment.filters["prose"] = lambda value: page_tables.prose(
        text.printable(value, TEXT_LENGTH)
    )
    environment.globals["SEVERITIES"] = SEVERITIES
    return environment
