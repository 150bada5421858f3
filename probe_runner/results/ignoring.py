"""Applies the common key `ignore` to findings."""

import difflib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePath

from probe_runner.config.ignore import IgnoreEntry
from probe_runner.results.findings import Finding, is_installed

MAX_HINTS = 3


class Ignores:
    """Remembers which entries have matched, so that the report can name the others."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [IgnoreEntry.parse(text) for text in entries]
        self._matched: set[IgnoreEntry] = set()
        self._seen: dict[str, dict[str, None]] = {}  # The places of each kind, in order.

    def entry_for(self, finding: Finding) -> str | None:
        """The first entry that matches this finding, if any does."""
        places = self._seen.setdefault(finding.kind, {})
        file, line = _places(finding)[-1]
        if file and line and len(places) < MAX_HINTS:
            places[f"{PurePath(file).name}:{line}"] = None
        matching = [
            entry
            for entry in self._entries
            if entry.kind == finding.kind
            and any(entry.names_place(*place) for place in _places(finding))
        ]
        self._matched.update(matching)
        return matching[0].text if matching else None

    def applied(self, findings: Iterable[Finding]) -> list[Finding]:
        """The findings, with a marked copy in place of each that is ignored."""
        return [self._marked(finding) for finding in findings]

    def _marked(self, finding: Finding) -> Finding:
        entry = self.entry_for(finding)
        if entry is None or "ignored" in finding.details:
            return finding
        details = {**finding.details, "ignored": entry, "original_severity": finding.severity}
        message = f"Ignored: {finding.message}"
        return replace(finding, severity="info", message=message, details=details)

    def unmatched_notes(self) -> list[str]:
        unmatched = [entry for entry in self._entries if entry not in self._matched]
        return [f"ignore: {entry.text} matched nothing.{self._hint(entry)}" for entry in unmatched]

    def _hint(self, entry: IgnoreEntry) -> str:
        if entry.kind in self._seen:
            return f" That kind was found at {', '.join(self._seen[entry.kind]) or 'no line'}."
        close = difflib.get_close_matches(entry.kind, self._seen, n=1)
        return f" Did you mean {close[0]}?" if close else ""


def _places(finding: Finding) -> list[tuple[str | None, int | None]]:
    """A finding inside an installed package may also be named by the user's line that called it."""
    places = [(finding.file, finding.line)]
    if finding.file and is_installed(finding.file):
        own = (frame for frame in finding.details.get("stack", ()) if not is_installed(frame[0]))
        places += [(file, line) for file, line, *_ in own][:1]
    return places
