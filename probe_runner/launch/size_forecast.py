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
    def __init__(self, folder: Path, wanted: bool = True) -> None:
        self._folder = folder
        self._next_look = 0.0
        self._is_due = wanted

    def say_when_known(self, now: bool = False) -> None:
        if not self._is_due or not now and time.monotonic() < self._next_look:
            return
        with contextlib.suppress(OSError, UsageError):  # A failed read must not end the job.
            if sentence := _forecast(Run(self._folder)):
                self._is_due = False
                say(sentence)
        self._next_look = time.monotonic() + _LOOK_SECONDS


def _forecast(whole: Run) -> str | None:
    """Of a checkup's members, the one that will reach its budget first is named."""
    # A member with steps of its own samples the run, so its data does not grow with every step.
    runs = [x for x in (whole, *whole.members.values()) if x.settings.steps == whole.settings.steps]
    size, task = max((_first_step_bytes(run), run.task) for run in runs)
    if not size:
        return None
    budget = whole.settings.disk_budget_mb
    return (
        f"{task} recorded {size_text(size)} in its first step. At that rate, 1,000 steps take "
        f"{size_text(1000 * size)}, and recording stops at disk_budget_mb={budget:g} after about "
        f"{counted(max(int(budget * 1e6 / size), 1), 'step')}."
    )


def _first_step_bytes(run: Run) -> int:
    """0 for a task without `records`, the table that grows with each step."""
    # One rank stands for all, since there may be hundreds on a shared disk.
    path = next(run.path.glob(f"rank*/{files.STATE}"), None)
    state = files.read_json(path) if path else {}
    return state.get("first_step_bytes", 0) if "records" in state.get("tables", ()) else 0
