"""The keys that every task shares, with their defaults and checks."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from probe_runner.config.ignore import IgnoreEntry
from probe_runner.config.patterns import Ranges
from probe_runner.config.schema import one_of
from probe_runner.errors import UsageError

SEVERITIES = ("critical", "high", "medium", "info")
LEVELS = ("L0", "L1", "L2", "mix")

_MODULE_NAME = r"Module\..+\.(forward|backward)\.\d+"
_API_NAME = r"(Torch|Tensor|Functional|Distributed|Autograd|Triton)\.[^.]+\.\d+\.(forward|backward)"
_RECORD_NAMES = {
    "L0": (_MODULE_NAME, "Module.fc1.Linear.forward.0"),
    "L1": (_API_NAME, "Functional.linear.0.forward"),
    "L2": (r"(Aten|Triton)\.[^.]+\.\d+\.(forward|backward)", "Aten.addmm.0.forward"),
    "mix": (f"{_MODULE_NAME}|{_API_NAME}", "Module.fc1.Linear.forward.0"),
}


@dataclass
class Settings:
    """The keys that every task shares. An empty list leaves a filter off."""

    level: str = "L1"
    entrypoint: str | None = None
    args: list[str] = field(default_factory=list)
    steps: list[Any] = field(default_factory=list)
    ranks: list[Any] = field(default_factory=list)
    step_on: str = "auto"
    scope: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    seed: int | None = None
    deterministic: bool = False
    compile: str = "eager"
    stack_depth: int = 8
    nproc: int = 1
    output_dir: str = "outputs"
    fail_on: str = "high"
    ignore: list[str] = field(default_factory=list)
    first_step: Any = 0
    disk_budget_mb: float = 5000.0
    replay: str | None = None

    def __post_init__(self) -> None:
        self.level = one_of("level", self.level, LEVELS)
        self.step_on = one_of("step_on", self.step_on, ("auto", "forward", "manual"))
        self.compile = one_of("compile", self.compile, ("eager", "keep"))
        self.fail_on = one_of("fail_on", self.fail_on, (*SEVERITIES, "never"))
        Ranges("steps", self.steps)
        Ranges("ranks", self.ranks)
        for entry in self.ignore:
            IgnoreEntry.parse(entry)
        self.first_step = _first_step(self.first_step)
        self._check_numbers()
        self._check_names()

    def nth_steps(self, indices: Iterable[int]) -> list[int]:
        """Among the chosen steps, those at these places, counting from 0."""
        chosen = map(Ranges("steps", self.steps).nth, indices)
        return [step for step in chosen if step is not None]

    @property
    def last_step(self) -> int | None:
        """The highest of the chosen steps. None if every step is chosen."""
        return max((high for _, high in Ranges("steps", self.steps).spans), default=None)

    def _check_numbers(self) -> None:
        if self.seed is not None and not 0 <= self.seed < 2**32:
            raise UsageError(f"seed: {self.seed} is out of range. Use 0 to {2**32 - 1}.")
        if self.stack_depth < 0:
            raise UsageError(f"stack_depth: {self.stack_depth} is negative. Use 0 or more.")
        if not 0 < self.disk_budget_mb < 1e15:
            raise UsageError(f"disk_budget_mb: {self.disk_budget_mb} is not between 0 and 1e15.")
        if self.nproc < 1:
            raise UsageError(f"nproc: {self.nproc} starts no rank. Use 1 or more.")

    def _check_names(self) -> None:
        if not self.output_dir:
            raise UsageError("output_dir is empty. Name a folder, such as output_dir=outputs.")
        if "" in self.include or "" in self.exclude:
            raise UsageError("include or exclude holds an empty pattern. Remove it, or use '*'.")
        shape, example = _RECORD_NAMES[self.level]
        for name in self.scope:
            if not re.fullmatch(shape, name):
                raise UsageError(
                    f"scope: {name!r} is not a record name of level {self.level}. "
                    f"Those look like {example}."
                )


def _first_step(value: Any) -> int | str:
    text = str(0 if value is None else value).strip().lower()
    if text != "auto" and not re.fullmatch(r"[0-9]{1,18}", text):
        raise UsageError(f"first_step: {value!r} is no step. Use a number from 0, or auto.")
    return text if text == "auto" else int(text)
