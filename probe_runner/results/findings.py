"""What a task concludes, and the strict JSON that it is stored as."""

import dataclasses
import linecache
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from probe_runner.config.schema import known_fields
from probe_runner.config.settings import SEVERITIES

if TYPE_CHECKING:
    from probe_runner.capture.events import Call

# Loading the data counts as a part of the forward.
_PHASE_ORDER: dict[str | None, int] = {"backward": 1, "optimizer": 2}


@dataclass
class Finding:
    """One conclusion. Fields that do not apply are None.

    The reports give these keys of `details` a place of their own: `cause` and `remedy` (text),
    `source` (the line's text), `excerpt` ([line, text] pairs), `stack` ([file, line, function]
    triples, innermost first), `operands` ({slot, summary, bad} each), `path` (text for each hop),
    `upstream` ({file, line, step, op, message} for each earlier cause, nearest first),
    `user_frame` (the nearest frame outside installed packages, if `file` is in one),
    `count`, and `command` (a shell command that shows the fault again).
    """

    severity: str
    kind: str
    message: str
    rank: int | None = None
    step: int | None = None
    phase: str | None = None
    name: str | None = None
    op: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None
    details: dict[str, Any] = field(default_factory=dict)
    task: str | None = None  # The core fills it in.

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise ValueError(f"severity {self.severity!r} is not one of {', '.join(SEVERITIES)}")

    @classmethod
    def at(cls, call: "Call", severity: str, kind: str, message: str, **details: Any) -> "Finding":
        """A finding that points at a call, and quotes its source."""
        file, line, stack = call.site
        return cls(
            severity, kind, message, None, call.step, call.phase, call.name, call.op, call.module,
            file, line, {**site_details(file, line, stack), **details},
        )  # fmt: skip

    @property
    def site(self) -> Hashable:
        """Equal for findings about one op of one source line, in any step, layer or rank."""
        return (self.file, self.line, self.op, self.phase) if self.file else (self.name, self.phase)

    @property
    def moment(self) -> tuple[int, int]:
        """Sorts findings by step, and within a step by phase."""
        return self.step or 0, _PHASE_ORDER.get(self.phase, 0)

    def __getitem__(self, key: str) -> Any:
        """Read a field as in report.json, so that one piece of code serves both."""
        return vars(self)[key]

    def reaches(self, severity: str) -> bool:
        return SEVERITIES.index(self.severity) <= SEVERITIES.index(severity)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Finding":
        return cls(**known_fields(cls, stored))


def site_details(file: str | None, line: int | None, stack: Sequence[Any] = ()) -> dict[str, Any]:
    """The `source`, `excerpt`, `stack` and `user_frame` of a finding's details."""
    frames: dict[str, Any] = {"stack": list(stack)}
    own = [frame for frame in stack if not is_installed(frame[0])]
    if own and file and is_installed(file):
        frames["user_frame"] = own[0]
    lines = linecache.getlines(file) if file else []
    if line is None or not 0 < line <= len(lines):
        return frames
    around = range(max(line - 3, 1), min(line + 2, len(lines)) + 1)
    excerpt = [(number, lines[number - 1].rstrip()[:400]) for number in around]
    return {"source": lines[line - 1].strip()[:400], "excerpt": excerpt, **frames}


def is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def merge_by_site(
    findings: Iterable[Finding], key: Callable[[Finding], Hashable] | None = None
) -> list[Finding]:
    """Keep a copy of the first finding of each kind at each site, or of the first with each `key`.

    Its `details` get the total `count`, and the `ranks` that had it. Under pytest, each test keeps
    its own.
    """
    merged: dict[Hashable, Finding] = {}
    for finding in findings:
        group = key(finding) if key else (finding.kind, finding.site), finding.details.get("test")
        if group not in merged:
            details = {**finding.details, "count": 0, "ranks": []}
            merged[group] = dataclasses.replace(finding, details=details)
        details = merged[group].details
        details["count"] += finding.details.get("count", 1)
        details["ranks"] = sorted({*details["ranks"], finding.rank} - {None})
    return list(merged.values())


def by_importance(findings: Iterable[Finding]) -> list[Finding]:
    """Sort by severity alone: within one, a task's own order puts a cause before its effects."""
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def to_json(value: Any) -> Any:
    """Reduce a value to what strict JSON holds. NaN and Inf become text."""
    if value is None or isinstance(value, str | bool | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if dataclasses.is_dataclass(value):
        return to_json(vars(value))
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if hasattr(value, "tolist"):
        return to_json(value.tolist())
    return str(value)
