"""The ranges and precisions of the dtypes, for a process that has not loaded torch too."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

# Attention masks add -1e4 or less. This leaves room for rounding, and for the score beneath.
_MASKED_FROM = -5e3


@dataclass(frozen=True)
class DtypeInfo:
    """The numbers are 0 for a dtype that is exact, such as an integer.

    precision      the real dtype that it computes in: `float32` for `complex64`
    fraction_bits  the stored bits of the mantissa
    wider          the precision in which to repeat a computation to get a better result
    """

    name: str
    precision: str | None = None
    fraction_bits: int = 0
    largest: float = 0.0
    smallest_normal: float = 0.0
    wider: str | None = None

    @property
    def eps(self) -> float:
        """The distance from 1 to the next value."""
        return 2.0**-self.fraction_bits if self.precision else 0.0

    @property
    def smallest(self) -> float:
        """The smallest value above 0."""
        return self.smallest_normal * self.eps


# The fraction's bits, the largest value, the smallest normal value, and the wider precision.
_FLOATS = {
    "float4_e2m1fn_x2": (1, 6.0, 1.0, "float32"),
    "float8_e4m3fn": (3, 448.0, 2.0**-6, "float32"),
    "float8_e4m3fnuz": (3, 240.0, 2.0**-7, "float32"),
    "float8_e5m2": (2, 57344.0, 2.0**-14, "float32"),
    "float8_e5m2fnuz": (2, 57344.0, 2.0**-15, "float32"),
    "float8_e8m0fnu": (0, 2.0**127, 2.0**-127, "float32"),
    "float16": (10, 65504.0, 2.0**-14, "float32"),
    "bfloat16": (7, (2 - 2.0**-7) * 2.0**127, 2.0**-126, "float32"),
    "float32": (23, (2 - 2.0**-23) * 2.0**127, 2.0**-126, "float64"),
    "float64": (52, (2 - 2.0**-52) * 2.0**1023, 2.0**-1022, None),
}
_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


@cache
def dtype_info(dtype: Any) -> DtypeInfo:
    """Take a `torch.dtype`, or its name with or without `torch.`."""
    name = str(dtype).removeprefix("torch.")
    if name in _COMPLEX:
        return replace(dtype_info(_COMPLEX[name]), name=name)
    return DtypeInfo(name, name, *_FLOATS[name]) if name in _FLOATS else DtypeInfo(name)


def is_mask_constant(values: Any) -> Any:
    """Whether a number, or each element of an array, is low enough to stand for "left out"."""
    return values <= _MASKED_FROM
