"""Python imports this at start-up. It attaches the probe once the script has imported torch.

Nothing heavy loads before that, so environment variables that the script sets ahead of
`import torch` still take effect.
"""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_IMPORT_SYSTEM = ("importlib", "_frozen_importlib")
_PYTEST_PLUGIN = "probe_runner.attach.pytest_plugin"


class _Lender:
    """Finds the probe and its libraries in its own environment, when this Python lacks them.

    It is the last finder, and serves only the probe, so the script can import nothing new. The
    exception is numpy: the probe needs torch to have found it.
    """

    def __init__(self, folders: list[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if path is None and (name in ("probe_runner", "numpy") or self._is_asked_by_probe()):
            return importlib.machinery.PathFinder.find_spec(name, self._folders)
        return None

    def find_distributions(self, context: Any) -> Any:
        from importlib import metadata

        if not self._is_asked_by_probe():
            return ()
        own = metadata.DistributionFinder.Context(name=context.name, path=self._folders)
        return metadata.MetadataPathFinder.find_distributions(own)

    def _is_asked_by_probe(self) -> bool:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_IMPORT_SYSTEM):
            frame = frame.f_back
        asker = frame.f_globals.get("__name__", "").partition(".")[0]
        origin = getattr(sys.modules.get(asker), "__file__", None) or ""
        return os.path.dirname(os.path.dirname(origin)) in self._folders


def _lend_probe() -> None:
    # Compiled libraries work only in the version of Python that they were built for.
    tag, *folders = os.environ.get("PYTHON_PROBE_HOME", "").split(os.pathsep)
    if tag == sys.implementation.cache_tag and importlib.util.find_spec("probe_runner") is None:
        sys.meta_path.append(_Lender(folders))


def _attach() -> None:
    try:
        from probe_runner.attach.child import attach
    except Exception as error:
        _say_not_attached(error)
    else:
        attach()


def _say_not_attached(error: Exception) -> None:
    message = (
        f"The probe could not attach to {sys.executable}: {error}. "
        "Install probe-runner for that Python."
    )
    print(f"probe-runner: {message}", file=sys.stderr)
    path = os.path.join(os.environ["PYTHON_PROBE_RUN"], "not-attached.txt")
    with contextlib.suppress(OSError), open(path, "w", errors="backslashreplace") as file:
        file.write(message)


def _add_pytest_plugin() -> None:
    plugins = os.environ.get("PYTEST_PLUGINS", "").split(",")
    if _PYTEST_PLUGIN not in plugins and importlib.util.find_spec("probe_runner") is not None:
        os.environ["PYTEST_PLUGINS"] = ",".join(filter(None, [*plugins, _PYTEST_PLUGIN]))


def _execute(spec: ModuleSpec | None) -> ModuleType | None:
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start() -> None:
    path = os.path.join(_HERE, os.pardir, os.pardir, "capture", "import_hook.py")
    hook = _execute(importlib.util.spec_from_file_location("probe_runner_import_hook", path))
    if hook is not None and "PYTHON_PROBE_RUN" in os.environ:
        _lend_probe()
        hook.AfterImport("torch", _attach).install()
        hook.AfterImport("_pytest", _add_pytest_plugin).install()
    # This file shadows the environment's own sitecustomize, which must still run.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    shadowed = _execute(importlib.machinery.PathFinder.find_spec("sitecustomize"))
    if shadowed is not None:
        sys.modules["sitecustomize"] = shadowed


if __name__ == "sitecustomize":
    _start()
