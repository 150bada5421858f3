"""What one probed process says about itself."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ProcessState:
    """Rewritten at each step's end, so it still says `running` after a kill.

    `status` ends as `finished`, `stopped` (by the task), `raised`, `interrupted` or `probe_failed`,
    and with the key `replay` as `replayed` or `replay_failed`.
    `steps` is one more than the number of the last step that began.
    `seen` counts events of any step, and `observed` those that passed the filters.
    `unmatched` names the patterns that matched nothing here. One is reported only if it matched in
    no process. `findings` counts those in the findings file, and is None in runs of release 0.1.
    `first_step_bytes` is what the first recorded step took, scaled up to all the ranks.
    """

    rank: int = 0
    world_size: int = 1
    distributed: bool = False
    status: str = "running"
    error: str | None = None
    watches_calls: bool = False
    first_step: int = 0
    steps: int = 0
    observed_steps: int = 0
    modules_called: int = 0
    updates: int = 0
    backward_passes: int = 0
    findings: int | None = None
    first_step_bytes: int = 0
    seen: int = 0
    observed: int = 0
    notes: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    runtime: dict[str, Any] = field(default_factory=dict)
