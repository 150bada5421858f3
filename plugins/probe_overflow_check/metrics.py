"""Tells the 0/0 that a metric leaves on purpose from one that spoils a result.

The IoU of an absent class is NaN by convention, and a validation loss is not.
"""

import torch

from probe_overflow_check.lineage import Lineage, Result, ancestors
from probe_overflow_check.origins import Origins
from probe_overflow_check.trails import Trail
from probe_runner.observing import Site

_MAX_WAITING = 100


class Metrics:
    """A number that is NaN waits for the step's end, since what explains it may come later."""

    def __init__(self, lineage: Lineage, origins: Origins) -> None:
        self._lineage = lineage
        self._origins = origins
        self._latest_loss: Result | None = None
        self._latest_finite: dict[Site, Result] = {}
        self._waiting: list[tuple[Result | None, Trail]] = []

    def left_out_of(
        self, trails: list[Trail], tensor: torch.Tensor, may_be_by_class: bool
    ) -> list[Trail]:
        """The trails without any 0/0 in a ratio of counts, or among other classes' scores."""
        kept = []
        for trail in trails:
            birth = trail.birth
            is_by_class = may_be_by_class and birth.is_partial and not trail.computed
            is_ratio = birth.is_empty_ratio and not tensor.requires_grad
            if is_ratio and (is_by_class or _is_made_of_counts(self._lineage.of(tensor))):
                birth.routine = True
            else:
                kept.append(trail)
        return kept

    def trained_on(self, loss: torch.Tensor) -> None:
        self._latest_loss = self._lineage.of(loss)
        self._drop_explained()

    def read_finite(self, number: torch.Tensor) -> None:
        if (result := self._lineage.of(number)) is not None:
            self._latest_finite[result.call.site] = result
            self._drop_explained()

    def read_undefined(self, number: torch.Tensor, trails: list[Trail]) -> list[Trail]:
        """Returns the trails that can wait no longer, as in a script that has no steps."""
        self._waiting += [(self._lineage.of(number), each) for each in trails]
        self._drop_explained()
        return self.unexplained() if len(self._waiting) > _MAX_WAITING else []

    def unexplained(self) -> list[Trail]:
        waiting, self._waiting = self._waiting, []
        return [trail for _, trail in waiting]

    def _drop_explained(self) -> None:
        self._waiting = [each for each in self._waiting if not self._is_explained(each[0])]

    def _is_explained(self, number: Result | None) -> bool:
        """Whether no model made it, or its batch is sound: by the loss or another group's score."""
        if number is None:
            return False
        if not self._origins.inference_only and _is_without_model(_up_to_decisions(number)):
            return True
        sound = _module_results(self._latest_loss)
        sound |= _module_results(self._latest_finite.get(number.call.site))
        return not sound.isdisjoint(_module_results(number))


def _up_to_decisions(result: Result | None) -> list[Result]:
    return list(ancestors([result] if result else [], lambda each: not each.is_discrete))


def _is_made_of_counts(result: Result | None) -> bool:
    """Whether a model's numbers went into it only through decisions, as into an accuracy."""
    found = _up_to_decisions(result)
    return any(each.is_discrete for each in found) and not any(map(_is_of_a_model, found))


def _is_without_model(found: list[Result]) -> bool:
    """As a count that the script kept in Python, or the mean of no rewards."""
    return not any(each.forgot or each.call.module or _is_of_a_model(each) for each in found)


def _is_of_a_model(result: Result) -> bool:
    info = result.call.info
    mixes = info.multiplies or info.convolves or info.contracts or info.is_loss or info.samples
    return mixes and not result.is_discrete


def _module_results(result: Result | None) -> set[Result]:
    """The results of modules that it was computed from."""
    found = ancestors([result] if result else [], lambda each: each.call.module is None)
    return {each for each in found if each.call.module is not None}
