"""Where Hydra finds configs: the user's folder, ours, and the installed tasks."""

from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from probe_runner.compose import hydra_private, presets
from probe_runner.config import schema
from probe_runner.errors import UsageError
from probe_runner.job.hooks import load_plugin, task_names

PRIMARY = "probe_runner"
GROUPS = ("task", "cluster")
SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")


def bundled_folder() -> Path:
    """`conf/` is inside the package when installed, and beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


class TaskSource(ConfigSource):
    """Offers each installed task as a `task=` choice, and imports only the one that is chosen."""

    @staticmethod
    def scheme() -> str:
        return "tasks"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path == "task"

    def is_config(self, config_path: str) -> bool:
        return _installed_task(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return task_names() if config_path == "task" and results_filter != ObjectType.GROUP else []

    def load_config(self, config_path: str) -> ConfigResult:
        values = OmegaConf.create(_task_defaults(config_path))
        return ConfigResult(self.provider, self.full_path(), values, {"package": None})


class FolderSource(ConfigSource):
    """A folder of YAML files, read by `presets` in place of Hydra's own reader."""

    @staticmethod
    def scheme() -> str:
        return "folder"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = list(Path(self.path, config_path).iterdir())
        groups = [entry.name for entry in entries if entry.is_dir()]
        configs = [entry.stem for entry in entries if entry.suffix in SUFFIXES]
        kinds = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups + configs}
        return sorted(set(kinds[results_filter]))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        text = presets.read_text(path)
        header = hydra_private.read_header(text)
        group = config_path.rpartition("/")[0]
        if header["package"] is None and group.split("/")[0] not in ("", "task", "hydra"):
            # Hydra would put the file's keys under its folder's name, which is no key of ours.
            header["package"] = "_global_"
        package = (header["package"] or group.replace("/", ".")).removeprefix("_global_")
        values = presets.parse(path, text, package)
        if not package and path != bundled_folder() / f"{PRIMARY}.yaml":
            values = _with_choices(path, values)
        if _installed_task(config_path):
            values = {**_task_defaults(config_path), **values}
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), header)

    def _file(self, config_path: str) -> Path:
        paths = [Path(self.path, _stem(config_path) + suffix) for suffix in SUFFIXES]
        return next(filter(Path.is_file, paths), paths[0])


def _stem(config_path: str) -> str:
    return config_path.removesuffix(".yaml").removesuffix(".yml")


def _installed_task(config_path: str) -> str | None:
    group, _, name = _stem(config_path).partition("/")
    return name if group == "task" and name in task_names() else None


def _task_defaults(config_path: str) -> dict[str, Any]:
    task = load_plugin(_stem(config_path).partition("/")[2]).task
    return {"name": task.name, **schema.defaults(task.options)}


def _with_choices(path: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a file's choice of task or cluster as the `override /task: x` that Hydra needs.

    A file may say `task: x`, `task: {name: x}` as a job's config.yaml does, or `- task: x` in
    its `defaults`.
    """
    listed = values.pop("defaults", None) or []
    if not isinstance(listed, list):
        raise UsageError(f"{path}: defaults must be a list, with a dash before each item.")
    choices = {group: values.pop(group) for group in GROUPS if isinstance(values.get(group), str)}
    if isinstance(values.get("task"), dict) and "name" in values["task"]:
        choices["task"] = values["task"].pop("name")
    for key in [key for key in values if str(key).startswith("task.")]:
        values.setdefault("task", {})[key.removeprefix("task.")] = values.pop(key)
    included, overridden = [], []
    for item in listed:
        key = str(next(iter(item), "") if isinstance(item, dict) else item)
        group = key.removeprefix("override ").lstrip("/")
        if group in GROUPS and isinstance(item, dict):
            choices.setdefault(group, item[key])
        elif key.startswith("override "):
            overridden.append({f"override /{group}": item[key]})
        elif group != PRIMARY:  # The primary config is always loaded, before the user's file.
            included.append(item)
    if "_self_" not in included:
        included.append("_self_")
    overridden += [{f"override /{group}": choice} for group, choice in choices.items()]
    return {"defaults": included + overridden, **values}
