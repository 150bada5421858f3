"""A model that is given a padding mask, and whose results depend on the padding all the same."""

import itertools
import sys
from typing import NamedTuple

import torch
from torch import Tensor, nn

from probe_runner.observing import Skip
from probe_runner.plugin import is_installed, is_user_file
from probe_train_check.facts.experiments import (
    LIMIT,
    Changes,
    Experiment,
    Watched,
    as_grid,
    distance,
    least_distance,
)
from probe_train_check.facts.forward import Recorded, Slot
from probe_train_check.facts.padding import Padding, paddings
from probe_train_check.leak_rule import LeakRule

# An encoder's and a decoder's.
MAX_MASKS = 2
# Another length changes how kernels are tiled, which shows under an accelerator's TF32.
ACCELERATOR_TRIM_LIMIT = 1e-2

_REMEDY = (
    "Apply the mask in each attention, pooling, mean and recurrence. Check its polarity, and keep "
    "the result of masked_fill."
)


class _Trial(NamedTuple):
    """Two runs that differ only in their padding, and how far apart their results are."""

    action: str
    sides: tuple[Changes, Changes]
    watched: Watched
    gap: float
    limit: float


class PaddingLeak(LeakRule):
    kind = "padding_leak"
    purpose = "The padding under a model's mask does not change its results."
    why_not = "No model took a mask, in an argument named so, that covered padding."

    def try_model(self, call: Recorded, experiment: Experiment) -> bool:
        found = list(itertools.islice(paddings(call), MAX_MASKS))
        for padding in found:
            # Trimming is the better test: swapping misses zeroed padding that a mean still counts.
            trial = _trim(call, experiment, padding) or _swap(experiment, padding)
            if trial is None:
                raise Skip("its padding can be neither cut off nor exchanged")
            self.checked = f"Under {padding.name}, {trial.action} changed nothing."
            if trial.gap > trial.limit:
                self._report(call.func, experiment, padding, trial)
                break
        return bool(found)

    def _report(
        self, model: nn.Module, experiment: Experiment, padding: Padding, trial: _Trial
    ) -> None:
        message = (
            f"The padding under {padding.name} reaches the results: {trial.action} changed the "
            f"output by {trial.gap:.2g} of its largest value."
        )
        leak = experiment.confirm(trial.gap, *trial.sides, trial.watched)
        # ConvBERT's convolutions, say, read past the last token, and were pretrained that way.
        excuse = ""
        if _is_from_library(model) and "Attention" not in type(leak.module).__name__:
            excuse = " That is deliberate if the library's architecture was designed so."
        elif isinstance(leak.module, nn.Conv1d | nn.Conv2d):
            excuse = " That is deliberate if a convolution may read just past a row's end."
        self.leaks("medium" if excuse else "high", leak, message + excuse, _REMEDY)


def _trim(call: Recorded, experiment: Experiment, padding: Padding) -> _Trial | None:
    (rows, full), length = padding.padded.shape, int(padding.real.sum())
    if not padding.real[:length].all():  # Cutting padding off the front moves the positions.
        return None
    whole = _copies_of_row(call, padding)
    cut = whole | {
        slot: whole[slot].narrow(time, 0, length).contiguous()
        for slot, (_, time) in padding.axes.items()
    }
    try:
        outcomes = experiment.run(whole), experiment.run(cut)
    except Skip:  # The model may need its full length.
        return None
    pair = [x for each in outcomes for x in each.predictions()[:1]]
    if outcomes[0].drew or outcomes[0].is_half or len(pair) < 2:
        return None

    def real_part(tensor: Tensor) -> list[Tensor]:
        grids = as_grid(tensor, rows, full) or as_grid(tensor, rows, length)
        return [grid[0, :length] for grid in grids] or _pooled(tensor, rows, 0)

    # The two lengths may leave different readings of the axes open, so each meets each.
    readings = itertools.product(*map(real_part, pair))
    if pair[0].shape == pair[1].shape and not as_grid(pair[0], rows, full):
        readings = itertools.product(pair[:1], pair[1:])
    gap = min(
        (distance(*each) for each in readings if each[0].shape == each[1].shape), default=None
    )
    limit = LIMIT if padding.padded.is_cpu else ACCELERATOR_TRIM_LIMIT
    action = f"cutting {full - length} padded positions off a row of {length}"
    return None if gap is None else _Trial(action, (whole, cut), real_part, gap, limit)


def _copies_of_row(call: Recorded, padding: Padding) -> dict[Slot, Tensor]:
    """A batch of copies of the shortest row, so that other rows cannot be what changes it."""
    rows, copies = len(padding.padded), {}
    for _, slot, value in call.inputs():
        axis = padding.axes.get(slot, (0,))[0]
        is_square = slot not in padding.axes and value.shape == (rows, rows)  # A causal mask.
        if value.dim() and value.shape[axis] == rows and not is_square:
            index = torch.full((rows,), padding.row, device=value.device)
            copies[slot] = value.index_select(axis, index)
    return copies


def _swap(experiment: Experiment, padding: Padding) -> _Trial | None:
    """Both sides get real tokens, since a model may also find its padding by the id."""
    slot, (rows, full) = padding.filled[0], padding.padded.shape
    assert slot.value is not None
    if slot.is_compared and padding.padded[padding.row, -1]:
        return None  # It may take the last token that is not padding, which would move.
    real = slot.value.movedim(padding.axes[slot], (0, 1))[~padding.padded]
    other = next((each for each in real if not torch.equal(each, real[0])), None)
    if other is None:
        return None
    sides = {slot: slot.value.clone()}, {slot: slot.value.clone()}
    for side, filler in zip(sides, (real[0], other), strict=True):
        side[slot].movedim(padding.axes[slot], (0, 1))[padding.row, ~padding.real] = filler

    def real_part(tensor: Tensor) -> list[Tensor]:
        grids = [grid[padding.row, padding.real] for grid in as_grid(tensor, rows, full)]
        return grids or _pooled(tensor, rows, padding.row)

    pair = [x for side in sides for x in experiment.run(side).predictions()[:1]]
    gap = least_distance(*map(real_part, pair)) if len(pair) == 2 else None
    action = "changing the padded values of a row"
    return None if gap is None else _Trial(action, sides, real_part, gap, LIMIT)


def _pooled(tensor: Tensor, rows: int, row: int) -> list[Tensor]:
    return [tensor[row]] if 1 <= tensor.dim() <= 2 and len(tensor) == rows else []


def _is_from_library(model: nn.Module) -> bool:
    file = getattr(sys.modules.get(type(model).__module__), "__file__", None) or ""
    return is_user_file(file) and is_installed(file)
