"""Has Hydra compose overrides and presets into checked requests, and rewords Hydra's errors."""

import contextlib
import os
import re
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from probe_runner.compose import hydra_private
from probe_runner.compose.keys import checked_values, common_defaults, split_config
from probe_runner.compose.overrides import with_quotes
from probe_runner.compose.search_path import (
    GROUPS,
    PRIMARY,
    SUFFIXES,
    FolderSource,
    TaskSource,
    bundled_folder,
)
from probe_runner.config import schema
from probe_runner.errors import UsageError
from probe_runner.launch.request import Request, make_request

MAX_RESOLVE_SECONDS = 1

_LAYERED = "probe_runner_with_preset"
_EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}


class Composer:
    """Composes the jobs of one command line.

    `literal` holds the words after `--`. `config` is the command line's own config, in which the
    swept keys are left at their defaults.
    """

    def __init__(
        self,
        overrides: Sequence[str],
        literal: Sequence[str],
        config_dir: str | None,
        config_name: str | None,
        multirun: bool,
    ) -> None:
        self.literal = literal
        folder, preset = _preset_location(config_dir, config_name)
        self.loader = _loader(folder)
        self._name = _primary(preset)
        with self.refusing():
            self.overrides = self.parse(overrides)
        fixed = [each for each in self.overrides if not each.is_sweep_override()]
        self.config = self.compose([str(each.input_line) for each in fixed])
        self.is_sweep = multirun or _asks_for_launcher(self.config.hydra)
        self._check_swept()

    def parse(self, words: Sequence[str]) -> list[Override]:
        parser = OverridesParser.create(self.loader)
        return parser.parse_overrides([with_quotes(self._prefixed(word)) for word in words])

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        with self.refusing():
            return self.loader.load_configuration(self._name, list(overrides), RunMode.RUN)

    def request(self, composed: DictConfig) -> Request:
        return make_request(*split_config(self._values(composed)), self.literal)

    def shown(self, part: str) -> str:
        """The YAML that `--cfg` prints."""
        if any(each.is_sweep_override() for each in self.overrides):
            raise UsageError("--cfg shows one job. Give each key one value.")
        hydra = OmegaConf.to_yaml({"hydra": OmegaConf.to_container(self.config.hydra)})
        if part == "hydra":
            return hydra
        job = OmegaConf.to_yaml(schema.escaped(checked_values(self._values(self.config))))
        return job if part == "job" else hydra + job

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Turn an error of Hydra or OmegaConf into a one-line UsageError."""
        try:
            yield
        except UsageError:
            raise
        except MissingConfigException as error:
            raise UsageError(self._not_found(str(error.missing_cfg_file))) from None
        except OverrideParseException as error:
            raise UsageError(_unreadable(error)) from None
        except RecursionError:
            raise UsageError("A config includes or refers to itself. Break the circle.") from None
        except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
            raise UsageError(_reason(error)) from None

    def _prefixed(self, word: str) -> str:
        """Add or drop Hydra's `+`, so that an unknown key gets our message and not Hydra's."""
        prefixed_key, equals, value = word.partition("=")
        key = prefixed_key.lstrip("+")
        if key in GROUPS:
            return f"{key}={value}"
        if not equals or key.startswith(("hydra", "~")) or "/" in key or "@" in key:
            return word
        if hydra_private.group_exists(self.loader, key) and self.loader.get_group_options(key):
            return word
        return f"++{key}={value}"

    def _values(self, composed: DictConfig) -> dict[str, Any]:
        with self.refusing(), _time_limit():
            job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
            return OmegaConf.to_container(job, resolve=True)  # type: ignore[return-value]

    def _check_swept(self) -> None:
        for override in filter(Override.is_sweep_override, self.overrides):
            key = override.key_or_group
            if override.is_hydra_override() or key == "cluster":
                raise UsageError(f"{key} cannot be swept: a sweep has one launcher.")
            if not self.is_sweep:
                raise UsageError(
                    f"{key} has several values. Add -m to sweep over them, write '{key}=[a,b]' "
                    f"for a list, or \"{key}='a,b'\" for text with a comma."
                )

    def _not_found(self, path: str) -> str:
        group, _, name = path.rpartition("/")
        if group == "hydra/launcher" and name in _EXTRAS:
            return f"The {name} launcher is missing: pip install 'probe-runner[{_EXTRAS[name]}]'"
        options = set(self.loader.get_group_options(group)) - {_LAYERED, "common_keys", PRIMARY}
        known = sorted(option for option in options if not option.startswith("_"))
        if not group:
            return f"There is no config {name!r} in --config-dir. {schema.suggestion(name, known)}"
        return f"{group}: {name!r} is not known. {schema.suggestion(name, known)}"


def _preset_location(
    config_dir: str | None, config_name: str | None
) -> tuple[Path | None, str | None]:
    folder = None if config_dir is None else Path(config_dir).expanduser().absolute()
    if folder is not None and not os.path.isdir(folder):
        raise UsageError(f"--config-dir: {config_dir} is not a folder.")
    if config_name is None:
        return folder, None
    file = (folder or Path.cwd()) / Path(config_name).expanduser()
    name = file.stem if file.suffix in SUFFIXES else file.name
    return file.parent, name


def _loader(folder: Path | None) -> ConfigLoader:
    version.setbase("1.3")
    setup_globals()
    paths = {"main": f"folder://{bundled_folder()}", "tasks": "tasks://"}
    if folder is not None:
        if FolderSource("", f"folder://{folder}").is_config(PRIMARY):
            raise UsageError(f"{folder / PRIMARY}.yaml has the primary config's name. Rename it.")
        # The user's folder is searched first, so their file wins over ours of the same name.
        paths = {"command-line": f"folder://{folder}", **paths}
    return hydra_private.make_loader([FolderSource, TaskSource], paths)


def _primary(preset: str | None) -> str:
    """A preset is laid over our primary config, so it needs only the keys that it changes."""
    store = ConfigStore.instance()
    store.store("common_keys", common_defaults())
    if preset in (None, PRIMARY):
        return PRIMARY
    store.store(_LAYERED, {"defaults": [PRIMARY, preset, "_self_"]})
    return _LAYERED


def _asks_for_launcher(hydra: DictConfig) -> bool:
    # Hydra would ignore a launcher without -m, and run a cluster's job on the login node.
    return hydra.mode == RunMode.MULTIRUN or hydra.runtime.choices["hydra/launcher"] != "basic"


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Limit CPU time, because `${...}` that refer to one another can grow exponentially."""

    def refuse(*_: object) -> None:
        raise UsageError(f"${{...}} took over the limit of {MAX_RESOLVE_SECONDS} s to resolve.")

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGVTALRM, refuse)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_RESOLVE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def _unreadable(error: OverrideParseException) -> str:
    word = error.override.lstrip("+")
    cause = str(error).splitlines()[0]
    return f"Cannot read {word} ({cause}). Write key=value, and quote text as \"key='my text'\"."


def _reason(error: BaseException) -> str:
    """Hydra's message and its causes, without the lines that describe OmegaConf's internals."""
    lines: list[str] = []
    cause: BaseException | None = error
    while cause is not None:
        lines += re.split(r"\n\s*(?:full_key|See http|Config search path)", str(cause))[0].split(
            "\n"
        )
        key = getattr(cause, "full_key", None)
        lines += [f"(at {key})"] if key else []
        cause = cause.__cause__
    text = " ".join(dict.fromkeys(line.strip() for line in lines if line.strip()))
    return text.replace("override ++", "override ")
