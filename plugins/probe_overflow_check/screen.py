"""Reads the outputs of every kernel, and labels those that are not finite.

One norm for each tensor serves both to find NaN and Inf and to find jumps. No earlier reading ever
stands in for it: a Triton or C++ kernel can write through a raw pointer, which leaves no sign.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from probe_overflow_check.births import Births
from probe_overflow_check.jumps import Jumps
from probe_overflow_check.operands import (
    Bad,
    Before,
    Operand,
    badness,
    can_be_bad,
    computes,
    input_badness,
    reads_before_writing,
)
from probe_overflow_check.origins import Origins
from probe_overflow_check.sinks import Sinks
from probe_overflow_check.trails import Birth, Kind, Labels, Trail
from probe_runner.observing import Call, Session, readable, tensors_in, unobserved

_ROLES_WITHOUT_NEW_VALUES = ("view", "manage")
_NOT_READ = Before()


class KernelScreen:
    def __init__(
        self,
        session: Session,
        labels: Labels,
        births: Births,
        origins: Origins,
        sinks: Sinks,
        jumps: Jumps,
    ) -> None:
        self._session = session
        self._norm = session.readings.norm
        self._labels = labels
        self._births = births
        self._origins = origins
        self._sinks = sinks
        self._jumps = jumps
        # The running kernel's arguments. If they are still here when the run ends, it raised.
        self.running_with: Sequence[Any] = ()

    def before_kernel(self, call: Call) -> None:
        self.running_with = call.args
        if call.collective:
            call.memo = self._sent(call)
        elif call.written:
            self._read_together(call.written)
            call.memo = {slot: self._before(call, slot, tensor) for slot, tensor in call.written}

    def after_kernel(self, call: Call) -> None:
        self.running_with = ()
        role = call.info.role
        if role in _ROLES_WITHOUT_NEW_VALUES:
            return
        if call.collective:
            self._label_received(call)
        elif role == "read":
            self._sinks.number_read(call)
        else:
            self._screen_outputs(call)
        call.memo = None

    def _before(self, call: Call, slot: str, tensor: torch.Tensor) -> Before:
        """Read an argument that is about to be overwritten, to tell later if it was bad already."""
        is_needed = reads_before_writing(call, slot) and can_be_bad(tensor)
        values = readable(tensor) if is_needed else None
        if values is None:
            return _NOT_READ
        norm = self._norm(values)
        return Before(norm, Bad.NONE if math.isfinite(norm) else badness(self._session, values))

    def _screen_outputs(self, call: Call) -> None:
        largest, bad_outputs, clean = 0.0, [], []
        self._read_together(call.outputs)
        for slot, tensor in call.outputs:
            values = self._values(tensor)
            if values is None:
                continue
            norm = self._norm(values)
            if not math.isfinite(norm) and (bad := badness(self._session, values)):
                bad_outputs.append(Operand(slot, tensor, values, bad))
                self._jumps.forget(values)
            else:
                largest = max(largest, norm)
                clean.append((values, norm))
        if bad_outputs:
            with unobserved():
                self._label_bad(call, bad_outputs)
        elif clean:
            if self._origins.awaits_absorption and call.info.role != "factory":
                self._note_absorption(call)
            if largest and call.selected and computes(call):
                self._jumps.check(call, largest)
        for values, norm in clean:
            self._jumps.remember(call, values, norm)
            if call.written and self._labels:
                self._labels.put(values, [])

    def _read_together(self, slots: Sequence[tuple[str, torch.Tensor]]) -> None:
        """A foreach kernel has a tensor for each parameter, and one wait can serve them all."""
        if len(slots) > 1 and not slots[0][1].is_cpu:
            values = (self._values(tensor) for _, tensor in slots)
            self._session.readings.read_norms(each for each in values if each is not None)

    def _values(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not can_be_bad(tensor):
            return None
        values = readable(tensor)
        if values is None and not tensor.is_meta and type(tensor) is not torch.Tensor:
            self._session.note(f"Tensors of type {type(tensor).__name__} could not be read.")
        return values

    def _label_bad(self, call: Call, outputs: list[Operand]) -> None:
        for output, trails in self._births.explain(call, outputs):
            self._labels.put(output.values, trails)
            if call.written and trails[0].birth.kind is not Kind.DELIBERATE:
                self._sinks.written(call, output.tensor)

    def _note_absorption(self, call: Call) -> None:
        """The outputs are finite, so the call has absorbed any bad value among its inputs."""
        for slot, tensor in call.inputs:
            values = readable(tensor)
            trails = [] if values is None else self._labels.get(values)
            births = [trail.birth for trail in trails if trail.birth.absorbed_by is None]
            if births and values is not None and input_badness(self._session, call, slot, values):
                for birth in births:
                    birth.absorb(call)

    def _sent(self, call: Call) -> list[Trail]:
        """The trails of this rank's own bad values that a collective is about to send."""
        if not self._labels or call.info.role in _ROLES_WITHOUT_NEW_VALUES:
            return []
        sent = []
        for _, tensor in call.inputs:
            values = readable(tensor)
            trails = [] if values is None else self._labels.get(values)
            if values is not None and trails and badness(self._session, values):
                sent += [each.through(call, False) for each in trails if _is_own(each.birth)]
        for trail in sent:
            trail.birth.sent = True
        return sent

    def _label_received(self, call: Call) -> None:
        """Label a collective's tensors without reading them: another thread writes them later."""
        trails = [*call.memo, Trail(Birth(Kind.RECEIVED, call, Bad.NONE))]
        for tensor in tensors_in((call.args, call.kwargs, call.result)):
            if (values := self._values(tensor)) is not None:
                self._labels.put(values, trails)
                self._jumps.forget(values)


def _is_own(birth: Birth) -> bool:
    return birth.kind not in (Kind.RECEIVED, Kind.UNINITIALISED)
