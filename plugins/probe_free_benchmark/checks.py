"""Checks one call, forward and later backward, under each chosen perturbation."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from probe_free_benchmark.options import Options
from probe_free_benchmark.perturbations import UNCHANGED, ImprovePrecision, Perturbation, by_name
from probe_free_benchmark.records import CheckTables
from probe_free_benchmark.subject import Subject, is_float
from probe_free_benchmark.trials import (
    GradientComparison,
    Movement,
    Trial,
    careful_forward,
    quick_forward,
)
from probe_runner.observing import Call, Skip, StorageMap, readable
from probe_runner.plugin import parse_slot


@dataclass
class PendingBackward:
    """A forward whose backward is yet to be checked. `results` numbers them by slot."""

    subject: Subject
    results: dict[str, int]
    trials: dict[str, Trial] = field(default_factory=dict)


class Checker:
    def __init__(self, options: Options, tables: CheckTables) -> None:
        self._options = options
        self._tables = tables
        self._perturbations = by_name()

    def wait_for_backward(
        self, call: Call, subject: Subject, results: list[Tensor]
    ) -> PendingBackward:
        if subject.is_linear() and all(each.is_noise for each in self._chosen(subject)):
            raise Skip("noise on its inputs cannot change its backward")
        if subject.info.free_signs:
            raise Skip("its backward depends on the arbitrary signs of its vectors")
        numbers = {id(tensor): number for number, tensor in enumerate(results)}
        by_slot = {
            parse_slot(at).key: numbers[id(each)]
            for at, each in call.outputs
            if id(each) in numbers
        }
        waiting = PendingBackward(subject, by_slot)
        # These trials serve the forward too, which saves a rerun. A module's would be too large.
        for perturbation in () if subject.is_module else self._chosen(subject):
            with contextlib.suppress(Skip):
                perturbation.require(subject)
                waiting.trials[perturbation.name] = Trial(
                    subject, perturbation, differentiable=True
                )
        return waiting

    def forward(
        self, call: Call, subject: Subject, results: list[Tensor], waiting: PendingBackward | None
    ) -> None:
        for perturbation in self._chosen(subject):
            with self._tables.skipping(call, perturbation.name), torch.no_grad():
                perturbation.require(subject)
                movement, trial = None, waiting and waiting.trials.get(perturbation.name)
                with contextlib.suppress(Skip):  # The careful rerun may stay inside the domain.
                    trial = trial or Trial(subject, perturbation, differentiable=False)
                    movement = quick_forward(subject, results, trial)
                if movement is None or self._is_suspect(movement, subject, perturbation):
                    perturbation.require(subject)  # The rerun may have shown that it draws.
                    movement = careful_forward(subject, perturbation)
                self._tables.add(call, subject, perturbation.name, movement)

    def backward(self, call: Call, waiting: PendingBackward) -> None:
        subject = waiting.subject
        trial = next(iter(waiting.trials.values()), None)
        subject.rerun.restore_inputs(trial.unperturbed if trial else None)
        backward = GradientComparison(subject, _upstream(call, waiting), _real(call, subject))
        for perturbation in self._chosen(subject):
            with self._tables.skipping(call, perturbation.name), torch.no_grad():
                perturbation.require(subject)
                movement, trial = None, waiting.trials.pop(perturbation.name, None)
                with contextlib.suppress(Skip):
                    movement = backward.quick(perturbation, trial)
                if movement is None or self._is_suspect(movement, subject, perturbation):
                    perturbation.require(subject)
                    movement = backward.careful(perturbation)
                self._tables.add(call, subject, perturbation.name, movement)

    def _chosen(self, subject: Subject) -> list[Perturbation]:
        names = [name for name in self._options.perturb if name != "auto"]
        if "auto" in self._options.perturb:
            # Noise on the inputs cannot see what is rounded away inside, as in log(1 + x).
            inside = ["improve_precision"] if subject.composite and subject.wider else []
            names = list(dict.fromkeys(["add_noise", *inside, *names]))
        return [self._perturbations[name] for name in names]

    def _is_suspect(self, movement: Movement, subject: Subject, perturbation: Perturbation) -> bool:
        if perturbation is UNCHANGED:
            return movement.change.error > 0
        return movement.change.bits(subject.precision) >= self._options.notable_from(
            subject.precision
        )


def _upstream(call: Call, waiting: PendingBackward) -> dict[int, Tensor]:
    """The gradients of the results, by number."""
    found = {}
    for slot, gradient in call.inputs:
        if parse_slot(slot).key in waiting.results:
            if readable(gradient) is not gradient:
                raise Skip("it takes a sparse, nested, meta or wrapped tensor")
            found[waiting.results[parse_slot(slot).key]] = gradient.detach()
    return found


def _real(call: Call, subject: Subject) -> dict[int, Tensor]:
    """The gradients that the user's backward gave the inputs, by number."""
    numbers = subject.rerun.slots
    found = {numbers.get(f"input.{parse_slot(slot).key}"): each for slot, each in call.outputs}
    return {key: each for key, each in found.items() if key is not None and readable(each) is each}


class RoundedTensors:
    """Remembers the results in which rounding has left one whole number everywhere.

    Noise spares whole numbers, since a mask of ones is exact. `cos(x)` for a tiny `x` holds ones
    too, but only through rounding, and must not be spared.
    """

    def __init__(self) -> None:
        self._storages: StorageMap[bool] = StorageMap()

    def among(self, tensors: Sequence[Tensor]) -> set[int]:
        if not self._storages:
            return set()
        return {at for at, each in enumerate(tensors) if each in self._storages}

    def notice(self, subject: Subject, results: Sequence[Tensor]) -> None:
        result = results[0].detach()
        if not _is_one_whole_number(result):
            return
        with contextlib.suppress(Skip):
            finer = ImprovePrecision()
            finer.require(subject)
            if (Trial(subject, finer, differentiable=False).take_results()[0] != result).any():
                self._storages[result] = True


def _is_one_whole_number(tensor: Tensor) -> bool:
    if not is_float(tensor) or tensor.is_complex() or not tensor.numel():
        return False
    first = float(tensor.as_strided((), ()))
    return first != 0 and first.is_integer() and bool((tensor == first).all())
