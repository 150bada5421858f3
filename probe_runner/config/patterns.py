"""Patterns on dotted names, and sets of numbers written as ranges."""

import re
from collections.abc import Iterable

from probe_runner.errors import UsageError


class Patterns:
    """Patterns that match whole dot-separated segments, with `*` for any text."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._pieces = {pattern: f".{pattern}.".split("*") for pattern in patterns}
        self._used: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def matches(self, name: str) -> bool:
        dotted = f".{name}."
        hits = [pattern for pattern, pieces in self._pieces.items() if _in_order(pieces, dotted)]
        self._used.update(hits)
        return bool(hits)

    def unmatched(self) -> list[str]:
        """The patterns that no name has matched so far."""
        return [pattern for pattern in self._pieces if pattern not in self._used]


def _in_order(pieces: list[str], text: str) -> bool:
    # A plain search, because a regular expression with many wildcards can take exponential time.
    position = 0
    for piece in pieces:
        position = text.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return True


class Ranges:
    """Numbers and inclusive ranges such as `[0, "10-12"]`. An empty list means every number."""

    def __init__(self, key: str, items: Iterable[object]) -> None:
        self.spans = [_span(key, item) for item in items]

    def __contains__(self, number: int) -> bool:
        return not self.spans or any(low <= number <= high for low, high in self.spans)

    def resumed_at(self, first: int) -> "Ranges":
        """A copy in which the ranges that lie before `first` count from it."""
        moved = Ranges("", ())
        moved.spans = [
            (low + first, high + first) if high < first else (low, high) for low, high in self.spans
        ]
        return moved

    def nth(self, index: int) -> int | None:
        """The number at this place, counting from 0. None if there are fewer."""
        start = 0
        for low, high in sorted(self.spans):
            low = max(low, start)  # Ranges may overlap.
            if index <= high - low:
                return low + index
            index, start = index - max(high - low + 1, 0), max(high + 1, start)
        return None if self.spans else index


def _span(key: str, item: object) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", str(item))
    if match is None:
        raise UsageError(
            f"{key}: {item!r} is neither a number from 0 nor a range. Write '{key}=[0,10-12]'."
        )
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high:
        raise UsageError(f"{key}: the range {item} runs backwards. Write {high}-{low}.")
    return low, high
