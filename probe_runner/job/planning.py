"""Checks a job's config and stores it. The command line and the Python API share this."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from probe_runner.config import schema
from probe_runner.config.patterns import Ranges
from probe_runner.config.secrets import without_secrets
from probe_runner.config.settings import Settings
from probe_runner.errors import UsageError
from probe_runner.job.environment import describe_environment
from probe_runner.job.hooks import Plugin, load_plugin, task_names
from probe_runner.store import capsules, files, folders
from probe_runner.store.run import Run


@dataclass
class Job:
    """`members` are the tasks that run inside this one, over the same capture."""

    plugin: Plugin
    settings: Settings
    options: Any
    members: dict[str, "Job"] = field(default_factory=dict)

    @property
    def parent_folder(self) -> Path:
        return Path(self.settings.output_dir).expanduser().absolute() / self.plugin.task.name

    def task_values(self) -> dict[str, Any]:
        """The `task.*` keys as plain values, with each member's under its name."""
        values = {key: _without_secret_args(value) for key, value in vars(self.options).items()}
        for name, member in self.members.items():
            has_own_steps = member.settings.steps != self.settings.steps
            steps = {"steps": member.settings.steps} if has_own_steps else {}
            values[name] = steps | vars(member.options)
        return values


def _without_secret_args(option: Any) -> Any:
    """An option may hold common keys for a subjob, and among them the script's arguments."""
    if isinstance(option, Mapping) and isinstance(option.get("args"), list):
        return {**option, "args": without_secrets(list(map(str, option["args"])))}
    return option


def plan(
    task: str, settings: Mapping[str, Any], options: Mapping[str, Any], check: bool = True
) -> Job:
    """Check plain config values, or raise UsageError. Nothing is written.

    Without `check`, the tasks' own checks are left out, which may look at the disk.
    """
    plugin = load_plugin(task)
    options = dict(options)
    of_members = _take_members_options(options) if plugin.task.members else {}
    common = schema.build(Settings, settings)
    if common.replay is not None:  # The script may change its folder, and `latest` may move on.
        common.replay = os.path.realpath(os.path.expanduser(common.replay))
    job = Job(plugin, common, schema.build(plugin.task.options, options, "task."))
    if plugin.task.members:
        job.members = _plan_members(job, plugin.task.members(job.options, common), of_members)
    if check:
        _check(job)
        _check_replay(job)
    return job


def _take_members_options(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Remove `{"grad_probe": {"bounds": ...}}` and `{"grad_probe.bounds": ...}`, and join them."""
    taken: dict[str, dict[str, Any]] = {}
    for key in list(options):
        name, dot, option = str(key).partition(".")
        if dot:
            taken.setdefault(name, {})[option] = options.pop(key)
        elif isinstance(options[key], Mapping):
            taken.setdefault(name, {}).update(options.pop(key))
        elif name in task_names():
            raise UsageError(f"task.{name} needs an option's name, as in task.{name}.OPTION=VALUE.")
    return taken


def _plan_members(
    job: Job, steps: Mapping[str, list[Any]], options: dict[str, dict[str, Any]]
) -> dict[str, Job]:
    members = {name: _plan_member(job, name, steps[name], options.get(name, {})) for name in steps}
    for name in options.keys() - members.keys():
        raise UsageError(
            f"task.{name}: {name} is not a member of this {job.plugin.task.name}. "
            f"{schema.suggestion(name, members)}"
        )
    return members


def _plan_member(job: Job, name: str, steps: list[Any], options: dict[str, Any]) -> Job:
    plugin = load_plugin(name)
    if not plugin.task.needs_entrypoint:
        raise UsageError(
            f"{name} watches no script, so it cannot be a member. Run it by itself: task={name}."
        )
    if plugin.task.members:
        raise UsageError(f"{name} runs other tasks, so it cannot be a member. List those instead.")
    if "steps" in options and "steps" not in schema.defaults(plugin.task.options):
        steps = schema.as_list(options.pop("steps")) or job.settings.steps
        Ranges(f"task.{name}.steps", steps)
    built: Any = schema.build(plugin.task.options, options, f"task.{name}.")
    return Job(plugin, replace(job.settings, steps=steps), built)


def _check(job: Job) -> None:
    task = job.plugin.task
    if len(job.settings.scope) not in (0, 2) and not task.scope_lists:
        raise UsageError(
            f"scope takes two record names, not {len(job.settings.scope)}. "
            "Write 'scope=[first,last]', or use include for a pattern."
        )
    if task.check is not None:
        task.check(job.options, job.settings)
    for member in job.members.values():
        _check(member)


def _check_replay(job: Job) -> None:
    if job.settings.replay is None:
        return
    if not job.plugin.task.needs_entrypoint:
        raise UsageError(f"{job.plugin.task.name} watches no script, so it cannot replay a step.")
    for capsule in capsules.find(job.settings.replay):
        capsules.verify(capsule)


def create_folder(job: Job, command: Sequence[str]) -> Path:
    """Allocate the job's version, and write what is known before it runs."""
    folder = folders.allocate(job.parent_folder)
    describe_job(job, folder, command)
    return folder


def describe_job(job: Job, folder: Path, command: Sequence[str]) -> None:
    """Write the config and the environment into a new folder, which is removed if that fails."""
    command = without_secrets(command)
    task = {"name": job.plugin.task.name, **job.task_values()}
    resolved = schema.escaped({"task": task, **vars(_stored_settings(job))})
    try:
        files.write_text(folder / files.CONFIG, OmegaConf.to_yaml(resolved))
        environment = describe_environment(job.settings, command)
        files.write_json(folder / files.ENVIRONMENT, environment, indent=2)
        _store(job, folder, command)
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise folders.unwritable(folder.parent, error) from None


def _store(job: Job, folder: Path, command: Sequence[str], is_member: bool = False) -> None:
    for name, member in job.members.items():
        (folder / name).mkdir()
        _store(member, folder / name, command, is_member=True)
    stored = {
        "format": files.FORMAT,
        "task": job.plugin.task.name,
        "settings": _stored_settings(job),
        "options": job.task_values(),
        "command": command,
        "members": list(job.members),
        "is_member": is_member,
    }
    files.write_json(folder / files.JOB, stored, indent=2)


def _stored_settings(job: Job) -> Settings:
    return replace(job.settings, args=without_secrets(job.settings.args))


def stored_job(run: Run) -> Job:
    """Rebuild a stored run's job. Options that this version of the task lacks are ignored."""
    plugin = load_plugin(run.task)
    known = schema.known_fields(plugin.task.options, run.options)
    members = {name: stored_job(member) for name, member in run.members.items()}
    return Job(plugin, run.settings, schema.build(plugin.task.options, known, "task."), members)
