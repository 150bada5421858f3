"""One job as the command line asks for it: checked in full before anything is written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from probe_runner.config import schema
from probe_runner.errors import UsageError
from probe_runner.job import planning
from probe_runner.launch import subjobs
from probe_runner.launch.command import build_command
from probe_runner.store import folders


@dataclass
class LaunchKeys:
    """The keys that only the command line has."""

    demo: str = "faulty"
    run_id: str | None = None

    def __post_init__(self) -> None:
        self.demo = schema.one_of("demo", self.demo, ("faulty", "healthy"))


@dataclass
class Request:
    """Plain values only, because a launcher may send it to another machine.

    A task that runs subjobs has no `command` of its own. Theirs are made of `literal`, the words
    after `--`.
    """

    task: str
    settings: dict[str, Any]
    options: dict[str, Any]
    command: list[str]
    is_demo: bool
    run_id: str | None
    literal: list[str] = field(default_factory=list)

    def plan(self) -> planning.Job:
        return planning.plan(self.task, self.settings, self.options)


def make_request(
    task: str,
    settings: dict[str, Any],
    options: dict[str, Any],
    keys: LaunchKeys,
    literal: Sequence[str],
) -> Request:
    job = planning.plan(task, settings, options)
    _check_writable(job.parent_folder)
    named = job.settings.entrypoint is not None or bool(literal)
    if first_subjobs := subjobs.wanted(job, {}):
        words = _words(job, keys, literal, named)
        for subjob in first_subjobs:
            subjobs.plan(job, subjob, words)
        return Request(task, settings, options, [], not named, None, words)
    if not job.plugin.task.needs_entrypoint:
        if named or job.settings.args:
            when = " with these options" if job.plugin.task.subjobs else ""
            raise UsageError(
                f"{task} runs no script{when}. Leave out entrypoint, args and what follows --."
            )
        return Request(task, settings, options, [], False, None)
    command = build_command(job.settings, _words(job, keys, literal, named))
    return Request(task, settings, options, command, not named, keys.run_id)


def _words(job: planning.Job, keys: LaunchKeys, literal: Sequence[str], named: bool) -> list[str]:
    """The words after `--`, or those of the demo if no script is named."""
    if named and keys.demo != LaunchKeys.demo:
        raise UsageError("demo= chooses the demo's variant, but a script is named. Leave one out.")
    if named:
        return list(literal)
    demo = job.plugin.task.demo
    module = demo(job.options) if callable(demo) else demo
    return [module, "--healthy"] if keys.demo == "healthy" else [module]


def _check_writable(folder: Path) -> None:
    """Refuse an unwritable output_dir now, and not when a queued job finally starts."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):
        raise folders.unwritable(folder, OSError(0, f"{existing} is not a folder"))
    if not os.access(existing, os.W_OK | os.X_OK):
        raise folders.unwritable(folder, OSError(0, f"{existing} is read-only"))
