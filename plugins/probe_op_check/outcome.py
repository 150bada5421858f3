"""What a worker answers about one case. It travels as JSON."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from probe_runner.plugin import is_user_file

_WORKER_FOLDER = os.path.join(os.path.dirname(__file__), "worker", "")


@dataclass
class Outcome:
    """`status` is `pass`, `fail` or `skip`.

    `signature` tells apart the causes of one kind, and `gaps` say what a passing case could not
    check. `timings` are the rows that a timed case adds to the speed table.
    """

    status: str = "pass"
    kind: str = ""
    phase: str = "forward"
    message: str = ""
    signature: str = ""
    file: str | None = None
    line: int | None = None
    details: dict[str, Any] = field(default_factory=dict)
    rank: int | None = None
    gaps: list[str] = field(default_factory=list)
    timings: list[dict[str, Any]] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.status == "fail"

    @property
    def cause(self) -> tuple[str, str, str]:
        return self.kind, self.phase, self.signature


def skipped(reason: str) -> Outcome:
    return Outcome("skip", message=reason)


def user_site(innermost_first: Iterable[tuple[str, int]]) -> tuple[str | None, int | None]:
    """The file and line that an outcome points at. Generated code, such as `<string>`, has none."""
    for file, line in innermost_first:
        if is_user_file(file) and not file.startswith(("<", _WORKER_FOLDER)):
            return file, line
    return None, None
