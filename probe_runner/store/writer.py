"""Writes one process's share of a run. No two processes write to one file."""

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import BinaryIO

from probe_runner.results.findings import Finding, by_importance
from probe_runner.store import files
from probe_runner.store.state import ProcessState
from probe_runner.store.tables import TableWriter

MAX_NOTES = 100
HEARTBEAT_SECONDS = 1


class ProcessWriter:
    def __init__(self, run_folder: Path, identify: Callable[[ProcessState], None]) -> None:
        self.state = ProcessState(findings=0)
        self.run_folder = run_folder
        self._stop_file = run_folder / files.STOP
        # Called when a table has so many rows that it writes them before the step has ended.
        self.on_long_step: Callable[[], None] = lambda: None
        self._identify = identify
        self._folder: Path | None = None
        self._tables: list[TableWriter] = []
        self._findings: dict[Hashable, Finding] = {}
        self._findings_changed = False
        self._modules_written = 0
        self._next_heartbeat = 0.0
        self._step_count: BinaryIO | None = None
        self._stored_status = "running"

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
        self._tables.append(TableWriter(name, columns, self.folder, self.on_long_step))
        return self._tables[-1]

    def row_bytes(self) -> int:
        return sum(table.row_bytes for table in self._tables)

    def size(self) -> int:
        """The bytes in this process's folder, with the task's own files."""
        return sum(path.stat().st_size for path in self.folder().rglob("*") if path.is_file())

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
            self.state.findings = len(self._findings)
        self.write_state()

    def put_counts(self, steps: int, observed_steps: int, observed: int) -> None:
        """Store the counts at every step, so that they are right after a sudden death too.

        Rewriting the whole state would take longer than a step of a small model.
        """
        if self._step_count is None:
            self._step_count = (self.folder() / files.STEP_COUNT).open("wb", buffering=0)
        counts = b"%20d %20d %20d" % (steps, observed_steps, observed)
        os.pwrite(self._step_count.fileno(), counts, 0)

    def close(self) -> None:
        if self._step_count is not None:
            self._step_count.close()
            if self._stored_status != "running":  # On a full disk, the stored state is behind.
                Path(self._step_count.name).unlink(missing_ok=True)

    def write_state(self) -> None:
        self._identify(self.state)
        files.write_json(self.folder() / files.STATE, self.state)
        self._stored_status = self.state.status
        self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS

    def write_failure(self) -> None:
        try:
            self.write_state()
        except OSError:  # The failure cannot be stored, so print it, with what was found.
            print(f"probe_runner failed. {self.state.error}", file=sys.stderr)
            for each in by_importance(self._findings.values())[:1]:
                where = f" at {each.file}:{each.line}" if each.file else ""
                print(f"It had found{where}, in step {each.step}: {each.message}", file=sys.stderr)

    def request_stop(self, step: int) -> None:
        """Ask the other ranks to stop. This uses a file, as a collective could hang the script."""
        if self.stop_step() is None:
            files.write_text(self._stop_file, str(step))

    def stop_step(self) -> int | None:
        """The step after which every rank is to leave, if one has asked for that."""
        # This runs at every step, and testing for the file costs less than failing to read it.
        if os.access(self._stop_file, os.F_OK):
            with contextlib.suppress(FileNotFoundError):  # Under pytest, a test's end removes it.
                return int(self._stop_file.read_text())
        return None


def _claim(run_folder: Path, rank: int) -> Path:
    # A restarted rank, or a second script of one command, gets a new folder: rank0.1, rank0.2 ...
    for repeat in itertools.count():
        folder = run_folder / (f"rank{rank}.{repeat}" if repeat else f"rank{rank}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
