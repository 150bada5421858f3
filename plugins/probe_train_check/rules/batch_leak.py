"""A model in which the samples of a batch affect each other."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from probe_train_check.facts.experiments import LIMIT, Changes, Experiment, least_distance
from probe_train_check.facts.forward import Recorded, Slot
from probe_train_check.facts.modes import always_mixes_samples
from probe_train_check.leak_rule import LeakRule


class BatchLeak(LeakRule):
    kind = "batch_leak"
    purpose = "With batch norm in eval mode, no sample's output depends on another sample."
    why_not = "No model maps a batch of different samples to an output for each."

    def try_model(self, call: Recorded, experiment: Experiment) -> bool:
        if any(map(always_mixes_samples, call.func.modules())):
            return True
        mixing = []
        for slot, value, axis in self._batch_axes(call):
            size = value.shape[axis]
            # A square output compares all pairs of samples.
            readable = [
                number
                for number, each in enumerate(experiment.baseline.predictions())
                if _others(size, 0, each) and each.shape != (size, size)
            ]
            if not readable:
                continue
            found = _mixing(experiment, readable[0], slot, value, axis)
            if found is None:
                self.checked = "Replacing one sample left the outputs of the others as they were."
                return True
            mixing.append((axis, value, *found))
        if mixing:
            self._report(experiment, *mixing[0])
        return bool(mixing) or experiment.has_run

    def _batch_axes(self, call: Recorded) -> Iterator[tuple[Slot, Tensor, int]]:
        """The axes of the first varying input that may be the batch's.

        The model passes if it keeps the samples apart along any one of them.
        """
        inputs = [(slot, x) for _, slot, x in call.inputs() if x.dim() and not x.is_sparse]
        for slot, value in inputs:
            axes = [
                x for x in range(min(2, value.dim())) if value.shape[x] in self.loop.batches.sizes
            ]
            if axes and (varying := [axis for axis in axes if _varies(value, axis)]):
                yield from ((slot, value, axis) for axis in varying)
                return
        for slot, value in inputs[:1]:
            # Rows of features that come with other tensors may be the nodes of a graph.
            may_be_graph = value.dim() == 2 and value.is_floating_point() and len(inputs) > 1
            if value.dim() > 1 and not may_be_graph and _varies(value, 0):
                yield from ((slot, value, axis) for axis in (0, 1) if _varies(value, axis))

    def _report(
        self,
        experiment: Experiment,
        axis: int,
        value: Tensor,
        sample: int,
        gap: float,
        changes: Changes,
    ) -> None:
        leak = experiment.confirm(gap, {}, changes, partial(_others, value.shape[axis], sample))
        self.leaks(
            "medium",
            leak,
            f"Samples are mixed: replacing one along axis {axis} of the {list(value.shape)} input "
            f"changed the others' outputs by {gap:.2g} of their largest value. That is deliberate "
            "for minibatch statistics, mixup, expert capacity or a graph.",
            "Check batch_first, each dim= of a softmax or mean, and any view or reshape that "
            "stands in for a transpose.",
        )


def _varies(value: Tensor, axis: int) -> bool:
    return value.shape[axis] > 1 and _unlike(value, axis, 0) is not None


def _unlike(value: Tensor, axis: int, sample: int) -> Tensor | None:
    """Another sample, with other values."""
    this = value.select(axis, sample)
    return next((each for each in value.unbind(axis) if not torch.equal(each, this)), None)


def _mixing(
    experiment: Experiment, output: int, slot: Slot, value: Tensor, axis: int
) -> tuple[int, float, Changes] | None:
    """Replace the first sample and then the last, since a causal layer mixes in one direction."""
    size = value.shape[axis]
    before = experiment.baseline.predictions()[output]
    for sample in (0, size - 1):
        changed, other = value.clone(), _unlike(value, axis, sample)
        assert other is not None
        changed.select(axis, sample).copy_(other)
        after = experiment.run({slot: changed}).predictions()[output]
        gap = least_distance(_others(size, sample, before), _others(size, sample, after))
        if gap is not None and gap > LIMIT:
            return sample, gap, {slot: changed}
    return None


def _others(size: int, sample: int, tensor: Tensor) -> list[Tensor]:
    """The tensor without one sample, for each axis that may be the batch's."""
    batches = [tensor.movedim(x, 0) for x in range(min(2, tensor.dim())) if tensor.shape[x] == size]
    if not batches and tensor.dim() and len(tensor) % size == 0:
        batches = [tensor.unflatten(0, (size, -1)), tensor.unflatten(0, (-1, size)).movedim(1, 0)]
    return [each[1:] if sample == 0 else each[:-1] for each in batches]
