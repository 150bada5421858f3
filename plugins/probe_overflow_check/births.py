"""Decides whether a bad output was inherited or born here, and if born, whether on purpose."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from probe_overflow_check.causes import Diagnosis, diagnose, diagnose_unseen
from probe_overflow_check.lineage import Lineage
from probe_overflow_check.operands import (
    Bad,
    Operand,
    computes,
    enclosing_custom,
    inputs_of,
    scalars_of,
    whole_storage,
)
from probe_overflow_check.options import Options
from probe_overflow_check.origins import Origins
from probe_overflow_check.repro import Reproducers
from probe_overflow_check.trails import Birth, Kind, Labels, OpSite, Trail, running_instruction
from probe_overflow_check.upstream import Hop, Upstream
from probe_overflow_check.wider import WiderRun
from probe_runner.observing import Call, Session, readable, summarize
from probe_runner.plugin import dtype_info, parse_slot

# Describing operands is slow, and one line can go wrong for every layer or parameter of a step.
DESCRIBED_PER_SITE_AND_STEP = 8
MAX_OPERANDS = 12

# These add their first argument, which may be a mask, to a product of matrices.
_BIASED_PRODUCTS = ("addmm", "baddbmm")


class Births:
    def __init__(
        self,
        session: Session,
        options: Options,
        labels: Labels,
        lineage: Lineage,
        origins: Origins,
        wider: WiderRun,
    ) -> None:
        self._session = session
        self._labels = labels
        self._lineage = lineage
        self._origins = origins
        self._wider = wider
        self._upstream = Upstream(session, lineage)
        self._reproducers = Reproducers(options.repro_budget_mb)
        self._step = -1
        self._described: Counter[OpSite] = Counter()

    def explain(self, call: Call, outputs: list[Operand]) -> Iterator[tuple[Operand, list[Trail]]]:
        """The trails of each bad output. Outputs that go wrong together share one birth."""
        role = call.info.role
        born: list[Trail] = []
        is_for_backward = call.info.side_results and _only_in_side_results(call, outputs)
        for output in outputs:
            if is_for_backward and (output.bad != Bad.NAN or call.info.is_loss):
                # Attention on a GPU pads its log-sums with Inf, and CTC fills its table in part.
                yield output, [Trail(Birth(Kind.DELIBERATE, call, output.bad, for_backward=True))]
            elif role == "allocate":
                birth = Birth(Kind.UNINITIALISED, call, output.bad, garbage=_garbage(output.values))
                yield output, self._labels.get(output.values) or [Trail(birth)]
            elif role == "import":
                yield output, self._labels.get(output.values) or self._imported(call, output)
            else:
                inputs = [] if role == "factory" else self._inputs(call, output)
                trails = self._inherited(call, output, inputs)
                if not trails:
                    trails = born = born or self._born(call, output, outputs, inputs)
                yield output, trails

    def _inputs(self, call: Call, output: Operand) -> list[Operand]:
        inputs = inputs_of(self._session, call, output)
        return [x._replace(bad=Bad.NONE) if self._is_harmless(call, x) else x for x in inputs]

    def _is_harmless(self, call: Call, given: Operand) -> bool:
        """Whether a bad input cannot explain a bad output.

        A backward kernel expects the infinities in its forward's side results, and a custom kernel
        is given new memory in order to fill it.
        """
        births = [trail.birth for trail in self._labels.get(given.values)] if given.bad else []
        if call.custom and given.overwritten and _all_garbage(births):
            return True
        return call.phase == "backward" and any(each.for_backward for each in births)

    def _inherited(self, call: Call, output: Operand, inputs: list[Operand]) -> list[Trail]:
        bad_inputs = [each for each in inputs if each.bad]
        trails = [trail for each in bad_inputs for trail in self.trails_of(call, each)]
        seen = Bad(sum({flag for each in bad_inputs for flag in Bad if flag & each.bad}))
        if all(trail.birth.kind is Kind.DELIBERATE for trail in trails):
            # A mask explains its own infinities, but not a NaN or an overflow beside them.
            new = output.bad & ~seen
            if Bad.NAN in new or new and _is_bad_elsewhere(call, output, bad_inputs):
                return []
        return [trail.through(call, computes(call)) for trail in self._labels.ranked(trails)]

    def trails_of(self, call: Call, operand: Operand) -> list[Trail]:
        """The trails of a bad value that a call was given. It is labelled if it has none yet."""
        trails = self._known(operand)
        if not trails:  # The value was written outside torch, or in a step that was not watched.
            trails = self._awaited(call)
            if not trails and (writer := self._unseen_writer(call, operand)):
                trails = self._written_unseen(writer, operand)
            trails = trails or self._imported(call, operand)
            self._labels.put(operand.values, trails)
        return trails

    def after_custom(self, call: Call, operand: Operand) -> None:
        """Label a bad value that custom code has left, unless a kernel inside it already has."""
        trails = self._known(operand)
        was_filled = self._allocation(operand) is not None and operand.slot.startswith("output")
        births = [trail.birth for trail in trails]
        # A label is stale if the call filled that garbage, or made a NaN of that infinite constant.
        is_stale = all(
            (was_filled and each.kind is Kind.UNINITIALISED and enclosing_custom(each.call) is call)
            or (each.kind is Kind.DELIBERATE and operand.bad == Bad.NAN != each.bad)
            for each in births
        )
        if is_stale or call.family == "Triton" and _all_garbage(births):
            self._labels.put(operand.values, self._written_unseen(call, operand))

    def _known(self, operand: Operand) -> list[Trail]:
        """Its label, unless that is about garbage which has since been overwritten out of sight."""
        trails = self._labels.get(operand.values)
        birth = trails[0].birth if trails else None
        if birth is None or birth.garbage is None or self._allocation(operand) is not birth.call:
            return trails
        if operand.overwritten:
            return trails if operand.bad == birth.bad else []
        return trails if _garbage(operand.values) == birth.garbage else []

    def _allocation(self, operand: Operand) -> Call | None:
        """The call that allocated a tensor in this step, if no kernel has written to it since."""
        result = self._lineage.of(operand.values)
        is_blank = result and result.call.info.role == "allocate"
        return (
            result.call if result and is_blank and result.call.step == self._session.step else None
        )

    def _unseen_writer(self, call: Call, operand: Operand) -> Call | None:
        if not operand.values.untyped_storage().resizable():
            return None  # NumPy shares this memory, so the value is data.
        allocation = self._allocation(operand)
        result = None if operand.values.is_cpu else self._lineage.of(operand.values)
        if result is not None and result.call.info.role == "factory":
            allocation = result.call  # No data reaches a device unseen, so a kernel filled it.
        return enclosing_custom(allocation or call) or allocation

    def _written_unseen(self, writer: Call, operand: Operand) -> list[Trail]:
        """`writer.memo` has the trails of its inputs. An allocation has no known inputs."""
        given: list[Trail] = writer.memo or []
        if writer.family == "Triton":  # Its results are among its arguments.
            given = [trail for trail in given if trail.birth.kind is not Kind.UNINITIALISED]
        elif writer.kind == "kernel":
            given = [Trail(birth) for birth in self._origins.suspects()[:1]]
        is_mask = all(trail.birth.kind >= Kind.DELIBERATE for trail in given)
        if given and not (is_mask and operand.bad == Bad.NAN):
            return [trail.through(writer, True) for trail in self._labels.ranked(given)]
        # -Inf among finite values is usually a mask, whose making could not be seen.
        routine = operand.bad == Bad.NEGATIVE and bool(operand.values.isfinite().any())
        birth = Birth(
            Kind.ACCIDENT, writer, operand.bad, routine, diagnosis=diagnose_unseen(writer)
        )
        return self._register(birth, [operand], [])

    def _awaited(self, call: Call) -> list[Trail]:
        """gloo ends some collectives by copying from a buffer of its own into their output."""
        target = readable(call.args[0]) if call.op == "copy_" else None
        trails = [] if target is None else self._labels.get(target)
        return trails if any(each.birth.kind is Kind.RECEIVED for each in trails) else []

    def _imported(self, call: Call, operand: Operand) -> list[Trail]:
        if operand.bad != Bad.NAN and _is_mask_or_sentinel(self._session, operand.values):
            return _plain_trail(Kind.DELIBERATE, call, operand)
        birth = Birth(Kind.DATA, call, operand.bad, routine=True)
        return self._register(birth, [operand], [])

    def _born(
        self, call: Call, output: Operand, outputs: list[Operand], inputs: list[Operand]
    ) -> list[Trail]:
        given = [value for value in scalars_of(call) if not math.isfinite(value)]
        is_given = any(map(math.isnan, given)) if output.bad == Bad.NAN else bool(given)
        if is_given and not (output.bad == Bad.NAN and self._computes_on_values(call)):
            return _plain_trail(Kind.DELIBERATE, call, output)
        if call.forward is not None and (origin := self._origins.origin_at(call.forward)):
            return [Trail(origin).through(call, True)]  # It follows from the forward's fault.
        routine = _builds_mask(self._session, call, output, inputs) or _only_in_side_results(
            call, outputs
        )
        birth = Birth(Kind.ACCIDENT, call, output.bad, routine)
        birth.is_partial = birth.is_empty_ratio and not output.values.isnan().all()
        return self._register(birth, inputs, [output, *(x for x in outputs if x is not output)])

    def _computes_on_values(self, call: Call) -> bool:
        """Arithmetic with a NaN number spoils values. `torch.ones(n) * nan` only makes a blank."""
        roles = {each.call.info.role for each in self._lineage.parents(call.args)}
        return computes(call) and not (roles and roles <= {"factory", "allocate"})

    def _register(self, birth: Birth, inputs: list[Operand], outputs: list[Operand]) -> list[Trail]:
        call = birth.call
        if call.step != self._step:
            self._step = call.step
            self._described.clear()
        self._described[birth.op_site] += 1
        limit = 1 if call.phase == "optimizer" else DESCRIBED_PER_SITE_AND_STEP
        if self._described[birth.op_site] <= limit and call.selected:
            self._collect_evidence(birth, inputs, outputs)
        if call.forward is None or call.forward.site is not call.site:
            birth.instruction = running_instruction(call)
        self._origins.born(birth)
        return [Trail(birth, was_gradient=birth.phase in ("backward", "optimizer"))]

    def _collect_evidence(
        self, birth: Birth, inputs: list[Operand], outputs: list[Operand]
    ) -> None:
        """Done at once, since the inputs may be changed or freed before a sink is reached."""
        shown = inputs[:MAX_OPERANDS] + outputs[:MAX_OPERANDS]
        birth.operands = [_describe(each) for each in shown]
        if outputs:
            call = birth.call
            birth.diagnosis = diagnose(self._session, self._lineage, call, inputs, outputs[0])
            birth.reproducer = self._reproducers.make(call)
            if not birth.routine:
                birth.upstream = self._earlier_causes(call, birth.diagnosis, inputs)
                self._wider.begin(birth, outputs[0])

    def _earlier_causes(self, call: Call, diagnosis: Diagnosis, inputs: list[Operand]) -> list[Hop]:
        if diagnosis.is_overflow:
            return self._upstream.of_overflow(call, [each.values for each in inputs])
        at_fault = [x for x in inputs if parse_slot(x.slot).position == diagnosis.operand]
        if diagnosis.operand is None or not at_fault:
            return []
        return self._upstream.of_operand(call, at_fault[0].values, diagnosis.at_zero)


def _describe(operand: Operand) -> dict[str, Any]:
    if operand.overwritten:
        was = f"held {operand.bad}" if operand.bad else "was finite"
        summary = f"overwritten by the call; it {was} before"
    else:
        # `session.readings.summary` would load numba, which a few tensors do not repay.
        summary = str(summarize(operand.values, fused=False))
    return {"slot": operand.slot, "summary": summary, "bad": bool(operand.bad)}


def _garbage(values: torch.Tensor) -> tuple[int, int]:
    whole = whole_storage(values)
    whole = whole.float() if whole.element_size() == 1 else whole
    return int(whole.isnan().count_nonzero()), int(whole.isinf().count_nonzero())


def _all_garbage(births: list[Birth]) -> bool:
    return bool(births) and all(each.kind is Kind.UNINITIALISED for each in births)


def _plain_trail(kind: Kind, call: Call, operand: Operand) -> list[Trail]:
    return [Trail(Birth(kind, call, operand.bad), was_gradient=call.phase == "backward")]


def _is_bad_elsewhere(call: Call, output: Operand, bad_inputs: list[Operand]) -> bool:
    """Whether the output is bad at a position where no input is."""
    by_position = call.info.pointwise
    if call.info.name in _BIASED_PRODUCTS:
        by_position = all(each.slot == "input.0" for each in bad_inputs)
    if not by_position or any(each.values is not each.tensor for each in bad_inputs):
        return False
    if any(each.overwritten for each in bad_inputs):
        # The input is gone. These ops keep an infinity's sign, so a new sign is a new overflow.
        return call.info.name in ("add", *_BIASED_PRODUCTS)
    unexplained = ~output.values.isfinite()
    for each in bad_inputs:
        unexplained &= each.values.isfinite()
    return bool(unexplained.any())


def _is_mask_or_sentinel(session: Session, values: torch.Tensor) -> bool:
    # `torch.tensor(inf)` owns resizable memory. A batch that NumPy loaded does not.
    is_literal = values.untyped_storage().resizable()
    values = session.readings.real_values(values)
    return bool(
        is_literal and values.isinf().all() or ((values == 0) | (values == -math.inf)).all()
    )


def _builds_mask(session: Session, call: Call, output: Operand, inputs: list[Operand]) -> bool:
    """Whether -Inf is the log of a 0/1 mask, or a mask constant that ran out of range."""
    intact = [each.values for each in inputs if not each.overwritten and each.values.numel()]
    if output.bad != Bad.NEGATIVE or not output.values.is_floating_point():
        return False
    op = call.info.name
    if op == "log":
        return any(((each == 0) | (each == 1)).all() and each.any() for each in intact)
    # `is_mask_constant` would also excuse a real overflow of float16, whose range ends at -65504.
    floor = -dtype_info(output.values.dtype).largest / 2
    lows = [session.readings.extremes(each)[0] for each in intact] + list(scalars_of(call))
    return op in ("add", "mul", "to_copy", "to", "copy") and any(low <= floor for low in lows)


def _only_in_side_results(call: Call, outputs: list[Operand]) -> bool:
    """Whether only a forward's side results are bad."""
    if call.phase != "forward" or call.written or not isinstance(call.result, tuple):
        return False
    return all(each.slot != "output.0" for each in outputs)
