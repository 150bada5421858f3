"""Versioned folders: `<output_dir>/<task>/vNNN`, and the `latest` link beside them."""

import contextlib
import fcntl
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path

from probe_runner.errors import UsageError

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
    """Point `latest` at this finished run, unless it points at a higher version."""
    link = folder.parent / LATEST
    draft = folder.parent / f".{LATEST}.{uuid.uuid4().hex}"
    # Some file systems have no links, and a run is whole without this one.
    with contextlib.suppress(OSError), _locked(folder.parent):
        if link.exists() and _number(link.resolve().name) > _number(folder.name):
            return
        draft.symlink_to(folder.name, target_is_directory=True)
        os.replace(draft, link)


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
