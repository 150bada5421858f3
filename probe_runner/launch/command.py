"""Turns an entrypoint, or the words after `--`, into a command. It imports none of that code."""

import importlib.util
import itertools
import os
import re
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from probe_runner.config.secrets import refuse_hidden
from probe_runner.config.settings import Settings
from probe_runner.errors import UsageError

_CALLER = str(Path(__file__).with_name("call.py"))
_DOTTED = r"[^\W\d][\w-]*(?:\.[\w-]+)*"
_PYTHON = r"python[0-9.]*"
_RANK_STARTERS = (
    "torchrun",
    "accelerate",
    "deepspeed",
    "torch.distributed.run",
    "torch.distributed.launch",
)
_FORMS = "script.py, package.module, package.module:function or script.py:function"


def build_command(settings: Settings, literal: Sequence[str]) -> list[str]:
    if settings.entrypoint is not None and literal:
        raise UsageError("Both entrypoint= and -- name what to run. Leave one out.")
    first, *rest = [*(literal or [settings.entrypoint or ""]), *settings.args]
    if any("\0" in word for word in (first, *rest)):
        raise UsageError("entrypoint or args holds a NUL character, which no command can take.")
    refuse_hidden([first, *rest])
    if literal and (program := _program(first)):
        _check_command(program, rest, settings.nproc)
        command = [program, *rest]
    else:
        command = [sys.executable, *_python_words(first), *rest]
    return command if settings.nproc == 1 else _with_ranks(command, settings.nproc)


def search_path() -> str:
    """PATH with this Python's own programs on it, whether or not its environment is activated."""
    own, path = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)
    return path if own in path.split(os.pathsep) else own + os.pathsep + path


def starts_ranks(command: Sequence[str]) -> bool:
    """Whether the command is torchrun or the like, perhaps behind `env` or `python -m`."""
    before_script = itertools.takewhile(lambda word: not word.endswith(".py"), command)
    return any(os.path.basename(word) in _RANK_STARTERS for word in before_script)


def is_program(word: str) -> bool:
    return _program(word) is not None


def _with_ranks(command: list[str], nproc: int) -> list[str]:
    # --standalone picks a free port, so that jobs can run side by side. The `--` keeps torchrun
    # from reading the script's flags as its own.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    flags = ["--local-addr=127.0.0.1", f"--nproc-per-node={nproc}", "--no-python", "--"]
    return [*torchrun, *flags, *command]


def _program(word: str) -> str | None:
    """The executable that a command's first word names, unless it names Python code."""
    if os.path.isfile(word if word.endswith(".py") else f"{word}.py"):
        return None
    if word in ("python", "python3"):
        return sys.executable
    return shutil.which(word, path=os.path.dirname(sys.executable)) or shutil.which(word)


def _python_words(entrypoint: str) -> list[str]:
    target, function = os.path.expanduser(entrypoint), None
    if not os.path.isfile(target) and (match := re.fullmatch(rf"(.+):({_DOTTED})", target)):
        target, function = match.groups()
    if target.endswith((".sh", ".ipynb")) and os.path.isfile(target):
        raise UsageError(f"{target} is not Python. Put the command that runs it after --.")
    if target.endswith(".py") or os.sep in target or os.path.isfile(target):
        source = _script(target)
        words = [os.path.join(os.curdir, target) if target.startswith("-") else target]
    else:
        source = _module(target, runnable=function is None).origin or ""
        words = ["-m", target]
    if function is None:
        return words
    _check_function(source, function)
    return [_CALLER, source if len(words) == 1 else target, function]


def _script(path: str) -> str:
    if not os.path.exists(path):
        raise UsageError(f"The script {path} does not exist (looked from {os.getcwd()}).")
    if os.path.isdir(path) and not os.path.isfile(os.path.join(path, "__main__.py")):
        raise UsageError(f"{path} is a folder. Name a script in it.")
    if not os.access(path, os.R_OK):
        raise UsageError(f"The script {path} cannot be read. Check its permissions.")
    return os.path.abspath(path)


def _module(name: str, runnable: bool = True) -> ModuleSpec:
    spec = _find(name) if re.fullmatch(_DOTTED, name) else None
    if spec is None:
        raise UsageError(
            f"{name!r} is no script, importable module or command. An entrypoint is {_FORMS}; "
            "its arguments are separate words after --, or go in args."
        )
    if runnable and spec.submodule_search_locations and not _find(f"{name}.__main__"):
        raise UsageError(f"{name} is a package without __main__.py. Name a module in it.")
    return spec


def _find(name: str) -> ModuleSpec | None:
    # importlib.util.find_spec would import a dotted name's parent packages, and perhaps torch.
    top, *parts = name.split(".")
    spec = PathFinder.find_spec(top, [os.getcwd()])
    if spec is None or spec.origin is None:
        spec = importlib.util.find_spec(top) or spec
    for part in parts:
        if spec is not None:
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return spec


def _check_function(source: str, function: str) -> None:
    if not source.endswith(".py"):
        return
    name = function.split(".")[0]
    text = Path(source).read_text(encoding="utf-8", errors="replace")
    if not re.search(rf"\b{re.escape(name)}\b|import \*|__getattr__", text):
        raise UsageError(f"{source} has no function {name}.")


def _check_command(program: str, words: list[str], nproc: int) -> None:
    """Refuse a missing script or module, if the program is Python, torchrun or the like."""
    name = os.path.basename(program)
    if nproc > 1 and starts_ranks([program, *words]):
        raise UsageError(f"nproc={nproc} starts torchrun, but {name} starts ranks too. Keep one.")
    if name not in _RANK_STARTERS and not re.fullmatch(_PYTHON, name):
        return
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word == "-m" and program == sys.executable:
            _module(following)
        if word in ("-", "--module", "--no-python", "--no_python") or re.match(r"-\w*[cm]", word):
            return
        if word.endswith(".py") and not word.startswith("-"):
            _script(word)
        if (
            not word.startswith("-")
            and os.path.exists(word)
            and not word.endswith((".yaml", ".json"))
        ):
            return
