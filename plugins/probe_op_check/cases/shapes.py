"""Shapes with named dimensions, such as `B D`, `... 2*D`, `B|1 4` and the empty 0-dim shape."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from probe_runner.plugin import UsageError

MAX_AXES = 8
MAX_ELEMENTS = 2**31

# The dimensions that `...` stands for. A case has the first few of them, or none.
LEADING = ("_0", "_1", "_2")

_AXIS = re.compile(
    r"(?:(?P<fixed>[0-9]{1,9})|(?:(?P<factor>[1-9][0-9]{0,3})\*)?(?P<name>[A-Za-z][A-Za-z0-9_]*))"
    r"(?P<broadcasts>\|1)?"
)


@dataclass(frozen=True)
class Axis:
    """`factor` times the dimension `name`, or just `factor` if it has no name."""

    name: str | None
    factor: int = 1
    broadcasts: bool = False

    def size(self, sizes: Mapping[str, int]) -> int:
        return self.factor * (sizes[self.name] if self.name else 1)


@cache
def parse(shape: str) -> tuple[Axis, ...]:
    words = [] if shape.strip() == "()" else shape.split()
    if len(words) > MAX_AXES:
        raise UsageError(f"The shape {shape[:80]!r} has more than the limit of {MAX_AXES} axes.")
    if sum(word.startswith("...") for word in words) > 1:
        raise UsageError(f"The shape {shape!r} is malformed: `...` may appear only once.")
    axes = tuple(axis for word in words for axis in _axes(word, shape))
    if math.prod(axis.factor for axis in axes) > MAX_ELEMENTS:
        raise UsageError(f"The shape {shape!r} is past the limit of {MAX_ELEMENTS} elements.")
    return axes


def present(shape: str, sizes: Mapping[str, int]) -> list[Axis]:
    """The axes that a shape has in a case with these sizes."""
    return [axis for axis in parse(shape) if axis.name not in LEADING or axis.name in sizes]


def _axes(word: str, shape: str) -> list[Axis]:
    if word in ("...", "...|1"):
        return [Axis(name, broadcasts=word != "...") for name in LEADING]
    match = _AXIS.fullmatch(word)
    if match is None:
        raise UsageError(
            f"The shape {shape!r} is malformed at {word!r}. Write names or sizes with spaces "
            'between them, such as "B D", "B 2*D", "... 4" or "B|1 D", and "" for a 0-dim tensor.'
        )
    factor = int(match["fixed"] or match["factor"] or 1)
    return [Axis(match["name"], factor, bool(match["broadcasts"]))]
