"""Places values on an axis, whatever they are: zero on a log axis, Inf, or 1e308."""

import math
from typing import Any

import numpy as np

_LARGEST = 1e300  # Values are clipped to this, so that their differences stay finite.
_MARGIN = 0.04
_ZERO_GAP = 0.1
_FEW_DECADES = 2.5


def floats(values: Any) -> np.ndarray:
    """Any sequence of numbers as float64, with NaN for None."""
    return np.array(values.tolist() if hasattr(values, "tolist") else values, dtype=np.float64)


class Scale:
    """Maps values to 0..1. Inf goes to the axis's end, and zero to the start of a log axis."""

    def __init__(self, values: np.ndarray, log: bool = False) -> None:
        finite = values[np.isfinite(values)]
        self.log = log and bool((finite > 0).any())
        self.has_zero = self.log and bool((finite == 0).any())
        self._whole = not self.log and bool((finite == np.round(finite)).all())
        self._low, self._high = self._range(finite)
        self._start = _MARGIN + _ZERO_GAP * self.has_zero

    def place(self, values: Any) -> np.ndarray:
        """Each value's position. It is NaN for NaN, and for a negative value on a log axis."""
        values = floats(values)
        placed = self._spread(self._straightened(values))
        placed = np.where(np.isinf(values), values > 0, placed)
        return np.where(values == 0, _MARGIN / 2, placed) if self.log else placed

    def ticks(self, count: int = 7) -> tuple[list[float], list[str]]:
        slack = (self._high - self._low) * _MARGIN / 2
        marks = self._round_values(count)
        marks = marks[(marks >= self._low - slack) & (marks <= self._high + slack)]
        labels = [_power(mark) for mark in marks] if self.log else _distinct(marks)
        places = self._spread(marks).tolist()
        return ([_MARGIN / 2, *places], ["0", *labels]) if self.has_zero else (places, labels)

    def _round_values(self, count: int) -> np.ndarray:
        if self.log and self._high - self._low < _FEW_DECADES:
            return _one_two_five(self._low, self._high)
        least = max((self._high - self._low) / count, float(self.log or self._whole))
        decade = 10.0 ** math.floor(math.log10(least))
        gap = next(decade * factor for factor in (1, 2, 5, 10, 20) if decade * factor >= least)
        return gap * np.arange(math.floor(self._low / gap), math.ceil(self._high / gap) + 1)

    def _range(self, finite: np.ndarray) -> tuple[float, float]:
        usable = self._straightened(finite[finite > 0] if self.log else finite)
        low, high = (float(usable.min()), float(usable.max())) if usable.size else (0.0, 1.0)
        if self.log and high - low < _FEW_DECADES:
            marks = _one_two_five(low, high)
            low, high = marks[marks <= low].max(), marks[marks >= high].min()
        if high - low <= max(abs(high) * 1e-9, 1e-280):
            pad = 1.0 if self.log or self._whole else abs(high) / 10 + 1e-280
            return (low if low == 0 and not self.log else low - pad), high + pad
        return low, high

    def _straightened(self, values: np.ndarray) -> np.ndarray:
        if self.log:
            return np.log10(np.where(values > 0, values, np.nan))
        return np.clip(values, -_LARGEST, _LARGEST)

    def _spread(self, straight: np.ndarray) -> np.ndarray:
        share = (straight - self._low) / (self._high - self._low)
        return self._start + share * (1 - _MARGIN - self._start)


def _one_two_five(low: float, high: float) -> np.ndarray:
    """The logarithms of 1, 2, 5, 10, 20 and so on, from below `low` to above `high`."""
    decades = np.arange(math.floor(low), math.ceil(high) + 1)
    return (decades[:, None] + np.log10([1, 2, 5])).ravel()


def _power(exponent: float) -> str:
    decade = math.floor(exponent)
    return (
        f"{10.0**exponent:g}" if -3 <= decade <= 3 else f"{10 ** (exponent - decade):.0f}e{decade}"
    )


def _distinct(marks: np.ndarray) -> list[str]:
    for digits in (6, 9, 12):
        labels = [f"{mark + 0.0:.{digits}g}" for mark in marks]
        if len(set(labels)) == len(labels):
            break
    return labels
