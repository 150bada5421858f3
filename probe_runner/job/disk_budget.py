"""Ends a task's recording, and not the script, when its data reaches `disk_budget_mb`."""

import time
from collections.abc import Callable

from probe_runner.config.patterns import Ranges
from probe_runner.config.settings import Settings
from probe_runner.store.writer import HEARTBEAT_SECONDS, ProcessWriter


class DiskBudget:
    """One task's share of the budget in one process. The chosen ranks get equal shares."""

    def __init__(self, settings: Settings, writer: ProcessWriter, stop: Callable[[], None]) -> None:
        self._settings = settings
        self._writer = writer
        self._stop = stop
        self._is_spent = False
        self._rows_before = 0
        self._other_files = 0
        self._next_listing = 0.0

    def step_was_written(self, step: int) -> None:
        """Stop if one more such step would not fit, so that the last recorded step is whole."""
        rows, state = self._writer.row_bytes(), self._writer.state
        last_step, self._rows_before = rows - self._rows_before, rows
        if last_step and not state.first_step_bytes:
            state.first_step_bytes = last_step * self._ranks()
            self._writer.write_state()
        self._check(last_step, f"after step {step}")

    def step_is_long(self, step: int) -> None:
        self._check(0, f"in the middle of step {step}")

    def _check(self, needed: int, when: str) -> None:
        budget = self._settings.disk_budget_mb
        if self._is_spent or (self._used() + needed) * self._ranks() <= budget * 1e6:
            return
        self._is_spent = True
        self._writer.note(
            f"The recording reached disk_budget_mb={budget:g} and stopped {when}. The script went "
            "on, and nothing later was checked. Raise disk_budget_mb, or choose steps."
        )
        self._stop()

    def _used(self) -> int:
        rows = self._writer.row_bytes()
        if time.monotonic() > self._next_listing:  # Listing the folder at every step is too slow.
            self._other_files = self._writer.size() - rows
            self._next_listing = time.monotonic() + HEARTBEAT_SECONDS
        return rows + self._other_files

    def _ranks(self) -> int:
        size = self._writer.state.world_size
        if not self._settings.ranks:
            return size
        chosen = Ranges("ranks", self._settings.ranks)
        return max(sum(rank in chosen for rank in range(size)), 1)
