"""The `task.*` keys of tensor_check."""

import math
from dataclasses import dataclass, field

from probe_runner.plugin import UsageError, dtype_info, one_of

MODES = ("all", "report", "abort", "overflow")
TARGET_DTYPES = ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32")

_SHORT_NAMES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


@dataclass
class Options:
    mode: str = "all"
    target_dtype: str = "float16"
    save_tensors: list[str] = field(default_factory=list)
    save_budget_mb: float = 1024.0
    max_steps: int | None = None
    noise: float = 0.0

    def __post_init__(self) -> None:
        self.mode = one_of("task.mode", self.mode, MODES)
        dtype = dtype_info(self.target_dtype.strip().lower()).name
        self.target_dtype = one_of(
            "task.target_dtype", _SHORT_NAMES.get(dtype, dtype), TARGET_DTYPES
        )
        if self.max_steps is not None and self.max_steps < 1:
            raise UsageError(f"task.max_steps: {self.max_steps} records nothing. Use 1 or more.")
        if not 0 <= self.noise < 1:
            raise UsageError(f"task.noise: {self.noise} is no rounding error. Use one like 1e-6.")
        if "" in self.save_tensors:
            raise UsageError("task.save_tensors holds an empty pattern. Remove it, or use '*'.")
        if not 0 <= self.save_budget_mb < math.inf:
            raise UsageError(
                f"task.save_budget_mb: {self.save_budget_mb} is no size. Use 0 or more megabytes."
            )
