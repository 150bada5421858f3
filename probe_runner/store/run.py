"""Reads a stored run."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probe_runner.config.schema import known_fields, one_of
from probe_runner.config.settings import SEVERITIES, Settings
from probe_runner.errors import UsageError
from probe_runner.results.findings import Finding
from probe_runner.store import files
from probe_runner.store.state import ProcessState

# pandas and pyarrow load at first use, to keep refusals and `--help` quick.
if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


@dataclass
class Process:
    """One probed process: its folder and what it said about itself."""

    folder: Path
    state: ProcessState


class Run:
    """A job's folder. Files are read when they are first needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        job = _read_versioned(path / files.JOB)
        try:
            self.task: str = job["task"]
            self.options: dict[str, Any] = job.get("options", {})
            self.command: list[str] = job.get("command", [])
            self.settings = Settings(**known_fields(Settings, job["settings"]))
        except (KeyError, TypeError, AttributeError) as error:
            raise files.damaged(path / files.JOB, repr(error)) from None
        self.level = self.settings.level
        self._member_names: list[str] = job.get("members", [])
        self.is_member: bool = job.get("is_member", False)

    def __repr__(self) -> str:
        return f"<Run {self.task} at {self.path}>"

    @cached_property
    def members(self) -> dict[str, "Run"]:
        """The runs of the tasks that ran inside this one, as a checkup's do."""
        return {name: Run(self.path / name) for name in self._member_names}

    @cached_property
    def subjobs(self) -> dict[str, "Run"]:
        """The jobs that this one ran, such as the two sides of a comparison."""
        folders = sorted(path.parent for path in self.path.glob(f"*/{files.JOB}"))
        return {each.name: Run(each) for each in folders if each.name not in self._member_names}

    def raise_for_findings(self, fail_on: str = "high") -> None:
        """Raise an AssertionError with the terminal's summary, if a finding reaches `fail_on`.

        It is raised too for a run that failed, was interrupted or observed nothing.
        """
        __tracebackhide__ = True  # pytest then shows the caller's line.
        fail_on = one_of("fail_on", fail_on, (*SEVERITIES, "never"))
        found = fail_on != "never" and any(each.reaches(fail_on) for each in self.findings)
        if found or self.status in ("failed", "interrupted"):
            raise AssertionError(self._summary())

    def _summary(self) -> str:
        if (self.path / files.SUMMARY).exists():
            return (self.path / files.SUMMARY).read_text(encoding="utf-8", errors="replace")
        # A member, a killed job and a run of the first release have no stored summary.
        lines = [f"{each.severity}: {each.message}" for each in self.findings]
        head = f"{self.task}: {self.status}. {self.report.get('error') or ''}".strip()
        return "\n".join([head, *lines, *self.notes, str(self.path)])

    @cached_property
    def report(self) -> dict[str, Any]:
        """report.json, or what stands in for it when the job was killed before writing one."""
        if (self.path / files.REPORT).exists():
            return _read_versioned(self.path / files.REPORT)
        if self.is_member:
            whole = Run(self.path.parent).report
            own = [each for each in whole["findings"] if each.get("task") == self.task]
            return {**whole, "task": self.task, "findings": own}
        note = f"This run has no report. Make one with: probe-runner --report {self.path}"
        findings = [vars(finding) for finding in self.reported]
        return {"status": "interrupted", "findings": findings, "notes": [note]}

    @property
    def status(self) -> str:
        return self.report["status"]

    @property
    def notes(self) -> list[str]:
        """What was not observed, or was cut."""
        return self.report.get("notes", [])

    @cached_property
    def findings(self) -> list[Finding]:
        found = _findings(self.path / files.REPORT, self.report.get("findings"))
        return [dataclasses.replace(each, task=each.task or self.task) for each in found]

    @cached_property
    def environment(self) -> dict[str, Any]:
        """The machine and versions, with what the first process said of torch and its devices."""
        runtime = self.processes[0].state.runtime if self.processes else {}
        folder = self.path.parent if self.is_member else self.path
        return {**files.read_json(folder / files.ENVIRONMENT), **runtime}

    @cached_property
    def all_processes(self) -> list[Process]:
        found = [_process(path.parent) for path in self.path.glob(f"rank*/{files.STATE}")]
        return sorted(found, key=lambda process: (process.state.rank, process.folder.name))

    @cached_property
    def processes(self) -> list[Process]:
        """The processes that ran a model or found something. Mere set-up does not count."""
        working = [each for each in self.all_processes if _did_work(each.state)]
        return working or self.all_processes

    @cached_property
    def ranks(self) -> list[int]:
        return list(self._by_rank)

    @cached_property
    def _by_rank(self) -> dict[int, list[Process]]:
        grouped: dict[int, list[Process]] = {}
        for process in self.processes:
            grouped.setdefault(process.state.rank, []).append(process)
        return grouped

    @cached_property
    def reported(self) -> list[Finding]:
        """What the task passed to `session.report`, by rank and then in its order."""
        found = []
        for process in self.processes:
            path = process.folder / files.FINDINGS
            stored = files.read_json(path, list) if process.state.findings or path.exists() else []
            for finding in _findings(path, stored):
                found.append(dataclasses.replace(finding, rank=process.state.rank, task=self.task))
        return found + [each for member in self.members.values() for each in member.reported]

    @cached_property
    def modules(self) -> dict[str, str]:
        """The class of each module of the first process, by path."""
        paths = [process.folder / files.MODULES for process in self.processes]
        return next((files.read_json(path) for path in paths if path.exists()), {})

    def verify(self) -> None:
        """Raise UsageError, naming the file, if any of the processes' data is lost or damaged."""
        from probe_runner.store.tables import table_path, verify

        self.reported  # noqa: B018
        for process in self.processes:
            for name, seal in process.state.tables.items():
                verify(table_path(process.folder, name), seal)
        for member in self.members.values():
            member.verify()

    @cached_property
    def records(self) -> "pd.DataFrame":
        return self.table("records")

    def table(
        self, name: str, columns: Sequence[str] | None = None, rank: int | None = None
    ) -> "pd.DataFrame":
        """A table of every rank, or of one, with a `rank` column. Empty if it was never written."""
        import pandas as pd
        import pyarrow as pa

        batches = list(self.batches(name, columns, rank))
        if not batches:
            return pd.DataFrame(columns=["rank", *(columns or ())])
        return pa.Table.from_batches(batches).to_pandas()

    def batches(
        self, name: str, columns: Sequence[str] | None = None, rank: int | None = None
    ) -> Iterator["pa.RecordBatch"]:
        """The same rows in pieces, for a table that should not be in memory whole."""
        import pyarrow as pa

        from probe_runner.store.tables import read_batches, table_path

        for process in self.processes if rank is None else self._by_rank.get(rank, []):
            if name not in process.state.tables:
                continue
            for batch in read_batches(table_path(process.folder, name), process.state.tables[name]):
                names = list(columns or batch.schema.names)
                ranks = pa.repeat(process.state.rank, batch.num_rows)
                yield pa.record_batch([ranks, *map(batch.column, names)], ["rank", *names])


def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a job's folder, such as `outputs/tensor_check/v001`."""
    folder = Path(os.path.expanduser(path)).resolve()
    if not (folder / files.JOB).is_file():
        reason = f"it has no {files.JOB}" if folder.exists() else "it does not exist"
        raise UsageError(
            f"{path} is not a run: {reason}. Name a job's folder, like outputs/tensor_check/v001."
        )
    run = Run(folder)
    if (folder / files.REPORT).exists():
        run.findings  # noqa: B018  # A damaged or newer report is refused now, not at first use.
    return run


def _did_work(state: ProcessState) -> bool:
    trained = state.updates or state.backward_passes
    return bool(state.distributed or state.modules_called or trained or state.findings)


def _read_versioned(path: Path) -> dict[str, Any]:
    stored = files.read_json(path)
    if not isinstance(stored.get("format"), int):
        raise files.damaged(path, "it names no format")
    if stored["format"] > files.FORMAT:
        raise UsageError(
            f"{path} has format {stored['format']}, newer than the {files.FORMAT} that this "
            "version reads. Upgrade probe-runner."
        )
    return stored


def _process(folder: Path) -> Process:
    stored = known_fields(ProcessState, files.read_json(folder / files.STATE))
    state = ProcessState(**stored)
    if state.status == "running":
        with contextlib.suppress(OSError, ValueError):  # It may have died before its first step.
            counts = (folder / files.STEP_COUNT).read_text().split()
            state.steps, state.observed_steps, state.observed = map(int, counts)
    return Process(folder, state)


def _findings(path: Path, stored: Any) -> list[Finding]:
    try:
        return [Finding.from_json(each) for each in stored]
    except (TypeError, ValueError, AttributeError) as error:
        raise files.damaged(path, str(error)) from None
