"""Compares tensors that both runs saved whole."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from probe_runner.plugin import UsageError


class SavedTensors:
    def __init__(self, baseline: Path, candidate: Path) -> None:
        self._baseline = baseline
        self._candidate = candidate

    def compare(self, reference_a: str, reference_b: str) -> tuple[float, float, float]:
        """The relative error, the cosine and the largest absolute error, over finite values."""
        a, b = _load(self._baseline, reference_a), _load(self._candidate, reference_b)
        finite = np.isfinite(a) & np.isfinite(b) if a.size == b.size else None
        if finite is None or (finite != np.isfinite(a)).any():
            return 1.0, math.nan, math.nan
        a, b = a[finite], b[finite]
        peak = max(abs(a).max(initial=0), abs(b).max(initial=0))
        if not peak:
            return 0.0, math.nan, 0.0
        a, b = a / peak, b / peak  # Squares of float64 values could overflow.
        norm_a, norm_b = np.linalg.norm(a), np.linalg.norm(b)
        error = np.linalg.norm(a - b) / max(norm_a, norm_b)
        return float(error), float(a @ b / (norm_a * norm_b)), float(abs(a - b).max() * peak)

    def first_difference(self, reference_a: str, reference_b: str) -> dict[str, Any]:
        """The first element whose bits differ, by its position in row-major order."""
        a, b = _load(self._baseline, reference_a), _load(self._candidate, reference_b)
        if a.size != b.size:
            return {}
        differs = (a.view(np.int64) != b.view(np.int64)) & ~(np.isnan(a) & np.isnan(b))
        if not differs.any():
            return {}
        index = int(differs.argmax())
        first = f"The first is element {index}: {a[index].hex()} against {b[index].hex()}."
        return {
            "first_element": index,
            "cause": f"{differs.sum()} of {a.size} values differ. {first}",
        }


def _load(folder: Path, reference: str) -> np.ndarray:
    # Through torch, because NumPy has no bfloat16 or float8.
    from safetensors import SafetensorError, safe_open

    file, _, key = reference.partition("#")
    try:
        with safe_open(folder / file, "pt") as tensors:
            return tensors.get_tensor(key).double().numpy().ravel()
    except (OSError, SafetensorError) as error:
        raise UsageError(
            f"{folder / file} is damaged or unreadable ({error}). "
            "Restore it from a copy, or run the job again."
        ) from None
