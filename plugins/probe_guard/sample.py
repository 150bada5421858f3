"""Finds the one sample of a batch without which the step is clean, by halving."""

from collections.abc import Callable

import torch

from probe_guard.case import Case
from probe_guard.scan import is_bad
from probe_runner.observing import Outcome, Taping

Change = Callable[[torch.Tensor], torch.Tensor]


def sample_details(taping: Taping, case: Case, outcome: Outcome) -> dict[str, int]:
    def is_clean_with(change: Change) -> bool:
        changed = taping.rerun(case.tape, scale=case.scale, change=change)
        return changed.error is None and not case.is_bad_in(changed)

    sample = _faulty_sample(case.tape.batch_size, is_clean_with)
    if sample is None:
        return {}
    bad = [index for index, loss in enumerate(outcome.losses) if is_bad([loss])]
    return {"sample": sample, "batches": len(outcome.losses)} | ({"batch": bad[0]} if bad else {})


def _faulty_sample(size: int, is_clean_with: Callable[[Change], bool]) -> int | None:
    """`is_clean_with` replays the step, with a change made to each of its data tensors."""
    suspects = range(size)
    while len(suspects) > 1:
        middle = len(suspects) // 2
        halves = suspects[:middle], suspects[middle:]
        cured = (half for half in halves if is_clean_with(_without(half, size)))
        suspects = next(cured, range(0))
    return suspects[0] if suspects and size > 1 else None


def _without(rows: range, size: int) -> Change:
    """Other samples take the place of these, so that every shape stays as it is."""
    others = [row for row in range(size) if row not in rows]
    order = [others[row % len(others)] if row in rows else row for row in range(size)]

    def change(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[order] if tensor.dim() and len(tensor) == size else tensor

    return change
