"""Prints a run's answer on one screen."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from probe_runner.report import printing, text
from probe_runner.results.findings import Finding
from probe_runner.results.sections import Section, Table
from probe_runner.store import files
from probe_runner.store.run import Run

SCREEN_LINES = 30
PATH_HOPS = 3

_LABEL_WIDTH = 9
_STYLES = {
    "clean": "green",
    "failed": "magenta",
    "critical": "red",
    "high": "red",
    "medium": "yellow",
    "info": "blue",
}


def print_report(run: Run, sections: Sequence[Section] = ()) -> None:
    """Print the verdict, the first finding, what was not observed, and where the report is."""
    _Screen().show(_report_lines(run, sections))


def report_text(run: Run) -> str:
    """What `print_report` prints, without colours or tables."""
    return "\n".join(line.plain.rstrip() for line in _report_lines(run, ())).strip()


def _report_lines(run: Run, sections: Sequence[Section]) -> list[Text]:
    for items in (3, 2, 1):  # Lists are shortened until the answer fits on the screen.
        screen = _Screen(items)
        head = [Text(), *screen.verdict(run), *screen.findings(run), *screen.error(run)]
        foot = [Text(), *screen.notes(run), *screen.report(run)]
        if len(head + foot) <= SCREEN_LINES:
            break
    tables: list[Text] = []
    for section in sections if isinstance(sections, Sequence) else ():
        if isinstance(section, Table) and section.in_terminal:
            tables += screen.table_within(section, SCREEN_LINES - len(head + tables + foot))
    return head + tables + foot


def print_table(table: Table) -> None:
    """Print every row. A row wider than the screen is not cut, so that a path stays whole."""
    screen = _Screen()
    screen.show([Text(), *screen.table(table, table.rows, width=100_000)])


class _Screen:
    """Lays text out as lines. Prose is wrapped here; a path or a command never is.

    `items` is how much of a list is shown: further findings, notes, operands or a traceback.
    """

    def __init__(self, items: int = 3) -> None:
        self.items = items
        self.console = Console(file=sys.stdout, force_jupyter=False, highlight=False)
        self.width = max(min(self.console.width, 120), 40)

    def show(self, lines: Sequence[Text]) -> None:
        with self.console.capture() as capture:
            for line in lines:
                line.rstrip()
                self.console.print(line, soft_wrap=True)
        printing.write(capture.get(), sys.stdout)

    def verdict(self, run: Run) -> list[Text]:
        verdict = text.verdict(run)
        headline = (verdict.headline, f"bold {_STYLES[verdict.tone]}")
        lines = [Text.assemble((f"{text.printable(run.task)}: ", "bold"), headline)]
        if verdict.tone == "clean" and run.notes:
            lines[0].append(f", with {text.counted(len(run.notes), 'note')} below")
        return lines + self._wrapped(run.report.get("summary") or "", self.width, 2, "dim")

    def findings(self, run: Run) -> Iterator[Text]:
        ranks = text.has_several_ranks(run)
        rest = run.findings
        if rest and rest[0].reaches("medium"):
            yield Text()
            yield from self._first(rest[0], ranks)
            yield from self._field("found by", ", ".join(text.found_by(rest[0], run)), 1)
            rest = rest[1:]
        if rest:
            yield Text()
        yield from (self._brief(finding, ranks) for finding in rest[: self.items])
        if more := len(rest[self.items :]):
            yield _labelled("", _left_out(f"{more:,} more"))

    def error(self, run: Run) -> list[Text]:
        if not run.report.get("error"):
            return []
        first, *rest = text.printable_lines(run.report["error"], 20_000)
        lines = self._field("error", first, 4, _STYLES["failed"])
        if len(rest) > self.items + 2:  # The end of a traceback says the most.
            rest = ["...", *rest[-1 - self.items :]]
        return [Text(), *lines, *(_labelled("", Text(text.shortened(x, 300))) for x in rest)]

    def notes(self, run: Run) -> Iterator[Text]:
        for note in run.notes[: self.items]:
            yield from self._field("note", note, 3 if run.status == "clean" else 2, "yellow")
        if more := len(run.notes[self.items :]):
            yield _labelled("", _left_out(text.counted(more, "more note")))

    def report(self, run: Run) -> Iterator[Text]:
        page = run.path / files.PAGE
        shown = text.from_here(page if page.exists() else run.path)
        yield _labelled("report", Text(text.printable(shown), "bold"))

    def table_within(self, table: Table, height: int) -> list[Text]:
        """The rows that fit in `height` lines. A malformed table is skipped: the page says why."""
        kept = height - 5  # The title, the header and the closing remark take five lines.
        if kept < 2:
            return []
        try:
            rows = list(table.rows)
            lines = self.table(table, rows[:kept], self.width)
        except Exception:
            return []
        if more := len(rows[kept:]):
            lines.append(_left_out(text.counted(more, "more row")))
        return [Text(), *lines] if rows else []

    def table(self, table: Table, rows: Sequence[Sequence[Any]], width: int) -> list[Text]:
        cells = [[text.cell(value, 4200) for value in row] for row in rows]
        columns = [text.printable(column, 100) for column in table.columns]
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for index, room in enumerate(_column_widths([columns, *cells], width)):
            values = [row[index] for row in rows if row[index] is not None]
            side: Any = "right" if all(map(text.is_number, values)) else "left"
            grid.add_column(Text(text.shortened(columns[index], room)), justify=side, no_wrap=True)
            for row in cells:
                row[index] = text.shortened(row[index], room)
        for row in cells:
            grid.add_row(*map(Text, row))
        lines = self.console.render_lines(grid, self.console.options.update_width(width), pad=False)
        drawn = [Text.assemble(*((part.text, part.style or "") for part in x)) for x in lines]
        return [Text(text.printable(table.title, self.width), "bold"), *drawn]

    def _first(self, finding: Finding, ranks: bool) -> Iterator[Text]:
        style = f"bold {_STYLES[finding.severity]}"
        yield from self._field(finding.severity, finding.message, 3, style, "bold")
        facts = text.facts(finding, ranks)
        where = [f"{key} {value}" for key, value in facts if key != "name" or not finding.op]
        yield from self._field("in", ", ".join(where), 2)
        yield from self._site(finding)
        yield from self._operands(finding)
        yield from self._field("cause", text.detail_text(finding, "cause"), 3)
        yield from self._upstream(finding)
        yield from self._field("remedy", text.detail_text(finding, "remedy"), 3)
        yield from self._path(finding)
        if command := text.detail_text(finding, "command"):
            yield _labelled("rerun", Text(text.printable(command)))

    def _site(self, finding: Finding) -> Iterator[Text]:
        if finding.file:
            yield _labelled(
                "at", Text(text.place(text.from_here(finding.file), finding.line), "cyan")
            )
        if source := text.detail_text(finding, "source"):
            yield _labelled("", Text(text.printable(source, 2 * self.width), "bold"))
        if frame := text.own_frame(finding):
            own = (text.place(text.from_here(frame[0]), frame[1]), "cyan")
            yield _labelled("from", Text.assemble(own, f" in {text.printable(frame[2], 60)}"))

    def _operands(self, finding: Finding) -> Iterator[Text]:
        operands = text.operands(finding)
        shown = text.worst_operands(operands, self.items + 2)
        slot_width = max((len(text.printable(slot, 24)) + 2 for slot, _, _ in shown), default=0)
        room, label = self.width - _LABEL_WIDTH - slot_width, "operands"
        for slot, summary, bad in shown:
            slot = text.printable(slot, 24)
            for line in self._wrapped(summary, room, 2, "red" if bad else ""):
                yield _labelled(label, Text.assemble(slot.ljust(slot_width), line))
                label = slot = ""
        if more := len(operands) - len(shown):
            yield _labelled("", _left_out(f"{more:,} more"))

    def _upstream(self, finding: Finding) -> Iterator[Text]:
        hops = text.upstream(finding)
        for index, (where, message) in enumerate(hops[: self.items]):
            yield _labelled("" if index else "upstream", Text(where, "cyan"))
            yield from self._field("", message, 2)
        if more := len(hops[self.items :]):
            yield _labelled("", _left_out(f"{more:,} more"))

    def _path(self, finding: Finding) -> Iterator[Text]:
        room = self.width - _LABEL_WIDTH
        hops = text.both_ends(text.detail_list(finding, "path"), PATH_HOPS)
        lines = [text.printable(hop, room) for hop in hops[:1]]
        for hop in hops[1:]:
            arrow = f"-> {text.printable(hop, room - 3)}"
            if cell_len(f"{lines[-1]} {arrow}") <= room:
                lines[-1] += f" {arrow}"
            else:
                lines.append(arrow)
        yield from (_labelled("" if i else "path", Text(line)) for i, line in enumerate(lines))

    def _brief(self, finding: Finding, ranks: bool) -> Text:
        where = [f"{k} {v}" for k, v in text.facts(finding, ranks) if k in ("step", "rank")]
        if finding.file:
            where.append(text.place(os.path.basename(str(finding.file)), finding.line))
        prefix = ", ".join(where) + ": " if where else ""
        line = Text.assemble((prefix, "dim"), text.printable(_one_line(finding.message), 1000))
        _cut(line, self.width - _LABEL_WIDTH)
        return _labelled(finding.severity, line, _STYLES[finding.severity])

    def _field(
        self, label: str, value: Any, height: int, label_style: str = "dim", style: str = ""
    ) -> list[Text]:
        lines = self._wrapped(value, self.width - _LABEL_WIDTH, height, style)
        return [_labelled("" if i else label, line, label_style) for i, line in enumerate(lines)]

    def _wrapped(self, value: Any, width: int, height: int, style: str) -> list[Text]:
        prose = text.printable(_one_line(value)[:4200])
        # A message may end in a probe-runner command. It is not wrapped, so that it can be copied.
        prose, start, command = prose.partition(": probe-runner ")
        lines = _split_words(Text(prose + start[:1], style), width) if prose else []
        if len(lines) > height:
            lines[height - 1].append(" " * width)
            _cut(lines[height - 1], width)
        return lines[:height] + ([Text(start[2:] + command)] if command else [])


def _split_words(line: Text, width: int) -> list[Text]:
    """Wrap at spaces only, so that a path longer than a line is not broken."""
    starts, used, offset = [], 0, 0
    for word in line.plain.split(" "):
        if used and used + cell_len(word) > width:
            starts.append(offset)
            used = 0
        used += cell_len(word) + 1
        offset += len(word) + 1
    return list(line.divide(starts))


def _labelled(label: str, value: Text, style: str = "dim") -> Text:
    return Text.assemble((label, style), " " * (_LABEL_WIDTH - len(label)), value)


def _left_out(what: str) -> Text:
    return Text(f"and {what} in the report", "dim")


def _cut(line: Text, width: int) -> None:
    if line.cell_len > width:
        line.truncate(width - 3, overflow="crop")
        line.rstrip()
        line.append("...")


def _one_line(value: Any) -> str:
    return str(value).strip().replace("\n", " ")


def _column_widths(rows: Sequence[Sequence[str]], width: int) -> list[int]:
    """Narrow the widest columns until the table fits."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    room = width - 2 * (len(widths) - 1)
    cap = max(widths, default=0)
    while cap > 8 and sum(min(each, cap) for each in widths) > room:
        cap -= 1
    return [min(each, cap) for each in widths]
