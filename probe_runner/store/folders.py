"""Versioned folders: `<output_dir>/<task>/vNNN`, and the `latest` link beside them.

The parent process also asks here how far the job in a folder has got.
"""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path

from probe_runner.errors import UsageError
from probe_runner.store import files

LATEST = "latest"


def allocate(parent: Path) -> Path:
    """Create the next version. `mkdir` is atomic, on NFS too, so racing jobs never share one."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        number = max(map(_number, os.listdir(parent)), default=0)
        while True:
            number += 1
            folder = parent / f"v{number:03d}"
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder
    except OSError as error:
        raise unwritable(parent, error) from None


def unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(
        f"Cannot write to {folder}: {error.strerror}. Set output_dir to a writable folder."
    )


def mark_latest(folder: Path) -> None:
    """Point `latest` at this finished run, unless it points at a higher version.

    Anything of that name that is not a link to a version is the user's, and stays.
    """
    if not _number(folder.name):  # A subjob's folder is no version.
        return
    link = folder.parent / LATEST
    # Errors are ignored: some file systems have no links, and the run does not need this one.
    with contextlib.suppress(OSError), _locked(folder.parent):
        if os.path.lexists(link) and not _number(os.readlink(link)):  # A file raises OSError.
            return
        if link.exists() and _number(link.resolve().name) > _number(folder.name):
            return
        with files.replacing(link) as draft:
            draft.symlink_to(folder.name, target_is_directory=True)


def last_progress(folder: Path, every_rank: bool) -> int:
    """When a rank of a running job last wrote its state, in nanoseconds, or 0 if none has.

    Without `every_rank`, only rank 0 is looked at.
    """
    states = folder.glob(f"{'rank*' if every_rank else 'rank0*'}/{files.STATE}")
    return max((state.stat().st_mtime_ns for state in states), default=0)


def stop_requested(folder: Path) -> bool:
    """Whether the job or sweep in this folder has been asked to stop."""
    return (folder / files.STOP).exists()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def _number(name: str) -> int:
    match = re.fullmatch(r"v([0-9]+)", name)
    return int(match[1]) if match else 0
