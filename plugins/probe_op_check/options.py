"""The `task.*` keys of op_check, and all that can be refused without loading torch."""

import math
from dataclasses import dataclass, field

from probe_op_check.cases import shapes
from probe_op_check.cases.case import DTYPES, Case, parse_sizes
from probe_op_check.targets import BUNDLED, Target
from probe_runner.plugin import Settings, UsageError, one_of

MAX_RANDOM_CASES = 10_000
MAX_DDP_RANKS = 64


@dataclass
class Options:
    candidate: str | None = None
    reference: str | None = None
    inputs: list[str] = field(default_factory=list)
    suite: list[str] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=lambda: ["float32", "float16", "bfloat16"])
    device: str = "cpu"
    backward: bool = True
    sharded: bool = False
    tolerance: float = 4.0
    random_cases: int = 4
    timeout: float = 20.0
    case: str | None = None
    speed: bool = True
    sizes: list[str] = field(default_factory=list)
    min_speedup: float | None = None
    ddp_ranks: int = 0

    def __post_init__(self) -> None:
        self.dtypes = list(dict.fromkeys(one_of("task.dtypes", x, DTYPES) for x in self.dtypes))
        if not self.dtypes:
            raise UsageError("task.dtypes is empty. Name one or more, such as float32.")
        for shape in self.inputs:
            shapes.parse(shape)
        for sizes in self.sizes:
            parse_sizes(sizes)
        if self.case is not None:
            Case.parse(self.case)
        self._check_numbers()
        self._check_subject()
        self._check_speed()

    @property
    def suites(self) -> list[str]:
        """The suites to load. There are none when `inputs` describes the operator."""
        return [] if self.inputs else self.suite or list(BUNDLED)

    @property
    def needs_ranks(self) -> bool:
        if self.case is not None:
            return bool(Case.parse(self.case).mesh)
        return self.sharded or self.ddp_ranks > 0

    def _check_numbers(self) -> None:
        for key in ("tolerance", "timeout", "min_speedup"):
            value = getattr(self, key)
            if value is not None and not 0 < value < math.inf:
                raise UsageError(f"task.{key}: {value} is out of range. Use a number above 0.")
        for key, most in (("random_cases", MAX_RANDOM_CASES), ("ddp_ranks", MAX_DDP_RANKS)):
            value = getattr(self, key)
            if not 0 <= value <= most:
                raise UsageError(f"task.{key}: {value} is out of range. Use 0 to {most}.")

    def _check_subject(self) -> None:
        if self.inputs and self.suite:
            raise UsageError("A suite declares its own inputs. Remove task.inputs or task.suite.")
        if not self.candidate and not self.suite and (self.inputs or self.reference):
            raise UsageError("task.candidate is missing. Name it, as in ops.py:my_op.")
        if self.candidate and not self.inputs and not self.suite:
            raise UsageError(
                "task.inputs is missing. Give a shape for each argument, as in "
                """'task.inputs=["B D","D"]', or name a task.suite."""
            )

    def _check_speed(self) -> None:
        if not self.speed and (self.min_speedup or self.ddp_ranks or self.sizes):
            raise UsageError(
                "task.min_speedup, task.sizes and task.ddp_ranks need timing. "
                "Remove them, or task.speed=false."
            )
        if self.min_speedup and self.inputs and not self.reference:
            raise UsageError("task.min_speedup needs something to beat. Set task.reference.")


def check_targets(options: Options, settings: Settings) -> None:
    for key, name in (("candidate", options.candidate), ("reference", options.reference)):
        if name is not None:
            Target.of_function(f"task.{key}", name)
    for name in options.suite:
        Target.of_suite(name)
    if settings.nproc != 1:
        raise UsageError(
            "op_check starts its own ranks, so nproc does not apply. "
            f"Use task.sharded=true, or task.ddp_ranks={settings.nproc} to time a model."
        )
