"""How large an error rounding explains: as measured with noise, or else by the dtype."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median
from typing import NamedTuple

from probe_compare.options import Options
from probe_compare.outcome.gaps import Gap
from probe_compare.tensors.tolerance import NOISE_MARGIN, Rounding

# An error this many times what rounding has been seen to do is a fault, even with no call to blame.
LEAP = 10
# A gradient that is zero on paper is all rounding error. So each tensor's error is measured against
# at least this share of a typical tensor of its role.
SMALLEST_SHARE = 0.1
# Where updates differ by this factor, they do so for another reason than Adam's flipped signs.
FAR_OFF = 1.6
# Two optimizers that get identical gradients, such as a fused and a plain one, agree this closely.
UPDATE_ROUNDING = 1e-3
# A ReLU that rounds to the other side of zero drops a whole path of the gradient. In float32 that
# is so rare that noise may not show it, and it moves a gradient by up to this much.
FLIP = 0.02


class Limit(NamedTuple):
    """Below `low` the sides agree, and above `high` they differ.

    In between they differ only if a call is found that explains it.
    """

    low: float
    high: float


@dataclass
class Limits:
    """Give it each step's gaps in turn.

    eps          that of the coarsest dtype of both runs
    measured     whether the gaps' `noise` tells what rounding does
    earlier      the largest typical error of the outputs or gradients in the steps before
    identical    whether all weights and gradients have had the same bits so far
    noise_share  how much of this step's noise counts
    """

    options: Options
    eps: float
    measured: bool
    earlier: float = 0.0
    identical: bool = True
    noise_share: float = 1.0
    _alike: bool = True
    _may_flip: bool = False
    _gradient_error: float = 0.0
    _state_error: float = 0.0
    _first_noise: float = 0.0
    _typical_noise: dict[str, float] = field(default_factory=dict)
    _typical_rms: dict[str, float] = field(default_factory=dict)
    _noise_by_shape: dict[object, float] = field(default_factory=dict)

    @property
    def rounding(self) -> float:
        return Rounding.of(self.eps, self.options.tolerance).floor

    def begin_step(self, gaps: list[Gap], alike: bool) -> None:
        roles = by_role(gaps)
        self._typical_rms = {role: median(map(_rms, each)) for role, each in roles.items()}
        self._typical_noise = {role: typical(each, "noise") for role, each in roles.items()}
        self._noise_by_shape = defaultdict(float)
        for gap in roles["gradient"]:
            # A flipped tie hits one of several experts or layers, and noise may have hit another.
            shape = gap.value.shape
            self._noise_by_shape[shape] = max(self._noise_by_shape[shape], gap.noise * gap.size)
        self._alike = alike
        self._may_flip = not (alike and roles["output"] and not overall(roles["output"]))
        self._gradient_error = max(self._gradient_error, typical(_results(roles)), self.earlier)
        self.identical &= bool(roles["gradient"]) and not any(g.error for g in roles["gradient"])

    def end_step(self, gaps: list[Gap]) -> None:
        """What this step's errors were, the next step may inherit."""
        roles = by_role(gaps)
        flipped = [gap.error for gap in roles["gradient"] if self._has_flipped(gap)]
        self.measured &= not flipped  # The runs with noise had no such flip to grow from.
        self.earlier = self._gradient_error = max([self._gradient_error, *flipped])
        self._state_error = max((min(gap.error, gap.own) for gap in roles["state"]), default=0.0)
        # Training magnifies the noise from step to step. While the two sides stay much closer than
        # that, only a share of the noise counts, or it would hide a fault in a late step.
        if noise := typical(_results(roles), "noise"):
            self._first_noise = self._first_noise or noise
            self.noise_share = min(max(NOISE_MARGIN * self.earlier, self._first_noise) / noise, 1)

    def of(self, gap: Gap) -> Limit:
        if self.options.exact:
            return Limit(0, 0)
        if not gap.size:
            return Limit(0.5, 0.5)  # Both are zero, but for NaN or Inf.
        if gap.role == "update":
            return self._of_update(gap)
        low, high = self._by_noise(gap) if self.measured else self._by_dtype(gap)
        if gap.role == "state":
            return Limit(low, max(high, NOISE_MARGIN * gap.own))
        if gap.role == "output" and gap.decides:  # Evaluation reads the running statistics.
            return Limit(
                max(low, NOISE_MARGIN * self._state_error), max(high, LEAP * self._state_error)
            )
        return Limit(low, max(high, FLIP) if self._could_be_flip(gap) else high)

    def _by_noise(self, gap: Gap) -> Limit:
        noise = gap.noise
        if gap.role == "gradient":
            noise = self._noise_by_shape[gap.value.shape] / gap.size
        noise = max(noise, self._typical_noise[gap.role]) * self.noise_share
        floor = max(noise, max(self.eps, gap.eps) * self._stretch(gap))
        least = (self.options.tolerance or 0) * self._stretch(gap)
        return Limit(max(NOISE_MARGIN * floor, least), max(LEAP * floor, least))

    def _by_dtype(self, gap: Gap) -> Limit:
        low = Rounding.of(max(self.eps, gap.eps), self.options.tolerance).floor * self._stretch(gap)
        if gap.role == "state":
            # While both sides train to the same bits, a state has no error to inherit.
            inherited = max(NOISE_MARGIN * low, LEAP * self._gradient_error)
            return Limit(low, low if self.identical else inherited)
        # A steep softmax or a large mean magnifies rounding. Where single calls are compared too,
        # they show whether it did, and only a gross error is a fault without them.
        high = LEAP * low * (LEAP if self._alike else 1)
        return Limit(low, max(high, LEAP * LEAP * self.earlier * self._stretch(gap)))

    def _stretch(self, gap: Gap) -> float:
        if gap.role != "gradient":
            return 1.0
        return max(SMALLEST_SHARE * self._typical_rms[gap.role] / _rms(gap), 1)

    def _could_be_flip(self, gap: Gap) -> bool:
        """A flip changes a few of a gradient's terms, and leaves its norm nearly as it is."""
        keeps_norm = not gap.in_order or 2 * abs(gap.ratio - 1) < gap.error
        return gap.role == "gradient" and self._may_flip and keeps_norm

    def _has_flipped(self, gap: Gap) -> bool:
        if not gap.size or not self._could_be_flip(gap) or self.options.exact:
            return False
        return (
            (self._by_noise(gap).high if self.measured else self._by_dtype(gap).low)
            < gap.error
            <= FLIP
        )

    def _of_update(self, gap: Gap) -> Limit:
        if self.identical:
            floor = LEAP * gap.own + (self.options.tolerance or UPDATE_ROUNDING)
            return Limit(floor, floor)
        # Adam turns any error in a gradient near zero into a full step. An error e in the gradients
        # flips a share e of the signs, and so moves an update by about sqrt(e).
        flips = math.sqrt(max(self._gradient_error, self.eps))
        floor = LEAP * (gap.own + flips) + (self.options.tolerance or 0)
        return Limit(floor, floor)

    def common_factor(self, gaps: list[Gap]) -> float | None:
        """The factor by which these tensors are all larger in the candidate, if there is one."""
        if not (logs := self._log_ratios(gaps)):
            return None
        centre = median(logs)
        spread = sorted(abs(each - centre) for each in logs)[3 * len(logs) // 4]
        # A gradient's norm is exact, and an update's only an estimate.
        spread *= LEAP if gaps[0].role == "gradient" else 1
        limit = max(self.rounding, NOISE_MARGIN * max(self._chance(gaps), spread))
        return math.exp(centre) if abs(centre) > limit else None

    def are_far_off(self, gradients: list[Gap], forward_differs: bool) -> bool:
        """Whether most gradients are further off than rounding puts them in any dtype.

        Behind a steep function it may turn them, but then the outputs differ too.
        """
        if not (logs := self._log_ratios(gradients)):
            return False
        error = 0.0 if forward_differs else typical(gradients)
        limit = max(math.log(FAR_OFF), NOISE_MARGIN * self._chance(gradients))
        return max(median(map(abs, logs)), error) > limit

    def _log_ratios(self, gaps: list[Gap]) -> list[float]:
        return [math.log(min(max(g.ratio, 1e-30), 1e30)) for g in gaps if self._stands_out(g)]

    def _chance(self, gaps: list[Gap]) -> float:
        """By how much rounding may change all these norms alike."""
        if gaps[0].role == "gradient":
            return max(self.earlier, self._typical_noise["gradient"] * self.noise_share)
        # Sketches of tensors in another order give each norm only to about a tenth.
        clear = (gap.own + 0.1 * (not gap.in_order) for gap in gaps if self._stands_out(gap))
        return max(self._gradient_error, median(clear))

    def odd_updates(self, updates: list[Gap], gradients: list[Gap]) -> list[Gap]:
        """The updates that the gradients do not explain.

        Once the gradients differ at all, one small parameter proves little. A wrong optimizer
        moves most of them, or a whole matrix, differently.
        """
        beyond = [gap for gap in updates if gap.error > self.of(gap).high]
        if self.identical or self.options.exact:
            return beyond
        clear = [gap for gap in updates if self._stands_out(gap)]
        if self.common_factor(updates):
            return clear
        beyond = [gap for gap in beyond if self._stands_out(gap)]
        return beyond if 2 * len(beyond) > len(clear) else self._far_off(updates, gradients)

    def _far_off(self, updates: list[Gap], gradients: list[Gap]) -> list[Gap]:
        """Matrices that moved by quite another amount, as in a parameter group of their own."""
        calm = {gap.value.name for gap in gradients if LEAP * gap.error < math.log(FAR_OFF)}
        return [
            gap
            for gap in updates
            if gap.in_order and gap.value.name in calm and len(gap.value.axes) > 1
            if self._stands_out(gap) and not 1 / FAR_OFF < gap.ratio < FAR_OFF
            if LEAP * self._gradient_error < math.log(FAR_OFF)
        ]

    def _stands_out(self, gap: Gap) -> bool:
        """Whether a tensor is more than rounding error."""
        return LEAP * gap.own < 1 and _rms(gap) > SMALLEST_SHARE * self._typical_rms[gap.role]


def by_role(gaps: list[Gap]) -> dict[str, list[Gap]]:
    roles = defaultdict(list)
    for gap in gaps:
        roles[gap.role].append(gap)
    return roles


def _results(roles: dict[str, list[Gap]]) -> list[Gap]:
    return roles["gradient"] or roles["output"] or roles["loss"]


def typical(gaps: list[Gap], of: str = "error") -> float:
    return median(getattr(gap, of) for gap in gaps) if gaps else 0.0


def overall(gaps: list[Gap], of: str = "error") -> float:
    """The relative error, or the noise, of these tensors taken as one."""
    size = math.hypot(*(gap.size for gap in gaps))
    return math.hypot(*(getattr(gap, of) * gap.size for gap in gaps)) / size if size else 0.0


def _rms(gap: Gap) -> float:
    return gap.size / math.sqrt(max(gap.value.numel, 1))
