"""The table that ends a sweep, in the terminal and as a file."""

import contextlib
from pathlib import Path
from typing import Any

from probe_runner.cli.rebuild_report import conclude_again
from probe_runner.errors import ExitCode, UsageError
from probe_runner.report.printing import say, show
from probe_runner.report.spreadsheet import write_csv
from probe_runner.report.terminal import print_table
from probe_runner.report.text import from_here
from probe_runner.results.sections import Table
from probe_runner.store import files, folders
from probe_runner.store.run import Run, load_run
from probe_runner.store.sweeps import SUMMARY, Progress, SweepFolder

COLUMNS = ("overrides", "status", "exit_code", "first_finding", "folder")

_SHOWN_CHARACTERS = 70
_WITHOUT_FOLDER: dict[int | None, str] = {None: "not started", ExitCode.REFUSED: "refused"}


def write_sweep_table(sweep: SweepFolder, labels: list[str]) -> int:
    """Print and save the table. Return the sweep's exit code: the highest of its jobs."""
    import pandas as pd

    rows: list[list[Any]] = [
        [label, *_cells(sweep.progress(number))] for number, label in enumerate(labels)
    ]
    print_table(
        Table("Sweep", [name.replace("_", " ") for name in COLUMNS], list(map(_shown, rows)))
    )
    try:
        write_csv(sweep.path / SUMMARY, pd.DataFrame(rows, columns=COLUMNS))
    except OSError as error:
        say(f"Cannot write {sweep.path / SUMMARY}: {error.strerror}.")
        return ExitCode.FAILED
    folders.mark_latest(sweep.path)
    show(f"\nSummary: {from_here(str(sweep.path / SUMMARY))}")
    return max(row[COLUMNS.index("exit_code")] for row in rows)


def _cells(progress: Progress) -> list[Any]:
    code = int(ExitCode.FAILED) if progress.code is None else progress.code
    if progress.folder is None:
        status = _WITHOUT_FOLDER.get(progress.code, "failed")
        return [status, code, progress.error or "", ""]
    try:
        run = _reported_run(Path(progress.folder))
        return [run.status, code, progress.error or _first_finding(run), progress.folder]
    except UsageError as error:
        return ["failed", int(ExitCode.FAILED), str(error), progress.folder]


def _reported_run(folder: Path) -> Run:
    """Load a job's run. If its launcher killed it, its report is written first."""
    if not (folder / files.REPORT).exists():
        with contextlib.suppress(OSError):
            conclude_again(load_run(folder))
    return load_run(folder)


def _first_finding(run: Run) -> str:
    if run.findings and run.findings[0].reaches("medium"):
        return f"{run.findings[0].severity}: {run.findings[0].message}"
    return run.report.get("error") or ""


def _shown(row: list[Any]) -> list[Any]:
    overrides, status, code, finding, folder = row
    finding = " ".join(finding.split())
    if len(finding) > _SHOWN_CHARACTERS:
        finding = finding[: _SHOWN_CHARACTERS - 3] + "..."
    return [overrides, status, code, finding, from_here(folder)]
