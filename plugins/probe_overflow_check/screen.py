"""Reads the outputs of every kernel, and labels those that are not finite.

One norm for each tensor serves both to find NaN and Inf and to find jumps. No earlier reading ever
stands in for it: a Triton or C++ kernel can write through a raw pointer, which leaves no sign.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from probe_overflow_check.births import Births
from probe_overflow_check.cast_infinities import CastInfinities
from probe_overflow_check.integers import may_wrap, wrap_around
from probe_overflow_check.jumps import Jumps
from probe_overflow_check.lineage import Lineage, Result
from probe_overflow_check.operands import (
    Bad,
    Before,
    Operand,
    badness,
    can_be_bad,
    computes,
    covers_storage,
    input_badness,
    reads_before_writing,
)
from probe_overflow_check.origins import Origins
from probe_overflow_check.sinks import Sinks
from probe_overflow_check.trails import Birth, Kind, Labels, Trail
from probe_overflow_check.wider import WiderRun
from probe_runner.observing import Call, Session, readable, tensors_in, unobserved, wait_for_copy

_ROLES_WITHOUT_NEW_VALUES = ("view", "manage")
# An infinity has its place in the order of numbers, so these absorb it. A NaN has none.
_GO_BY_ORDER = ("lt", "le", "gt", "ge", "argmin", "argmax")
_NOT_READ = Before()


class KernelScreen:
    def __init__(
        self,
        session: Session,
        labels: Labels,
        lineage: Lineage,
        births: Births,
        origins: Origins,
        sinks: Sinks,
        jumps: Jumps,
        wider: WiderRun,
    ) -> None:
        self._session = session
        self._norm = session.readings.norm
        self._labels = labels
        self._births = births
        self._origins = origins
        self._sinks = sinks
        self._jumps = jumps
        self._lineage = lineage
        self._wider = wider
        self._cast_infinities = CastInfinities(session, labels)
        # A gradient below this norm is no jump and no upstream cause, so it needs no lineage.
        self._ordinary_gradient = min(100, jumps.threshold)
        self._wrap_in_place: str | None = None
        # The running kernel's arguments. If they are still here when the run ends, it failed.
        self.running_with: Sequence[Any] = ()

    def before_kernel(self, call: Call) -> None:
        self.running_with = call.args
        if call.collective:
            call.memo = self._sent(call)
        elif written := call.written:
            self._read_together(written)
            call.memo = {slot: self._before(call, slot, tensor) for slot, tensor in written}
            dtype = written[0][1].dtype
            self._wrap_in_place = (
                wrap_around(self._session, call, dtype) if may_wrap(call, dtype) else None
            )
        if self._wider.stretches or self._wider.overflowed_in_place:
            self._wider.before_kernel(call)

    def after_kernel(self, call: Call) -> None:
        if self._wider.stretches:
            self._wider.after_kernel(call)
        if not self._passes_quickly(call):
            self._screen(call)
        self.running_with = ()

    def _passes_quickly(self, call: Call) -> bool:
        """`_screen_outputs` in fewer steps, for the many kernels that compute one finite tensor."""
        result, written = call.result, call.written
        if call.info.role != "compute" or call.collective or self._origins.awaits_absorption:
            return False
        if not isinstance(result, torch.Tensor) or not result.dtype.is_floating_point:
            return False
        if written and (len(written) > 1 or written[0][1] is not result or self._labels):
            return False
        if readable(result) is not result or not (norm := self._norm(result)) < math.inf:
            return False
        if norm < self._ordinary_gradient and call.phase == "backward" and not written:
            return True
        parents, hinted_norm = self._lineage.parents_and_norm(call.args)
        if norm > hinted_norm * self._jumps.threshold and call.selected and computes(call):
            self._jumps.check(call, norm, hinted_norm)
        self._lineage.add(call, result, norm, parents)
        return True

    def _screen(self, call: Call) -> None:
        role = call.info.role
        if role in _ROLES_WITHOUT_NEW_VALUES:
            pass
        elif call.collective:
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
        info, outputs = call.info, call.outputs
        largest, bad_outputs, read = 0.0, [], []
        if call.op in ("_to_copy", "copy_"):
            wait_for_copy(call)
        self._read_together(outputs)
        for slot, tensor in outputs:
            if (values := self._values(tensor)) is not None:
                norm = self._norm(values)
                if not math.isfinite(norm) and (bad := badness(self._session, values)):
                    bad_outputs.append(Operand(slot, tensor, values, bad))
                else:
                    norm = norm if norm < math.inf else self._session.readings.wide_norm(values)
                    largest = max(largest, norm)
                read.append((values, norm))
        is_refilled = info.role == "fill" and len(read) == 1 and covers_storage(read[0][0])
        parents, hinted_norm = self._lineage.parents_and_norm(call.args[is_refilled:])
        if bad_outputs:
            with unobserved():
                self._label_bad(call, bad_outputs)
        elif read:
            if self._origins.awaits_absorption and info.role != "factory":
                self._note_absorption(call)
            if largest and call.selected and computes(call):
                self._jumps.check(call, largest, hinted_norm)
        for index, (values, norm) in enumerate(read):
            own = self._lineage.item_parents(call, index) if info.per_item else parents
            self._lineage.add(call, values, norm, own)
            if call.written and self._labels and not any(x.values is values for x in bad_outputs):
                self._labels.put(values, [])
        if len(read) < len(outputs):
            self._add_discrete(call, parents)

    def _add_discrete(self, call: Call, parents: list[Result]) -> None:
        if call.info.name in _GO_BY_ORDER and self._origins.awaits_absorption:
            self._note_absorption(call, Bad.POSITIVE | Bad.NEGATIVE)
        for _, tensor in call.outputs:
            if not can_be_bad(tensor) and (values := readable(tensor)) is not None:
                result = self._lineage.add(call, values, 0.0, parents)
                result.ignores = call.op == "ne" and _is_ignore_index(call.args[1])
                if call.written:
                    result.remark = self._wrap_in_place
                elif may_wrap(call, values.dtype):
                    result.remark = wrap_around(self._session, call, values.dtype)
                if self._origins.awaits_absorption:
                    self._cast_infinities.follow(call, values, result)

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

    def _note_absorption(self, call: Call, kinds: Bad = ~Bad.NONE) -> None:
        """The outputs are finite, so the call has absorbed these kinds of bad input."""
        for slot, tensor in call.inputs:
            values = readable(tensor)
            trails = [] if values is None else self._labels.get(values)
            births = [trail.birth for trail in trails if trail.birth.absorbed_by is None]
            if not births or values is None:
                continue
            if input_badness(self._session, call, slot, values) & kinds:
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
                self._lineage.forget(values)


def _is_ignore_index(value: object) -> bool:
    return isinstance(value, int) and value == -100


def _is_own(birth: Birth) -> bool:
    return birth.kind not in (Kind.RECEIVED, Kind.UNINITIALISED)
