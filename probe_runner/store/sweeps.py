"""A sweep's folder, `<output_dir>/sweeps/vNNN`, through which its jobs say how far they got."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from probe_runner.store import files, folders

SWEEPS = "sweeps"
SUMMARY = "summary.csv"


@dataclass
class Progress:
    """`folder` is set once the job has one, and `code` once it has ended."""

    folder: str | None = None
    code: int | None = None
    error: str | None = None


@dataclass
class SweepFolder:
    path: Path

    def record(self, number: int, progress: Progress) -> None:
        self._file(number).parent.mkdir(exist_ok=True)
        files.write_json(self._file(number), progress)

    def progress(self, number: int) -> Progress:
        path = self._file(number)
        return Progress(**files.read_json(path)) if path.exists() else Progress()

    def request_stop(self) -> None:
        """Ask the jobs to stop. A file reaches them on whichever machine they run."""
        with contextlib.suppress(OSError):
            (self.path / files.STOP).touch()

    def stop_requested(self) -> bool:
        return folders.stop_requested(self.path)

    def remove_pickles(self) -> None:
        """submitit sends each job through pickles, which hold its command with any secrets."""
        for pattern in ("*_submitted.pkl", "*_result.pkl"):
            for path in self.path.rglob(pattern):
                with contextlib.suppress(OSError):
                    path.unlink()

    def _file(self, number: int) -> Path:
        return self.path / "jobs" / f"{number}.json"
