"""Sorts a composed config's keys into the task's options, the settings and the launch keys."""

from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from probe_runner.compose.overrides import unquoted
from probe_runner.config import schema
from probe_runner.config.settings import Settings
from probe_runner.errors import UsageError
from probe_runner.job.hooks import load_plugin, task_names
from probe_runner.job.planning import plan
from probe_runner.launch.request import LaunchKeys


def common_defaults() -> dict[str, Any]:
    return {**schema.defaults(Settings), **schema.defaults(LaunchKeys)}


def checked_values(values: dict[str, Any]) -> dict[str, Any]:
    """The values as a job would store them, or as they are while a required option is unset."""
    task, settings, options, keys = split_config(values)
    common = schema.build(Settings, settings)
    checked = values["task"]
    if "???" not in checked.values():
        checked = plan(task, settings, options, check=False).task_values()
    return {"task": {"name": task, **checked}, **vars(common), **vars(keys)}


def split_config(values: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any], LaunchKeys]:
    """A composed config as the task's name, the settings, its options and the launch keys."""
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
    name = options["name"]
    return name, settings, _as_typed(name, given), schema.build(LaunchKeys, launch)


def _as_typed(task: str, options: dict[str, Any]) -> dict[str, Any]:
    """An option that takes several types gets the type that its text was written in."""
    described = load_plugin(task).task
    types, typed = get_type_hints(described.options), dict(options)
    for key, value in options.items():
        if described.members and key in task_names() and isinstance(value, dict):
            typed[key] = _as_typed(key, value)
        elif _takes_several_types(types.get(key)):
            typed[key] = unquoted(value)
    return typed


def _takes_several_types(annotation: object) -> bool:
    """Whether the annotation is Any, or a union of two or more types besides None."""
    members = set(get_args(annotation)) - {type(None)}
    return annotation is Any or (get_origin(annotation) in (Union, UnionType) and len(members) > 1)
