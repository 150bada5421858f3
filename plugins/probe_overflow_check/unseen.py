"""Finds the bad values that no kernel of torch's made: those of Triton, C++ and compiled code.

Such code writes through an address, so its results are read where it ends: after a custom autograd
function, its backward, a Triton launch or a compiled graph, and after the step of an optimizer that
is not torch's.
"""

import math
from collections.abc import Iterable, Iterator

import torch

from probe_overflow_check.births import Births
from probe_overflow_check.lineage import Lineage
from probe_overflow_check.operands import Operand, badness, can_be_bad
from probe_overflow_check.origins import Origins
from probe_overflow_check.sinks import Sinks
from probe_overflow_check.trails import Trail
from probe_runner.observing import Call, Session, Update, readable, tensors_in, unobserved
from probe_runner.plugin import OpInfo


class UnseenWrites:
    def __init__(
        self, session: Session, lineage: Lineage, births: Births, origins: Origins, sinks: Sinks
    ) -> None:
        self._session = session
        self._lineage = lineage
        self._births = births
        self._origins = origins
        self._sinks = sinks

    def before_custom(self, call: Call) -> None:
        """Label the bad inputs now, so that the call is not blamed for them."""
        call.memo = self._trails_before(call, call.inputs)

    def after_custom(self, call: Call) -> None:
        outputs = list(self._bad(call.outputs))
        if not outputs:
            self._absorb(call)
        for operand in [*outputs, *self._bad(call.inputs)]:  # It may have worked in place.
            with unobserved():
                self._births.after_custom(call, operand)
            if isinstance(operand.tensor, torch.nn.Parameter):
                self._sinks.written(call, operand.tensor)
        call.memo = None

    def _absorb(self, call: Call) -> None:
        """The results are finite, so the call has absorbed what it was given or made itself."""
        births = [trail.birth for trail in call.memo or ()]
        births += [each for each in self._origins.unsettled if _runs_in(each.call, call)]
        for birth in births:
            if birth.absorbed_by is None:
                birth.absorb(call)

    def after_module(self, call: Call) -> None:
        """A kernel that was called directly may have filled the module's result."""
        for slot, tensor in call.outputs if self._lineage.last_allocation == call.step else ():
            result = self._lineage.of(tensor)
            if result is not None and result.call.info.role == "allocate":
                self._trails_before(call, [(slot, tensor)])

    def after_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if update.skipped or type(optimizer).__module__.startswith("torch.optim."):
            return
        op, site = f"{type(optimizer).__name__}.step", self._session.site()
        call = Call(
            "api", f"Optimizer.{op}", op, "Optimizer", OpInfo(op), "optimizer", update.step, None,
            site, None,
        )  # fmt: skip
        for parameter in update.parameters():
            written = tensors_in([parameter, optimizer.state.get(parameter)])
            for operand in self._bad(("output.0", each) for each in written):
                gradient = [("input.0", each) for each in tensors_in([parameter.grad])]
                call.memo = self._trails_before(call, gradient)
                with unobserved():
                    self._births.after_custom(call, operand)

    def _trails_before(self, call: Call, slots: Iterable[tuple[str, torch.Tensor]]) -> list[Trail]:
        bad = list(self._bad(slots))
        with unobserved():
            return [trail for each in bad for trail in self._births.trails_of(call, each)]

    def _bad(self, slots: Iterable[tuple[str, torch.Tensor]]) -> Iterator[Operand]:
        for slot, tensor in slots:
            values = readable(tensor) if can_be_bad(tensor) else None
            if values is None:
                continue
            with unobserved():
                is_finite = math.isfinite(self._session.readings.norm(values))
                bad = None if is_finite else badness(self._session, values)
            if bad:
                yield Operand(slot, tensor, values, bad)


def _runs_in(call: Call, outer: Call) -> bool:
    return call.parent is not None and (call.parent is outer or _runs_in(call.parent, outer))
