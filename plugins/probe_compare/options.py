"""The `task.*` keys of compare, and the checks that need no data."""

import math
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from probe_runner.plugin import Run, Settings, UsageError, load_run, one_of

NAMES = ("baseline", "candidate")
COMPARABLE_TASKS = ("tensor_check", "grad_probe")

_SAME_FOR_BOTH = ("output_dir", "fail_on", "ignore", "replay")


@dataclass
class Options:
    """Either `baseline` and `candidate` name two folders, or compare records a command itself.

    `vary` has the common keys in which the candidate's command differs. `rename` maps module paths
    of the baseline to those of the candidate.
    """

    baseline: str | None = None
    candidate: str | None = None
    vary: dict[str, Any] = field(default_factory=dict)
    noise: bool = True
    rename: dict[str, str] = field(default_factory=dict)
    exact: bool = False
    tolerance: float | None = None

    def __post_init__(self) -> None:
        self._check_sides()
        if self.tolerance is not None and not 0 < self.tolerance < math.inf:
            raise UsageError(
                f"task.tolerance: {self.tolerance} is no relative error. Use one like 1e-3."
            )
        if "" in self.rename:
            raise UsageError(
                "task.rename: a path to rename is empty. Write '+task.rename={old.path:new.path}'."
            )

    def _check_sides(self) -> None:
        if (self.baseline is None) != (self.candidate is None):
            key = "task.baseline" if self.baseline is None else "task.candidate"
            raise UsageError(f"{key} is required. Set it with {key}=...")
        if self.vary and self.baseline is not None:
            raise UsageError("task.vary is for a command, and two runs are named. Leave one out.")
        keys = [each.name for each in fields(Settings) if each.name not in _SAME_FOR_BOTH]
        self.vary = {one_of("task.vary", str(key), keys): each for key, each in self.vary.items()}
        args = self.vary.get("args", [])
        args = args if isinstance(args, list) else [args]
        if any(each is None or isinstance(each, dict | list) for each in args):
            raise UsageError("task.vary: args is a list of words, as in '{args:[--lr,0.1]}'.")
        if "args" in self.vary:
            self.vary["args"] = list(map(str, args))

    def renamed(self, path: str) -> str:
        """The candidate's spelling of a baseline's module path, or of a parameter's name."""
        if not self.rename:
            return path
        olds = "|".join(map(re.escape, sorted(self.rename, key=len, reverse=True)))
        new = re.sub(rf"(?<![^.])(?:{olds})(?![^.])", lambda old: self.rename[old[0]], path)
        return ".".join(segment for segment in new.split(".") if segment)


def check(options: Options, settings: Settings) -> None:
    if options.baseline is None:
        return
    sides = [locate(key, getattr(options, key)) for key in NAMES]
    tasks = {side.task if isinstance(side, Run) else "tensor_check" for side in sides}
    if len(tasks) > 1:
        raise UsageError(
            "One side holds tensors and the other grad_probe's gradients, so they have nothing "
            "in common. Record both with the same task."
        )
    if options.exact and not all(isinstance(side, Run) for side in sides):
        raise UsageError(
            "task.exact needs hashes, and an msprobe dump holds statistics alone. "
            "Record both sides with task=tensor_check, or leave task.exact out."
        )
    # `latest` moves on, and a report that is made again must compare the same two runs.
    folders = [side.path.resolve() if isinstance(side, Run) else side for side in sides]
    options.baseline, options.candidate = map(str, folders)


def locate(key: str, text: str) -> Run | Path:
    """A run of ours, or the folder of an msprobe dump."""
    if not text:
        raise UsageError(f"task.{key} is empty. Name a run, like outputs/tensor_check/v001.")
    folder = Path(os.path.expanduser(text))
    try:
        if msprobe_files(folder):
            return folder.resolve()
        run = load_run(text)
    except (UsageError, OSError) as error:
        raise UsageError(f"task.{key}: {error}") from None
    if run.task not in COMPARABLE_TASKS:
        raise UsageError(
            f"task.{key}: {text} is a run of {run.task}, which stores nothing to compare. "
            "Record both sides with task=tensor_check, or both with task=grad_probe."
        )
    if run.task == "tensor_check" and run.options.get("mode", "all") != "all":
        raise UsageError(
            f"task.{key}: {text} was recorded with task.mode={run.options['mode']}, which keeps "
            "only flagged tensors. Record it with task.mode=all."
        )
    return run


def msprobe_files(path: Path) -> list[Path]:
    """The dump.json files of a whole dump, or of one step or rank of it."""
    if path.name == "dump.json" and path.is_file():
        return [path]
    layouts = ("step*/*/dump.json", "rank*/dump.json", "proc*/dump.json", "dump.json")
    return next((found for layout in layouts if (found := sorted(path.glob(layout)))), [])
