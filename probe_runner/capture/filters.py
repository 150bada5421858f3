"""Applies `scope`, `include` and `exclude` to calls, in the order in which they begin."""

from probe_runner.capture.events import Call
from probe_runner.config.patterns import Patterns
from probe_runner.config.settings import Settings

_MAX_CACHED = 200_000


class Selection:
    def __init__(self, settings: Settings) -> None:
        self._include = Patterns(settings.include)
        self._exclude = Patterns(settings.exclude)
        self._scope = settings.scope if len(settings.scope) == 2 else []
        self.filters = bool(self._include or self._exclude or self._scope)
        self.used = False
        self._verdicts: dict[str, tuple[bool, bool]] = {}
        self._scope_seen: set[str] = set()
        self._ever_closed = False
        self._opened_in = self._closed_in = -1

    def admits(self, call: Call | None, step: int) -> bool:
        """Judge a call by its own name and those of the calls that it runs in."""
        self.used = True
        names = []
        while call is not None:
            names.append(call.name)
            call = call.parent
        in_scope = not self._scope or self._in_scope(names, step)
        verdicts = [self._verdict(name) for name in names]
        included = not self._include or any(hit for hit, _ in verdicts)
        return in_scope and included and not any(hit for _, hit in verdicts)

    def _verdict(self, name: str) -> tuple[bool, bool]:
        if name not in self._verdicts:
            if len(self._verdicts) > _MAX_CACHED:
                self._verdicts.clear()
            self._verdicts[name] = self._include.matches(name), self._exclude.matches(name)
        return self._verdicts[name]

    def _in_scope(self, names: list[str], step: int) -> bool:
        first, last = self._scope
        self._scope_seen.update(name for name in self._scope if name in names)
        if first in names:
            self._opened_in = step
        if self._opened_in != step:
            return False
        if last in names:
            self._closed_in, self._ever_closed = step, True
            return True
        return self._closed_in != step

    def unmatched(self) -> list[str]:
        if not self.used:
            return []
        missing = {
            "include": self._include.unmatched(),
            "exclude": self._exclude.unmatched(),
            "scope": [name for name in self._scope if name not in self._scope_seen],
        }
        notes = [f"{key}: {each} matched nothing." for key in missing for each in missing[key]]
        if self._scope and not missing["scope"] and not self._ever_closed:
            first, last = self._scope
            notes.append(
                f"scope: {last} runs before {first}, so the window stayed open. Swap them."
            )
        return notes
