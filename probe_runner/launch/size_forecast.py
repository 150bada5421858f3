"""Says, once the first step is recorded, how much disk a long run will take."""

import contextlib
import time
from pathlib import Path

from probe_runner.errors import UsageError
from probe_runner.report.printing import say
from probe_runner.report.text import counted, size_text
from probe_runner.store import files
from probe_runner.store.run import Run

_LOOK_SECONDS = 1


class SizeForecast:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._next_look = 0.0
        self._said: set[Path] = set()

    def say_when_known(self, now: bool = False) -> None:
        if not now and time.monotonic() < self._next_look:
            return
        with contextlib.suppress(OSError, UsageError):  # A failed read must not end the job.
            whole = Run(self._folder)
            for run in (whole, *whole.members.values()):
                if run.path not in self._said and (sentence := _forecast(run)):
                    self._said.add(run.path)
                    say(sentence)
        self._next_look = time.monotonic() + _LOOK_SECONDS


def _forecast(run: Run) -> str | None:
    # One rank stands for all, since there may be hundreds on a shared disk.
    path = next(run.path.glob(f"rank*/{files.STATE}"), None)
    size = files.read_json(path).get("first_step_bytes") if path else None
    if not size:
        return None
    budget = run.settings.disk_budget_mb
    return (
        f"{run.task} recorded about {size_text(size)} in its first step, so 1,000 steps take "
        f"{size_text(1000 * size)}. It stops at disk_budget_mb={budget:g}, after about "
        f"{counted(max(int(budget * 1e6 / size), 1), 'step')}."
    )
