"""Writes one process's share of a run. No two processes write to one file."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

from probe_runner.results.findings import Finding
from probe_runner.store import files
from probe_runner.store.state import ProcessState
from probe_runner.store.tables import TableWriter

MAX_NOTES = 100
HEARTBEAT_SECONDS = 1


class ProcessWriter:
    def __init__(self, run_folder: Path, identify: Callable[[ProcessState], None]) -> None:
        self.state = ProcessState()
        self.run_folder = run_folder
        self._identify = identify
        self._folder: Path | None = None
        self._tables: list[TableWriter] = []
        self._findings: dict[Hashable, Finding] = {}
        self._findings_changed = False
        self._modules_written = 0
        self._next_heartbeat = 0.0

    def folder(self) -> Path:
        """This process's folder.

        It is created at the first write. The process knows its rank by then, and a launcher such
        as torchrun, which writes nothing, leaves no folder.
        """
        if self._folder is None:
            self._identify(self.state)
            self._folder = _claim(self.run_folder, self.state.rank)
        return self._folder

    def table(self, name: str, columns: Mapping[str, str]) -> TableWriter:
        self._tables.append(TableWriter(name, columns, self.folder))
        return self._tables[-1]

    def put_finding(self, key: Hashable, finding: Finding | None) -> None:
        if finding is None:
            self._findings.pop(key, None)
        else:
            self._findings[key] = finding
        self._findings_changed = True

    def put_modules(self, classes: Mapping[str, str]) -> None:
        if len(classes) != self._modules_written:
            files.write_json(self.folder() / files.MODULES, classes)
            self._modules_written = len(classes)

    def note(self, text: str) -> None:
        notes = self.state.notes
        if len(notes) <= MAX_NOTES and text not in notes:
            notes.append(text if len(notes) < MAX_NOTES else "Further notes were cut.")
            self._next_heartbeat = 0.0

    def discard(self) -> None:
        """Drop the tables and findings."""
        self._tables.clear()
        self._findings.clear()

    def is_behind(self) -> bool:
        """Whether there is new data, or the stored state is more than a heartbeat old."""
        changed = self._findings_changed or any(table.is_behind() for table in self._tables)
        return changed or time.monotonic() > self._next_heartbeat

    def flush(self) -> None:
        for table in self._tables:
            table.flush()
            self.state.tables[table.name] = table.seal()
        if self._findings_changed:
            files.write_json(self.folder() / files.FINDINGS, list(self._findings.values()))
            self._findings_changed = False
        self.write_state()

    def write_state(self) -> None:
        self._identify(self.state)
        files.write_json(self.folder() / files.STATE, self.state)
        self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS

    def write_failure(self) -> None:
        try:
            self.write_state()
        except OSError:  # The failure cannot be stored, so print it.
            print(f"probe_runner failed. {self.state.error}", file=sys.stderr)

    def request_stop(self, step: int) -> None:
        """Ask the other ranks to stop. This uses a file, as a collective could hang the script."""
        if self.stop_step() is None:
            files.write_text(self.run_folder / files.STOP, str(step))

    def stop_step(self) -> int | None:
        """The step after which every rank is to leave, if one has asked for that."""
        try:
            return int((self.run_folder / files.STOP).read_text())
        except FileNotFoundError:
            return None


def _claim(run_folder: Path, rank: int) -> Path:
    # A restarted rank, or a second script of one command, gets a new folder: rank0.1, rank0.2 ...
    for repeat in itertools.count():
        folder = run_folder / (f"rank{rank}.{repeat}" if repeat else f"rank{rank}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
