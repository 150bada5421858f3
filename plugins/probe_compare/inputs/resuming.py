"""Recognises a run that was resumed from the other's checkpoint, and counts its steps from 0."""

from collections.abc import Sequence

from probe_compare.options import NAMES
from probe_runner.plugin import Run


def resumed_shifts(baseline: Run, candidate: Run) -> tuple[int, int]:
    """What to add to each side's step numbers, so that both start from the same weights."""
    a, b = _weights_by_step(baseline), _weights_by_step(candidate)
    common = min(a.keys() & b.keys(), default=None)
    if not a or not b or common is not None and a[common] == b[common]:
        return 0, 0
    return _shift(a, b), _shift(b, a)


def shift_notes(shifts: Sequence[int]) -> list[str]:
    return [
        f"The {name} starts from weights that the other run reaches later, so it counts as "
        f"resumed, and {shift} was added to its step numbers."
        for name, shift in zip(NAMES, shifts, strict=False)
        if shift
    ]


def _shift(resumed: dict[int, int], straight: dict[int, int]) -> int:
    first = min(resumed)
    later = (step for step in straight if step > first and straight[step] == resumed[first])
    return min(later, default=first) - first


def _weights_by_step(run: Run) -> dict[int, int]:
    """For each step, a hash of all the weights that it starts from."""
    rank = min(run.ranks, default=0)
    if run.task == "grad_probe":
        rows = run.table("records", ["step", "weight_hash"], rank)
        rows = rows.rename(columns={"weight_hash": "hash"})
    else:
        rows = run.table("outcomes", ["step", "role", "hash"], rank)
        rows = rows[rows["role"] == "weight"]
    return {step: hash(frozenset(hashes)) for step, hashes in rows.dropna().groupby("step")["hash"]}
