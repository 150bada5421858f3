"""The `task.*` keys of train_check."""

import math
from dataclasses import dataclass

from probe_runner.plugin import UsageError


@dataclass
class Options:
    experiment_budget_mb: float = 1024

    def __post_init__(self) -> None:
        if not 0 <= self.experiment_budget_mb < math.inf:
            raise UsageError(
                f"task.experiment_budget_mb: {self.experiment_budget_mb} is not a size. "
                "Give a number of megabytes, or 0 to leave the experiments out."
            )
