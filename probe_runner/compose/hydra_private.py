"""Every use of Hydra's private API. Check this file when moving to a new version of Hydra.

Hydra's public `main` and `compose` cannot read presets with our own reader, or check every job of
a sweep before the first one starts. So the config loader and the launcher are driven directly.
"""

import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigSource
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig


def make_loader(sources: Iterable[type[ConfigSource]], paths: Mapping[str, str]) -> ConfigLoader:
    """A loader that searches `paths`, in their order, before Hydra's own configs.

    `paths` maps a provider's name to a URL, whose scheme is that of one of `sources`.
    """
    search_path = create_config_search_path(None)
    for source in sources:
        SourcesRegistry.instance().register(source)
    for provider, url in reversed(list(paths.items())):
        search_path.prepend(provider, url)
    return ConfigLoaderImpl(search_path)


def group_exists(loader: ConfigLoader, name: str) -> bool:
    assert isinstance(loader, ConfigLoaderImpl)
    return loader.repository.group_exists(name)


def read_header(text: str) -> dict[str, str | None]:
    """The `# @key value` lines at the top of a config. `package` is None if it is not set."""
    return ConfigSource._get_header_dict(text)


def make_launcher(
    loader: ConfigLoader, config: DictConfig, run_one: Callable[[DictConfig], None]
) -> Launcher:
    """The launcher that `config` chooses. It calls `run_one` for each job."""
    context = HydraContext(loader, Callbacks(config))
    return Plugins.instance().instantiate_launcher(context, run_one, config)


def submitit_jobs(error: BaseException) -> list[Any]:
    """The jobs that Hydra's submitit launcher had submitted when it raised `error`.

    That launcher raises as soon as one job dies, while the others still run. It holds them only in
    a local variable, so they are taken from the traceback. Other launchers give an empty list.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals["__name__"].endswith(".submitit_launcher") and "jobs" in frame.f_locals:
            return frame.f_locals["jobs"]
    return []
