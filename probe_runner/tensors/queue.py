"""The one place where tasks ask for readings of a tensor, so that no two read it twice."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from probe_runner.tensors import scanning
from probe_runner.tensors.access import unobserved
from probe_runner.tensors.device import DeviceReader, PendingSummary, fetch
from probe_runner.tensors.nested import map_leaves, tensors_in
from probe_runner.tensors.summarizing import begin_summary, finish_summaries
from probe_runner.tensors.summary import Summary

Begun = Summary | PendingSummary


class ReadingQueue:
    """A reading is shared by all the handlers of one event, and is then forgotten.

    None of the user's code runs during an event. After it, a tensor may be written through a raw
    pointer, which leaves no sign, so an older reading could hide a NaN.
    """

    real_values = staticmethod(scanning.real_values)
    begin_norms = staticmethod(scanning.begin_norms)
    numbers = staticmethod(scanning.numbers)

    def __init__(self, note: Callable[[str], None] | None = None) -> None:
        # A norm's key is the tensor's id, a summary's the negative of that, and that of extremes a
        # pair. The weak reference tells whether the id still means that tensor.
        self._known: dict[Hashable, tuple[weakref.ref[torch.Tensor], Any]] = {}
        self.forget = self._known.clear  # Called after each event, so it runs no Python code.
        self._on_devices: weakref.WeakSet[PendingSummary] = weakref.WeakSet()
        self._reader = DeviceReader(note)

    def norm(self, values: torch.Tensor) -> float:
        """The norm of what `readable` returned. It is not finite if a value is not, or is huge.

        This waits for the tensor's device.
        """
        known = self._known.get(id(values))
        if known is not None and known[0]() is values:
            return known[1]
        norm = scanning.quick_norm(values)
        self._known[id(values)] = weakref.ref(values), norm
        return norm

    def read_norms(self, tensors: Iterable[torch.Tensor]) -> None:
        """Let `norm` answer for all of these during this event, after one wait for their device."""
        unread = [each for each in tensors if not each.is_cpu and id(each) not in self._known]
        if len(unread) > 1:
            for values, norm in zip(unread, self.numbers(self.begin_norms(unread)), strict=True):
                self._known[id(values)] = weakref.ref(values), norm

    def wide_norm(self, values: torch.Tensor) -> float:
        """As `norm`, but computed again in float64 if it overflowed."""
        norm = self.norm(values)
        return norm if math.isfinite(norm) else scanning.float64_norm(values)

    def extremes(self, values: torch.Tensor) -> tuple[float, float]:
        """The lowest and highest value: both NaN if any value is, and (inf, -inf) for no values."""
        known = self._known.get((id(values), "extremes"))
        if known is not None and known[0]() is values:
            return known[1]
        extremes = scanning.extremes(values)
        self._known[id(values), "extremes"] = weakref.ref(values), extremes
        return extremes

    def summary(self, tensor: torch.Tensor) -> Begun | None:
        """Begin a summary, which `finish` completes. None if the tensor cannot be read."""
        known = self._known.get(-id(tensor))
        if known is not None and known[0]() is tensor:
            return known[1]
        begun = begin_summary(tensor, reader=self._reader)
        self._known[-id(tensor)] = weakref.ref(tensor), begun
        if type(begun) is PendingSummary:
            self._on_devices.add(begun)
        return begun

    def finish(self, begun: Sequence[Begun]) -> list[Summary]:
        """Complete summaries. Those that other tasks wait for come in the same copy to the host."""
        if not any(type(each) is PendingSummary and each.result is None for each in begun):
            return finish_summaries(begun)
        others = list(self._on_devices)
        self._on_devices.clear()
        return finish_summaries([*begun, *others])[: len(begun)]

    @staticmethod
    def fetch(results: Any) -> Any:
        """Nested containers with arrays in place of their tensors, after one wait for each device.

        It is for small tensors that you computed, never for the user's.
        """
        if not (tensors := tensors_in(results)):
            return results
        with unobserved():
            arrays = iter(fetch(tensors))
        return map_leaves(results, lambda leaf: next(arrays) if torch.is_tensor(leaf) else leaf)
