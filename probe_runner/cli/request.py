"""One job as the command line asks for it: checked in full before anything is written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from probe_runner.cli.entrypoint import build_command
from probe_runner.cli.spelling import read_back
from probe_runner.config import schema
from probe_runner.config.settings import Settings
from probe_runner.errors import UsageError
from probe_runner.job import lifecycle as jobs
from probe_runner.job.hooks import load_plugin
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
    """Plain values only, because a launcher may send it to another machine."""

    task: str
    settings: dict[str, Any]
    options: dict[str, Any]
    command: list[str]
    is_demo: bool
    run_id: str | None

    def plan(self) -> jobs.Job:
        return jobs.plan(self.task, self.settings, self.options)


def common_defaults() -> dict[str, Any]:
    return {**schema.defaults(Settings), **schema.defaults(LaunchKeys)}


def make_request(values: dict[str, Any], literal: Sequence[str]) -> Request:
    task, settings, options, keys = _split(values)
    job = jobs.plan(task, settings, options)
    _check_writable(job.parent_folder)
    named = job.settings.entrypoint is not None or bool(literal)
    if not job.plugin.task.needs_entrypoint:
        if named or job.settings.args:
            raise UsageError(
                f"{task} runs no script. Leave out entrypoint, args and what follows --."
            )
        return Request(task, settings, options, [], False, None)
    if named and keys.demo != LaunchKeys.demo:
        raise UsageError("demo= chooses the demo's variant, but a script is named. Leave one out.")
    demo = ["probe_runner.demo", *(["--healthy"] if keys.demo == "healthy" else [])]
    command = build_command(job.settings, literal if named else demo)
    return Request(task, settings, options, command, not named, keys.run_id)


def checked_values(values: dict[str, Any]) -> dict[str, Any]:
    """The values as a job would store them, or as they are while a required option is unset."""
    task, settings, options, keys = _split(values)
    common = schema.build(Settings, settings)
    checked = values["task"]
    if "???" not in checked.values():
        checked = vars(schema.build(load_plugin(task).task.options, options, "task."))
    return {"task": {"name": task, **checked}, **vars(common), **vars(keys)}


def _check_writable(folder: Path) -> None:
    """Said now, so that a sweep or a queued job does not find it out later."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):
        raise folders.unwritable(folder, OSError(0, f"{existing} is not a folder"))
    if not os.access(existing, os.W_OK | os.X_OK):
        raise folders.unwritable(folder, OSError(0, f"{existing} is read-only"))


def _split(values: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any], LaunchKeys]:
    """A composed config as the task's name, the common keys, its options and the launch keys."""
    known = ["task", *common_defaults()]
    for key in values:
        if key not in known:
            raise UsageError(f"{key} is not a key. {schema.suggestion(str(key), known)}")
        if values[key] == "???" or (isinstance(values[key], list) and "???" in values[key]):
            raise UsageError(f"{key} holds ???, Hydra's mark of a missing value. Give it one.")
    settings = dict(values)
    options = settings.pop("task", None)
    if not isinstance(options, dict) or not isinstance(options.get("name"), str):
        raise UsageError("No task is chosen. Set task=NAME, or `name:` in your task's file.")
    launch = {key: settings.pop(key) for key in vars(LaunchKeys()) if key in settings}
    given = {key: value for key, value in options.items() if key != "name" and value != "???"}
    types = get_type_hints(load_plugin(options["name"]).task.options)
    given.update({key: read_back(given[key]) for key in given if _is_open(types.get(key))})
    return options["name"], settings, given, schema.build(LaunchKeys, launch)


def _is_open(annotation: object) -> bool:
    """Whether a type is Any, or a union of several."""
    members = set(get_args(annotation)) - {type(None)}
    return annotation is Any or (get_origin(annotation) in (Union, UnionType) and len(members) > 1)
