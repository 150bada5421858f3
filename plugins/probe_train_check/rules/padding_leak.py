"""A model that is given a padding mask, and whose results depend on the padding all the same."""

import inspect
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from probe_runner.observing import Skip
from probe_train_check.facts.experiments import (
    LIMIT,
    Changes,
    Experiment,
    Outcome,
    Watched,
    as_grid,
    least_distance,
)
from probe_train_check.facts.forward import Recorded, Slot
from probe_train_check.leak_rule import LeakRule

# Another length changes the kernels' tiling, which shows under an accelerator's TF32.
TRIM_LIMITS = {"cpu": LIMIT, "accelerator": 1e-2}

_MASK_NAME = re.compile("mask|pad", re.IGNORECASE)
_REMEDY = (
    "Apply the mask in each attention, pooling, mean and recurrence. Check its polarity, and keep "
    "the result of masked_fill."
)


@dataclass
class _Padding:
    """`padded` marks where the `filled` inputs hold one and the same value. `row` has the most."""

    name: str
    mask: Slot
    padded: Tensor
    filled: dict[Slot, Tensor]
    row: int

    @property
    def real(self) -> Tensor:
        return ~self.padded[self.row]


class PaddingLeak(LeakRule):
    kind = "padding_leak"
    purpose = "The padding under a model's mask does not change its results."
    why_not = "No model took a mask, in an argument named so, that covered padding."

    def try_model(self, call: Recorded, experiment: Experiment) -> bool:
        padding = _find_padding(call)
        if padding is None:
            return False
        # Trimming is the better test: swapping misses zeroed padding that a mean still counts.
        if not (self._trim(call, experiment, padding) or self._swap(experiment, padding)):
            raise Skip("its padding can be neither cut off nor exchanged")
        return True

    def _trim(self, call: Recorded, experiment: Experiment, padding: _Padding) -> bool:
        length = int(padding.real.sum())
        if not padding.real[:length].all():  # Cutting padding off the front moves the positions.
            return False
        whole = _one_row(call, padding)
        cut = {
            slot: whole[slot][:, :length].contiguous() for slot in (padding.mask, *padding.filled)
        }
        try:
            outcomes = experiment.run(whole), experiment.run({**whole, **cut})
        except Skip:  # The model may need its full length.
            return False
        if outcomes[0].drew or outcomes[0].is_half:
            return False
        rows, full = padding.padded.shape

        def real_part(tensor: Tensor) -> list[Tensor]:
            grids = as_grid(tensor, rows, full) or as_grid(tensor, rows, length)
            return [grid[0, :length] for grid in grids] or _pooled(tensor, rows, 0)

        pair = _first_predictions(*outcomes)
        is_pooled = pair and pair[0].shape == pair[1].shape
        parts = [
            [each] if is_pooled and not as_grid(each, rows, full) else real_part(each)
            for each in pair
        ]
        gap = least_distance(*parts) if parts else None
        if gap is None:
            return False
        self.checked = f"Cutting off the padding under {padding.name} changed nothing."
        if gap > TRIM_LIMITS["cpu" if padding.padded.is_cpu else "accelerator"]:
            action = f"cutting a row of {length} from its {full - length} padded positions"
            self._report(experiment, padding, action, gap, whole, {**whole, **cut}, real_part)
        return True

    def _swap(self, experiment: Experiment, padding: _Padding) -> bool:
        """Both sides get real tokens, since a model may also find its padding by the id."""
        slot, value = next(iter(padding.filled.items()))
        if slot.is_compared and padding.padded[padding.row, -1]:
            return False  # It may take the last token that is not padding, which would move.
        real = value[~padding.padded]
        other = next((each for each in real if not torch.equal(each, real[0])), None)
        if other is None:
            return False
        sides = []
        for filler in (real[0], other):
            sides.append({slot: value.clone()})
            sides[-1][slot][padding.row, ~padding.real] = filler
        rows, full = padding.padded.shape

        def real_part(tensor: Tensor) -> list[Tensor]:
            grids = [grid[padding.row, padding.real] for grid in as_grid(tensor, rows, full)]
            return grids or _pooled(tensor, rows, padding.row)

        pair = _first_predictions(*map(experiment.run, sides))
        gap = least_distance(*map(real_part, pair)) if pair else None
        if gap is None:
            return False
        self.checked = f"Changing the padding under {padding.name} changed nothing."
        if gap > LIMIT:
            action = "changing the padded values of a row"
            self._report(experiment, padding, action, gap, sides[0], sides[1], real_part)
        return True

    def _report(
        self,
        experiment: Experiment,
        padding: _Padding,
        action: str,
        gap: float,
        one: Changes,
        other: Changes,
        watched: Watched,
    ) -> None:
        message = (
            f"The padding under {padding.name} reaches the results: {action} changed its output "
            f"by {gap:.2g} of the largest value."
        )
        self.leaks("high", experiment.confirm(gap, one, other, watched), message, _REMEDY)


def _first_predictions(one: Outcome, other: Outcome) -> list[Tensor]:
    pair = one.predictions()[:1] + other.predictions()[:1]
    return pair if len(pair) == 2 else []


def _pooled(tensor: Tensor, rows: int, row: int) -> list[Tensor]:
    return [tensor[row]] if 1 <= tensor.dim() <= 2 and len(tensor) == rows else []


def _one_row(call: Recorded, padding: _Padding) -> dict[Slot, Tensor]:
    """A batch of copies of the shortest row, so that other rows cannot be what changes it."""
    rows = len(padding.padded)
    batched = [(slot, x) for _, slot, x in call.inputs() if x.dim() and len(x) == rows]
    return {slot: value[[padding.row] * rows] for slot, value in batched}


def _find_padding(call: Recorded) -> _Padding | None:
    inputs = [(_argument_name(call, path), slot, x) for path, slot, x in call.inputs()]
    inputs = [each for each in inputs if each[2].dim() >= 2 and not each[2].is_sparse]
    data = {
        slot: value
        for name, slot, value in inputs
        if not _MASK_NAME.search(name) or value.dim() > 2 or not _is_binary(value)
    }
    for name, slot, mask in inputs:
        if slot in data:
            continue
        for padded in (mask == 0, mask != 0):
            if not _is_at_one_end(padded):
                continue
            filled = {key: x for key, x in data.items() if _is_filled(x, padded)}
            if filled:
                return _Padding(name, slot, padded, filled, _shortest_row(padded))
    return None


def _argument_name(call: Recorded, path: str) -> str:
    _, part, key, *inner = path.split(".")
    if part == "0":
        names = list(inspect.signature(call.func.forward).parameters)
        key = names[int(key)] if int(key) < len(names) else key
    return ".".join([key, *inner])


def _is_binary(value: Tensor) -> bool:
    return bool(((value == 0) | (value == 1)).all())


def _is_at_one_end(padded: Tensor) -> bool:
    """Whether every row has something real, and all rows are padded on the same side."""
    if not padded.any() or padded.all(1).any():
        return False
    changes = padded.int().diff(dim=1)
    return bool((changes >= 0).all() or (changes <= 0).all())


def _is_filled(value: Tensor, padded: Tensor) -> bool:
    if value.shape[:2] != padded.shape:
        return False
    under = value[padded.to(value.device)]
    return bool((under == under[0]).all())


def _shortest_row(padded: Tensor) -> int:
    """A row of one position is the last choice, since `squeeze()` would drop its axis."""
    lengths = (~padded).sum(1)
    is_single = (lengths == 1) & ((lengths > 1) & padded.any(1)).any()
    return int(lengths.masked_fill(is_single, padded.shape[1]).argmin())
