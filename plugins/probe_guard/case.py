"""What is known of a suspicious step before it is replayed."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from probe_guard.scan import is_bad, same_bits, values_of
from probe_guard.suspects import Suspect
from probe_runner.observing import Outcome, Tape, unobserved, weights_of

# A scale this much lower cures any overflow, so what is still bad then is a real fault.
LOWER_SCALE = 2.0**-30


class PastUpdate(NamedTuple):
    stack: Sequence[Any]
    step: int
    gradient_norms: Mapping[Hashable, float]


@dataclass
class Case:
    """A suspicious step. `stack` is where the script was at the check.

    skips        how many steps in a row a GradScaler has skipped, if that is the suspicion
    together     whether every rank replays now
    elsewhere    whether any rank that shares the weights has a suspicion
    has_masters  whether a trainer such as DeepSpeed owns the backward and the weights
    write        the taped call with which the script is about to write to a weight
    """

    suspects: list[Suspect]
    tape: Tape
    step: int
    losses: Sequence[torch.Tensor] = ()
    stack: Sequence[Any] = ()
    weights: list[torch.Tensor] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    past_update: PastUpdate | None = None
    crash: BaseException | None = None
    skips: int = 0
    together: bool = False
    elsewhere: bool = False
    has_masters: bool = False
    write: Any = None

    def first(self, *roles: str) -> Suspect | None:
        return next((s for role in roles for s in self.suspects if s.role == role), None)

    def optimizer_of(self, weight: torch.Tensor) -> Optimizer | None:
        for optimizer in self.optimizers:
            if any(each is weight for each in weights_of(optimizer)):
                return optimizer
        return None

    @property
    def scale(self) -> float:
        return LOWER_SCALE if self.skips and not self.first("loss") else 1

    def is_bad_in(self, outcome: Outcome) -> bool:
        """Whether a replay's numbers are bad where the step's were."""
        gradients = [outcome.gradients.get(id(each.tensor)) for each in self.suspects]
        buffers = [outcome.buffers.get(each.key) for each in self.suspects]
        outputs = outcome.outputs if self.first("output") else []
        numbers = outcome.numbers if self.first("number") else []
        has_bad_number = not all(map(math.isfinite, numbers))
        return has_bad_number or is_bad([*outcome.losses, *gradients, *buffers, *outputs])

    def has_the_loss_of(self, outcome: Outcome) -> bool:
        return same_bits(self.losses, losses_of(outcome.losses))


def losses_of(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    """One number for each tensor that a backward starts from."""
    with unobserved():
        return [each.sum() for each in map(values_of, roots) if each is not None]
