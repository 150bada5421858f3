"""A table of the members' verdicts, and then a part of the page for each member."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from probe_runner.plugin import Analysis, Heading, Section, Table


def sections(members: Mapping[str, Analysis]) -> list[Section]:
    rows = [(name, verdict(each), each.summary) for name, each in members.items()]
    shown: list[Section] = [Table("Members", ("task", "verdict", "checked"), rows)]
    for name, analysis in members.items():
        shown.append(Heading(name, f"{verdict(analysis).capitalize()}. {analysis.summary}"))
        shown += map(_for_the_page_only, analysis.sections)
    return shown


def verdict(analysis: Analysis) -> str:
    counts = Counter(each.severity for each in analysis.findings if each.reaches("medium"))
    found = [f"{count} {severity}" for severity, count in counts.items()]
    return ", ".join(found + ["no verdict"] * bool(analysis.failure)) or "clean"


def _for_the_page_only(section: Section) -> Section:
    """One screen has no room for every member's tables."""
    return replace(section, in_terminal=False) if isinstance(section, Table) else section
