"""The `task.*` keys, and the thresholds that they imply."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from probe_runner.plugin import Settings, UsageError, dtype_info, one_of

PERTURBATIONS = (
    "auto", "add_noise", "bit_noise", "improve_precision", "change_value", "no_change", "to_cpu",
)  # fmt: skip
PHASES = ("forward", "backward")

# The bits lost from which a finding is `high`: half of the mantissa. Healthy operations lose up to
# 5 bits, so the 16-bit dtypes get more than half.
THRESHOLDS = {"bfloat16": 6.0, "float16": 7.0, "float32": 11.5, "float64": 26.0}
NOTABLE_SHARE = 0.85
MAX_THRESHOLD = dtype_info("float64").fraction_bits


@dataclass
class Options:
    perturb: list[str] = field(default_factory=lambda: ["auto"])
    phases: list[str] = field(default_factory=lambda: list(PHASES))
    threshold: float | None = None
    fix: bool = False

    def __post_init__(self) -> None:
        self.perturb = _some_of("task.perturb", self.perturb, PERTURBATIONS)
        self.phases = _some_of("task.phases", self.phases, PHASES)
        if self.fix and "forward" not in self.phases:
            raise UsageError("task.fix replaces forward results. Add forward to task.phases.")
        if self.threshold is not None and not 0 < self.threshold <= MAX_THRESHOLD:
            raise UsageError(
                f"task.threshold: {self.threshold} is out of range. Give a number of bits above 0 "
                f"and up to {MAX_THRESHOLD}, or null for one that suits each dtype."
            )

    def high_from(self, dtype: str) -> float:
        """The bits lost from which a finding is `high`."""
        return THRESHOLDS[dtype] if self.threshold is None else self.threshold

    def notable_from(self, dtype: str) -> float:
        """The bits lost from which a call is looked at again, and listed as `info`."""
        return NOTABLE_SHARE * self.high_from(dtype)


def listed_scope(settings: Settings) -> list[str]:
    """The exact names that `scope` lists. Two names are a window, which the core applies."""
    return [] if len(settings.scope) == 2 else settings.scope


def check(options: Options, settings: Settings) -> None:
    if listed_scope(settings) and settings.include:
        raise UsageError("A list of names in scope cannot be combined with include. Use one.")


def _some_of(key: str, values: Sequence[str], choices: Sequence[str]) -> list[str]:
    if not values:
        raise UsageError(f"{key} is empty. Choose one or more of: {', '.join(choices)}.")
    return list(dict.fromkeys(one_of(key, str(value), choices) for value in values))
