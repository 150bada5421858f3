"""The wording that the terminal and the page share."""

import numbers
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probe_runner.errors import UsageError
from probe_runner.results.findings import SEVERITIES, Finding, is_installed
from probe_runner.store.run import Run

# Control characters, bidirectional overrides, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@dataclass
class Verdict:
    """`tone` is `clean`, `failed`, or the worst severity found."""

    tone: str
    headline: str


def verdict(run: Run) -> Verdict:
    counts = Counter(each.severity for each in run.findings if each.reaches("medium"))
    found = counted(counts.total(), "finding")
    if run.status not in ("clean", "findings"):
        so_far = f"{found} so far" if counts else "this is not an all-clear"
        return Verdict("failed", f"{str(run.status).capitalize()}: {so_far}")
    if not counts:
        stopped = run.report.get("stopped")
        return Verdict("medium", "Stopped early") if stopped else Verdict("clean", "Clean")
    present = [severity for severity in SEVERITIES if counts[severity]]
    if len(present) == 1:
        return Verdict(present[0], counted(counts.total(), f"{present[0]} finding"))
    return Verdict(present[0], f"{found}: " + ", ".join(f"{counts[s]} {s}" for s in present))


def counted(number: int, noun: str) -> str:
    """As in `1 step` and `6 steps`."""
    plural = "es" if noun.endswith(("s", "ch", "x")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def listed(names: Iterable[str], most: int = 3) -> str:
    """As in `a, b, c and 2 more`, with each name once."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def size_text(size: float) -> str:
    """A number of bytes, as in `1.2 GB`."""
    power = min(len(f"{float(f'{size:.3g}'):.0f}") - 1, 17) // 3
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def printable(value: Any, limit: int | None = None) -> str:
    """One line of text in which no character can steer a terminal or spoil a file."""
    text = str(value)
    if limit is not None:
        text = shortened(text, limit)
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(value: Any, limit: int | None = None) -> list[str]:
    text = str(value) if limit is None else shortened(str(value), limit)
    return [printable(line.expandtabs(4).rstrip("\r")) for line in text.rstrip().split("\n")]


def shortened(text: str, limit: int) -> str:
    """Cut out the middle, because similar names differ at their start or their end."""
    if len(text) <= limit:
        return text
    tail = (limit - 3) // 2
    return f"{text[: limit - 3 - tail]}...{text[len(text) - tail :]}"


def cell(value: Any, limit: int | None = None) -> str:
    """A table's value as people read it."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else printable(value, limit)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def facts(finding: Finding, several_ranks: bool) -> list[tuple[str, str]]:
    """The step, phase, rank, op, module and record name of a finding, as labels and values."""
    pairs = [
        ("step", finding.step),
        ("phase", finding.phase),
        ("rank", finding.rank if several_ranks else None),
        ("op", finding.op),
        ("module", finding.module or None),
        ("name", finding.name),
        ("test", detail_text(finding, "test") or None),
    ]
    return [(label, printable(value, 300)) for label, value in pairs if value is not None]


def found_by(finding: Finding, run: Run) -> list[str]:
    """The members that saw this fault. Empty for a run that has no members to tell apart."""
    if len(run.members) < 2:
        return []
    others = [each for each in detail_list(finding, "also_found") if isinstance(each, dict)]
    return list(dict.fromkeys(map(str, [finding.task, *(each.get("task") for each in others)])))


def has_several_ranks(run: Run) -> bool:
    if any(finding.rank for finding in run.findings):
        return True
    try:
        return any(process.state.world_size > 1 for process in run.all_processes)
    except UsageError:  # A damaged state file.
        return True


def detail_list(finding: Finding, key: str) -> list[Any]:
    """A list among the details, which come from a plugin and may have any shape."""
    value = finding.details.get(key) if isinstance(finding.details, dict) else None
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def detail_text(finding: Finding, key: str) -> str:
    return " ".join(map(str, detail_list(finding, key)))


def operands(finding: Finding) -> list[tuple[str, str, bool]]:
    """The slot and summary of each operand, and whether it is at fault."""
    return [
        (str(each.get("slot", "")), str(each.get("summary", "")), bool(each.get("bad")))
        if isinstance(each, dict)
        else ("", str(each), False)
        for each in detail_list(finding, "operands")
    ]


def worst_operands(
    operands: Sequence[tuple[str, str, bool]], count: int
) -> list[tuple[str, str, bool]]:
    """At most `count` operands, in their order. Those at fault are the last to be left out."""
    bad_first = sorted(range(len(operands)), key=lambda index: not operands[index][2])
    return [operands[index] for index in sorted(bad_first[:count])]


def upstream(finding: Finding) -> list[tuple[str, str]]:
    """The place of each earlier cause, and its sentence."""
    hops = [each for each in detail_list(finding, "upstream") if isinstance(each, dict)]
    return [(_place_and_step(each), str(each.get("message", ""))) for each in hops]


def _place_and_step(hop: dict[str, Any]) -> str:
    where = [place(from_here(hop["file"]), hop.get("line"))] if hop.get("file") else []
    when = [] if hop.get("step") is None else [printable(f"step {hop['step']}", 40)]
    return ", ".join(where + when)


def both_ends(hops: Sequence[Any], count: int) -> list[Any]:
    """At most `count` items. The middle of a longer path is replaced by "(N more)"."""
    if len(hops) <= count:
        return list(hops)
    tail = (count - 1) // 2
    return [*hops[: count - 1 - tail], f"({len(hops) - count + 1:,} more)", *hops[-tail:]]


def what_and_where(hop: str) -> tuple[str, str]:
    """Split a hop such as `softmax in attn (line 27)`, for the page to set on two lines."""
    what, *where = re.split(r" (?=in |\()", hop, maxsplit=1)
    return what, "".join(where)


def excerpt(finding: Finding) -> list[tuple[Any, str]]:
    """The numbered lines around the site, without the indent that they share."""
    pairs = [each for each in detail_list(finding, "excerpt") if isinstance(each, list | tuple)]
    pairs = [each for each in pairs if len(each) == 2]
    if not pairs:
        source = detail_text(finding, "source")
        return [(finding.line, source)] if source else []
    code = "\n".join(str(line).replace("\n", " ").expandtabs(4) for _, line in pairs)
    lines = textwrap.dedent(code).split("\n")
    return [(number, line) for (number, _), line in zip(pairs, lines, strict=True)]


def stack(finding: Finding) -> list[tuple[str, Any, str]]:
    frames = [each for each in detail_list(finding, "stack") if isinstance(each, list | tuple)]
    return [(str(each[0]), each[1], str(each[2])) for each in frames if len(each) >= 3]


def own_frame(finding: Finding) -> tuple[str, Any, str] | None:
    """The nearest frame in the user's own code, when the site lies in an installed library."""
    if not finding.file or not is_installed(str(finding.file)):
        return None
    return next((frame for frame in stack(finding) if not is_installed(frame[0])), None)


def place(file: Any, line: Any) -> str:
    return printable(file if line is None else f"{file}:{line}", 4200)


def from_here(path: Any) -> str:
    """The path from the working folder, if it lies inside it."""
    try:
        return str(Path(path).relative_to(Path.cwd()))
    except (ValueError, TypeError, OSError):
        return str(path)
