"""The names of a run's files, and reading and writing its JSON."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from probe_runner.errors import UsageError
from probe_runner.results.findings import to_json

FORMAT = 1

JOB = "job.json"
CONFIG = "config.yaml"
ENVIRONMENT = "environment.json"
REPORT = "report.json"
SUMMARY = "report.txt"
PAGE = "report.html"
LOG = "entrypoint.log"
ENDING = "ending.json"
STOP = "stop-requested"
NOT_ATTACHED = "not-attached.txt"

STATE = "state.json"
STEP_COUNT = "step-count"
FINDINGS = "findings.json"
MODULES = "modules.json"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write, which then replaces `path` in one move.

    A kill or a full disk therefore leaves the old file whole.
    """
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield draft
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    write_text(path, json.dumps(to_json(value), allow_nan=False, indent=indent) + "\n")


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from None
    if not isinstance(value, kind):
        raise damaged(path, f"it holds no JSON {kind.__name__}")
    return value


def damaged(path: Path, reason: str) -> UsageError:
    return UsageError(
        f"{path} is damaged or unreadable ({reason}). Restore it from a copy, or run the job again."
    )
