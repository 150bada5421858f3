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


class Limit(NamedTuple):
    """Below `low` the sides agree, and above `high` they differ.

    In between they differ only if a call is found that explains it.
    """

    low: float
    high: float


@dataclass
class Limits:
    """`eps` is that of the coarsest dtype of both runs. `measured` says that gaps have `noise`."""

    options: Options
    eps: float
    measured: bool
    # The largest typical error of the outputs or gradients in the steps so far.
    earlier: float = 0.0
    identical: bool = True
    noise_share: float = 1.0
    _first_noise: float = 0.0
    _last_noise: float = 0.0
    _alike: bool = True
    _gradient_error: float = 0.0
    _noise: dict[object, float] = field(default_factory=dict)
    _rms: dict[str, float] = field(default_factory=dict)

    @property
    def rounding(self) -> float:
        return Rounding.of(self.eps, self.options.tolerance).floor

    def begin_step(self, gaps: list[Gap], alike: bool) -> None:
        self._alike = alike
        by_role, self._noise = defaultdict(list), defaultdict(float)
        for gap in gaps:
            by_role[gap.role].append(gap)
            # A flipped tie hits one of several experts or layers, and noise may have hit another.
            kin = gap.role, gap.value.shape
            self._noise[kin] = max(self._noise[kin], gap.noise * gap.size)
        self._rms = {role: median(map(_rms, each)) for role, each in by_role.items()}
        self._noise |= {role: median(g.noise for g in each) for role, each in by_role.items()}
        results = by_role["gradient"] or by_role["output"] or by_role["loss"]
        self._gradient_error = max(self._gradient_error, typical(results), self.earlier)
        self._last_noise = median(gap.noise for gap in results) if results else 0.0
        self.identical &= bool(by_role["gradient"]) and not any(gap.error for gap in results)

    def end_step(self) -> None:
        self.earlier = self._gradient_error
        # Training magnifies the noise from step to step. While the two sides stay much closer than
        # that, only a share of the noise counts, or it would hide a fault in a late step.
        self._first_noise = self._first_noise or self._last_noise
        if self._last_noise:
            likely = max(NOISE_MARGIN * self.earlier, self._first_noise)
            self.noise_share = min(likely / self._last_noise, 1)

    def of(self, gap: Gap) -> Limit:
        if self.options.exact:
            return Limit(0, 0)
        if not gap.size:
            return Limit(0.5, 0.5)  # Both are zero, but for NaN or Inf.
        if gap.role == "update":
            return self._of_update(gap)
        stretch = 1.0
        if gap.role == "gradient":
            stretch = max(SMALLEST_SHARE * self._rms[gap.role] / _rms(gap), 1)
        if self.measured:
            noise = self.noise(gap) * self.noise_share
            floor = max(noise, self.eps * stretch)
            least = (self.options.tolerance or 0) * stretch
            return Limit(max(NOISE_MARGIN * floor, least), max(LEAP * floor, least))
        # A ReLU that rounds to the other side drops a whole path of the gradient, so an error e
        # in the forward makes one of about sqrt(e) in the backward.
        low = self.rounding * stretch
        high = max(LEAP * low, math.sqrt(LEAP * self.rounding) * stretch * (gap.role == "gradient"))
        if gap.role == "state":
            return Limit(low, max(NOISE_MARGIN * low, LEAP * self._gradient_error))
        # A steep softmax or a large mean magnifies rounding, which only the single calls show.
        high = max(high, LEAP * LEAP * low * self._alike)
        return Limit(low, max(high, LEAP * LEAP * self.earlier * stretch))

    def noise(self, gap: Gap) -> float:
        kin = self._noise[gap.role, gap.value.shape] / gap.size if gap.size else 0.0
        return max(kin if gap.role == "gradient" else gap.noise, self._noise[gap.role])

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
        clear = [gap for gap in gaps if self._stands_out(gap)]
        logs = sorted(math.log(min(max(gap.ratio, 1e-30), 1e30)) for gap in clear)
        if not logs:
            return None
        centre = median(logs)
        spread = sorted(abs(each - centre) for each in logs)[3 * len(logs) // 4]
        chance = self._gradient_error if gaps[0].role == "update" else self.earlier
        if gaps[0].role == "update":
            # Sketches of tensors in another order give each norm only to about a tenth.
            chance = max(chance, median(gap.own + 0.1 * (not gap.in_order) for gap in clear))
        elif self.measured:
            chance = max(chance, self._noise["gradient"])
        limit = max(self.rounding, NOISE_MARGIN * chance, NOISE_MARGIN * spread)
        return math.exp(centre) if abs(centre) > limit else None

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
        return LEAP * gap.own < 1 and _rms(gap) > SMALLEST_SHARE * self._rms[gap.role]


def typical(gaps: list[Gap]) -> float:
    return median(gap.error for gap in gaps) if gaps else 0.0


def overall(gaps: list[Gap], of: str = "error") -> float:
    """The relative error, or the noise, of these tensors taken as one."""
    size = math.hypot(*(gap.size for gap in gaps))
    return math.hypot(*(getattr(gap, of) * gap.size for gap in gaps)) / size if size else 0.0


def _rms(gap: Gap) -> float:
    return gap.size / math.sqrt(max(gap.value.numel, 1))
