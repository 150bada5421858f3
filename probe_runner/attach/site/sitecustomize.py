"""Python imports this at start-up. It attaches the probe once the script has imported torch.

Nothing heavy loads before that, so environment variables that the script sets ahead of
`import torch` still take effect.
"""

import importlib.machinery
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _attach() -> None:
    try:
        from probe_runner.attach.child import attach
    except ImportError as error:
        print(
            f"probe_runner cannot attach to {sys.executable}: {error}. Install it for that Python.",
            file=sys.stderr,
        )
    else:
        attach()


def _execute(spec: ModuleSpec | None) -> ModuleType | None:
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start() -> None:
    path = os.path.join(_HERE, os.pardir, os.pardir, "capture", "import_hook.py")
    hook = _execute(importlib.util.spec_from_file_location("probe_runner_import_hook", path))
    if hook is not None and "PROBE_RUNNER_RUN" in os.environ:
        hook.AfterImport("torch", _attach).install()
    # This file shadows the environment's own sitecustomize, which must still run.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    shadowed = _execute(importlib.machinery.PathFinder.find_spec("sitecustomize"))
    if shadowed is not None:
        sys.modules["sitecustomize"] = shadowed


if __name__ == "sitecustomize":
    _start()
