"""Run by path in the user's process, as `call.py TARGET FUNCTION [ARGS]`, to call a function."""

import functools
import importlib
import importlib.util
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType


def main() -> None:
    target, function, *arguments = sys.argv[1:]
    is_script = os.path.isabs(target)
    sys.argv = [target, *arguments]
    # Python put this file's folder on sys.path. Replace it with what `python script.py` or
    # `python -m module` would have put there.
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(os.path.realpath(__file__))]
    sys.path.insert(0, os.path.dirname(target) if is_script else os.getcwd())
    module = _import_script(target) if is_script else importlib.import_module(target)
    sys.argv[0] = module.__file__ or target
    result = functools.reduce(getattr, function.split("."), module)()  # type: ignore[operator]
    # An int is an exit code, as for a console script. A returned loss or model is not.
    sys.exit(result if type(result) is int else 0)


def _import_script(path: str) -> ModuleType:
    # The script is imported under its own name, so that `if __name__ == "__main__"` is skipped and
    # spawned workers can import it. If it uses Hydra, the variable makes Hydra still look for its
    # configs beside its file, and not in a package.
    os.environ.setdefault("HYDRA_MAIN_MODULE", "__main__")
    name = os.path.splitext(os.path.basename(path))[0]
    loader = SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    loader.exec_module(module)
    return module


if __name__ == "__main__":
    main()
