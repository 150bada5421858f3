"""The `task.*` keys of checkup, and the steps that each member watches."""

from dataclasses import dataclass, field
from typing import Any

from probe_runner.plugin import Settings, UsageError

DEFAULT_MEMBERS = ("overflow_check", "grad_probe", "free_benchmark", "train_check")

# A step costs these members several times its own time, so they check only a few. The later
# ones are for an op that turns unstable as training goes on.
SAMPLING_MEMBERS = ("free_benchmark",)
SAMPLED_STEPS = (0, 1, 2, 10, 100, 1_000, 10_000, 100_000)


@dataclass
class Options:
    tasks: list[str] = field(default_factory=lambda: list(DEFAULT_MEMBERS))

    def __post_init__(self) -> None:
        self.tasks = [name.strip() for name in self.tasks]
        if not self.tasks:
            example = ",".join(DEFAULT_MEMBERS)
            raise UsageError(f"task.tasks is empty. List some, as in 'task.tasks=[{example}]'.")
        for name in self.tasks:
            if self.tasks.count(name) > 1:
                raise UsageError(f"task.tasks lists {name} twice. List each task once.")


def members(options: Options, settings: Settings) -> dict[str, list[Any]]:
    sampled = settings.nth_steps(SAMPLED_STEPS)
    return {name: sampled if name in SAMPLING_MEMBERS else settings.steps for name in options.tasks}
