"""The `task.*` keys of guard."""

from dataclasses import dataclass

from probe_runner.plugin import UsageError

TRACER = "overflow_check"


@dataclass
class Options:
    stop: bool = True
    capsule_budget_mb: float = 4096
    spike_factor: float = 10
    capsule_on_spike: bool = False
    verify_replay: bool = False

    def __post_init__(self) -> None:
        if not self.capsule_budget_mb >= 0:
            raise UsageError("task.capsule_budget_mb must be 0 or more. 0 saves no capsule.")
        if not self.spike_factor > 1:
            raise UsageError(
                f"task.spike_factor: {self.spike_factor} is not above 1. "
                "Use a ratio such as 10, or inf for no spikes."
            )
