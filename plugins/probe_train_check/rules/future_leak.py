"""A model that predicts the next token, and can see it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from probe_runner.observing import Skip
from probe_train_check.facts.experiments import LIMIT, Budget, Experiment, Leak, as_grid, distance
from probe_train_check.facts.forward import CLASS_LOSSES, Forward, Loss, Slot
from probe_train_check.leak_rule import LeakRule

CUTS = 4
MIN_LABELS = 8
MIN_NEXT, MAX_CURRENT = 0.99, 0.9


@dataclass
class _Shift:
    """An input that holds what the loss asks for. Tensors are [rows, time, ...].

    The label of a position is `lead` positions later in the input. That is 1 if the script shifts
    the tokens, and 0 if the model is given the labels and shifts them itself.
    """

    slot: Slot
    sequence: Tensor
    time_first: bool
    labels_time_first: bool
    scored: Tensor
    lead: int = 1

    def arranged(self, values: Tensor) -> Tensor:
        rows, steps = self.scored.shape
        if self.labels_time_first:
            return values.reshape(steps, rows, -1).transpose(0, 1)
        return values.reshape(rows, steps, -1)


class FutureLeak(LeakRule):
    kind = "future_leak"
    purpose = "Where the labels are the next inputs, no prediction depends on a later input."
    why_not = "No loss function of torch had the model's next inputs as its labels."
    _is_settled = False

    def try_forward(self, forward: Forward, budget: Budget) -> None:
        for loss in [] if self._is_settled else forward.losses:
            calls = forward.leading_to(loss.number)
            inputs = [
                (slot, x) for call in calls for _, slot, x in call.inputs() if not slot.source
            ]
            shifts = [found for slot, x in inputs for found in _shifts(loss, slot, x)]
            shifts = shifts or _inner_shifts(loss, inputs, forward.embedded)
            if shifts:
                self._is_settled = True
                if not loss.target.is_floating_point():
                    self.loop.batches.sequences_found(len(shifts[0].sequence))
                self._judge(Experiment(forward, calls, budget), loss, shifts)
                return

    def _judge(self, experiment: Experiment, loss: Loss, shifts: list[_Shift]) -> None:
        """In a copying task the source matches too, so one causal input clears the model."""
        found = None
        for shift in shifts:
            has_effect, leaking = _try(experiment, loss, shift)
            if has_effect and leaking is None:
                self.checked = "Changing later inputs left the earlier predictions as they were."
                return
            found = found or leaking
        if found is None:
            raise Skip("its predictions do not depend on its inputs yet")
        cut, leak = found
        message = (
            f"The model can see its labels: changing the inputs from position {cut} on changed "
            f"the predictions before it by {leak.gap:.2g} of their largest value."
        )
        remedy = (
            "Mask later positions with a bool mask, -inf or is_causal=True: a float mask of 0 and "
            "1 is only added. Pad convolutions on the left, and run recurrences in one direction."
        )
        is_random = experiment.baseline.drew
        if is_random:
            message += " That is deliberate if it samples a code for the sequence, as a VAE does."
        self.leaks("medium" if is_random else "high", leak, message, remedy)


def _shifts(loss: Loss, slot: Slot, value: Tensor) -> Iterator[_Shift]:
    """The first reading of the axes, if any, in which the labels are this input's next values."""
    is_series = value.is_floating_point()
    if value.is_sparse or value.dtype == torch.bool or not 2 <= value.dim() <= 2 + is_series:
        return
    if is_series != loss.target.is_floating_point() or (is_series and loss.op in CLASS_LOSSES):
        return
    if not loss.is_reduced and loss.gradient is None:
        return
    for time_first, labels_time_first, dropped in itertools.product(
        (False, True), (False, True), (0, 1)
    ):
        sequence = value.transpose(0, 1) if time_first else value
        rows, steps = len(sequence), sequence.shape[1] - dropped
        sequence = sequence.reshape(rows, steps + dropped, -1)
        if steps < 2 or loss.target.numel() not in (rows * steps, rows * steps * sequence.shape[2]):
            continue
        shift = _Shift(slot, sequence, time_first, labels_time_first, torch.empty(rows, steps))
        labels = shift.arranged(loss.target).to(value.device)
        shift.scored = _is_scored(loss, shift).to(value.device)
        if _are_next(labels, sequence, shift.scored):
            yield shift
            return


def _inner_shifts(
    loss: Loss, inputs: list[tuple[Slot, Tensor]], embedded: list[Tensor]
) -> list[_Shift]:
    """The inputs that are the labels themselves, if the model embeds the labels one position late.

    Without that sign of a shift, the model may be an autoencoder, or may mask the tokens itself.
    """
    shifts = []
    for slot, value in inputs:
        is_labels = value.dtype == loss.target.dtype and value.dim() == 2 and not value.is_sparse
        if is_labels and torch.equal(value.flatten().to(loss.target.device), loss.target.flatten()):
            alike = (ids for ids in embedded if ids.shape == value.shape)
            for shift in itertools.islice(
                (x for ids in alike for x in _shifts(loss, slot, ids)), 1
            ):
                sequence = shift.arranged(value)
                shifts.append(replace(shift, sequence=sequence, lead=0))
    return shifts


def _is_scored(loss: Loss, shift: _Shift) -> Tensor:
    scored = torch.ones_like(loss.target, dtype=torch.bool)
    if loss.ignored is not None:
        scored &= loss.target != loss.ignored
    if loss.gradient is not None and loss.gradient.numel() == scored.numel():
        scored &= loss.gradient.reshape(scored.shape) != 0
    return shift.arranged(scored).any(2)


def _are_next(labels: Tensor, sequence: Tensor, scored: Tensor) -> bool:
    steps = sequence.shape[1] - 1
    labels, scored = labels[:, :steps], scored[:, :steps]
    # A forecast may predict one feature of several.
    combine = torch.all if labels.shape[2] > 1 else torch.any
    is_next = combine(labels == sequence[:, 1:], 2)[scored].float()
    is_current = combine(labels == sequence[:, :-1], 2)[scored].float()
    return len(is_next) >= MIN_LABELS and bool(
        is_next.mean() >= MIN_NEXT > MAX_CURRENT > is_current.mean()
    )


def _try(experiment: Experiment, loss: Loss, shift: _Shift) -> tuple[bool, tuple[int, Leak] | None]:
    """Whether the input has any effect, and the first cut that leaks.

    Only one row is changed, so that a leak between rows is not taken for one in time.
    """
    rows, length = shift.sequence.shape[:2]
    row = int(shift.scored.sum(1).argmax())
    scored = shift.scored[row]
    # Only tokens that are labels are changed: others may be a prefix, padding or an image's place.
    labels = (scored[: length - shift.lead].nonzero().flatten() + shift.lead).tolist()
    before = _predictions(experiment.baseline.scored, loss, shift)[row]
    has_effect = False
    for cut in sorted({labels[(len(labels) - 1) * n // CUTS] for n in range(1, CUTS + 1)}):
        changes = {shift.slot: _changed(shift, row, [each for each in labels if each >= cut])}
        after = _predictions(experiment.run(changes).scored, loss, shift)[row]
        end = cut + 1 - shift.lead  # The predictions up to here must not know the changed tokens.
        gap = distance(before[:end][scored[:end]], after[:end][scored[:end]])
        if gap > LIMIT:

            def earlier(tensor: Tensor, end: int = end) -> list[Tensor]:
                grids = as_grid(tensor, rows, length) or as_grid(tensor, rows, length - 1)
                return [grid[row, :end] for grid in grids]

            return True, (end, experiment.confirm(gap, {}, changes, earlier))
        has_effect |= not torch.equal(before, after)
        if not has_effect and end < len(before):
            break
    return has_effect, None


def _predictions(scored: list[Tensor], loss: Loss, shift: _Shift) -> Tensor:
    given = next((each for each in scored if each.shape == loss.shape), None)
    if given is None:
        raise Skip("it computes its loss only in train mode")
    return shift.arranged(given.movedim(1, -1) if loss.op in CLASS_LOSSES else given)


def _changed(shift: _Shift, row: int, positions: list[int]) -> Tensor:
    sequence = shift.sequence.clone()
    old = sequence[row, positions]
    if sequence.is_floating_point():
        sequence[row, positions] = old + 1 + old.abs().mean()
    else:  # Tokens that are labels elsewhere in the batch are sure to be valid.
        steps = sequence.shape[1] - shift.lead
        tokens = sequence[:, shift.lead :][shift.scored[:, :steps]].unique()
        following = (torch.searchsorted(tokens, old) + 1) % len(tokens)
        sequence[row, positions] = tokens[following]
    assert shift.slot.value is not None
    sequence = sequence.transpose(0, 1) if shift.time_first else sequence
    return sequence.reshape(shift.slot.value.shape).contiguous()
