"""Reads each call's tensors as it runs, and writes and judges them at the step's end."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch.nn import Parameter

from probe_runner.observing import Call, Session, Summary, readable, wait_for_copy
from probe_tensor_check.findings import FaultFinder, has_infinite_argument, is_flagged
from probe_tensor_check.formulas import Formulas, formula_of
from probe_tensor_check.noise import WeightNoise
from probe_tensor_check.options import Options
from probe_tensor_check.outcomes import Outcomes
from probe_tensor_check.records import (
    COLUMNS,
    CallRecord,
    Operand,
    SumTables,
    blank_summary,
    count_lost,
)
from probe_tensor_check.reuse import SummaryReuse
from probe_tensor_check.saving import Saver
from probe_tensor_check.uninitialized import (
    PaddedBuffers,
    UninitializedMemory,
    flag_overwritten,
    flag_views_of_overwritten,
    only_views,
)

# Bounds the memory of a very long step.
MAX_WAITING = 4096
# On the CPU, records are written after this many calls. Older objects would make Python run full
# garbage collections, each of which takes as long as a step.
SHORT_WAIT = 32


@contextlib.contextmanager
def observe(session: Session, options: Options) -> Iterator[None]:
    if options.noise:
        WeightNoise(session, options.noise)
        session.note(f"task.noise moved each weight by {options.noise:.2g} of its value.")
    if options.mode == "all":
        Outcomes(session)
    recorder = CallRecorder(session, options)
    session.subscribe(
        before_call=recorder.before_call,
        after_call=recorder.after_call,
        after_backward=recorder.after_backward,
        step_end=recorder.step_end,
        before_update=recorder.reuse.before_update,
        after_update=recorder.reuse.after_update,
    )
    if options.max_steps is not None:
        _stop_after(session, options.max_steps)
    try:
        yield
    finally:
        recorder.close()


@dataclass(slots=True)
class _Memo:
    formula: Hashable | None
    inputs: list[Operand]


def _stop_after(session: Session, count: int) -> None:
    recorded: set[int] = set()

    def step_ends(step: int) -> None:
        recorded.add(step)
        if len(recorded) >= count or step == session.settings.last_step:
            session.stop(f"the recording ends with step {step}")

    session.subscribe(step_end=step_ends)


class CallRecorder:
    def __init__(self, session: Session, options: Options) -> None:
        self._session = session
        self._mode = options.mode
        self._target = options.target_dtype if options.mode == "overflow" else None
        self._table = session.table("records", COLUMNS)
        self.reuse = SummaryReuse(session)
        self._padded = PaddedBuffers()
        self._uninitialized = UninitializedMemory(session)
        self._saver = Saver(session, options) if options.save_tensors else None
        self._faults = FaultFinder(session, options)
        self._formulas = Formulas(session)
        self._sums = SumTables(session)
        self._seq = itertools.count()
        self._waiting: list[CallRecord] = []
        self._waits_for_device = False
        self._unfinished: Call | None = None

    def before_call(self, call: Call) -> None:
        """Inputs are read now, because the call may overwrite them."""
        self.reuse.before_call(call)
        if call.custom:
            self._uninitialized.before_custom(call)
        call.memo = memo = _Memo(formula_of(call, self._session), [])
        if self._mode == "abort":
            self._judge(self._formulas.release_before(call, memo.formula))
        memo.inputs = self._read_all(call, call.inputs)
        self._unfinished = call
        flag_overwritten(call, memo.inputs)

    def after_call(self, call: Call) -> None:
        memo = call.memo or _Memo(None, [])
        inputs, memo.inputs = memo.inputs, []
        self._unfinished = call.parent
        wait_for_copy(call)
        self.reuse.after_call(call)
        tracking = self._uninitialized.in_use
        self._uninitialized.update(call, tracking and any(each.uninitialized for each in inputs))
        outputs = self._read_all(call, call.outputs)
        self.reuse.call_recorded()
        if self._session.world_size > 1:
            self._padded.flag(call, inputs, outputs)
        record = CallRecord(next(self._seq), call, inputs, outputs, memo.formula)
        record.has_infinite_argument = self._mode == "abort" and has_infinite_argument(call)
        self._waiting.append(record)
        # A view waits for the next call, which may show that it was only made to be overwritten.
        patient = self._waits_for_device or only_views(call)
        if self._mode == "abort" or len(self._waiting) >= (MAX_WAITING if patient else SHORT_WAIT):
            self._write_waiting()
        # An abort waits for a formula's end only in a backward, and for a constant such as a mask.
        held = self._formulas.first_held if self._mode == "abort" else None
        if held is not None and held.phase == "forward" and held.info.role == "compute":
            self._judge(self._formulas.release())

    def after_backward(self) -> None:
        if self._mode == "abort":
            self._judge(self._formulas.release())

    def step_end(self, step: int) -> None:
        self._write_waiting()
        self._judge(self._formulas.release())
        self._formulas.end_step()
        self._faults.end_step()
        self._padded.end_step()
        self._sums.write_if_due()
        if self._saver is not None:
            self._saver.flush()

    def close(self) -> None:
        if self._session.crash is not None:
            self._record_failed_calls()
        self.step_end(self._session.step)
        self._sums.write()
        for pattern in self._saver.patterns.unmatched() if self._saver else ():
            self._session.note(f"task.save_tensors: {pattern!r} matched no record.")

    def _record_failed_calls(self) -> None:
        """Record the inputs of the calls that raised, since a bad value may be why they did."""
        call = self._unfinished
        while call is not None:
            if call.memo and call.memo.inputs:
                self._waiting.append(CallRecord(next(self._seq), call, call.memo.inputs, []))
            call = call.parent

    def _read_all(self, call: Call, slots: list[tuple[str, torch.Tensor]]) -> list[Operand]:
        operands = []
        summary_only = not (self._uninitialized.in_use or self._saver or self._target)
        for slot, tensor in slots:
            kind = type(tensor)
            parameter = kind is not torch.Tensor and (
                kind is Parameter or isinstance(tensor, Parameter)
            )
            operand = Operand(slot, parameter)
            if summary_only:
                operand.summary = self.reuse.summarize(tensor)
            elif (values := readable(tensor)) is not None:
                self._examine(call, operand, tensor, values)
            if operand.summary is None:
                self._note_unreadable(tensor)
            else:
                operands.append(operand)
                self._waits_for_device |= type(operand.summary) is not Summary
        return operands

    def _examine(
        self, call: Call, operand: Operand, tensor: torch.Tensor, values: torch.Tensor
    ) -> None:
        if self._uninitialized.in_use and self._uninitialized.touches(values):
            operand.uninitialized = True
            operand.unless_changed = self._uninitialized.open_questions(values)
            if not operand.unless_changed:
                operand.summary = blank_summary(values)
                return
        operand.summary = self.reuse.summarize(tensor)
        if self._saver is not None:
            sparse = tensor.layout is not torch.strided and not tensor.is_nested
            whole = tensor if sparse else values
            operand.saved = self._saver.save(call.step, call.name, operand.slot, whole)
        if self._target is not None:
            operand.lost = count_lost(values, self._target)

    def _note_unreadable(self, tensor: torch.Tensor) -> None:
        self._session.note(
            f"Some tensors could not be read and have no record: {type(tensor).__name__} of "
            f"{tensor.dtype} on {tensor.device.type} (no values in memory, or an opaque format)."
        )

    def _write_waiting(self) -> None:
        records, self._waiting = self._waiting, []
        try:
            self._complete([each for record in records for each in record.inputs + record.outputs])
        except torch.AcceleratorError:
            launched = [each.call for each in records if each.outputs] or [records[-1].call]
            self._faults.device_failed(launched[-1])
            raise
        flag_views_of_overwritten(records)
        for record in records:
            operands = record.inputs + record.outputs
            if released := self._formulas.release_before(record.call, record.formula):
                self._judge(released)
            if any(map(is_flagged, operands)):
                self._judge(self._formulas.add(record))
            if self._mode != "all":
                operands = [each for each in operands if each.saved or is_flagged(each)]
            for row in record.rows(operands):
                self._table.append(row)
            self._sums.add(record)

    def _judge(self, records: list[CallRecord]) -> None:
        for record in records:
            self._faults.consider(record)

    def _complete(self, operands: list[Operand]) -> None:
        """Fetch what waits on a device."""
        pending = [each for each in operands if type(each.summary) is not Summary]
        if pending:
            summaries = self._session.readings.finish([each.summary for each in pending])
            for operand, summary in zip(pending, summaries, strict=True):
                operand.summary = summary
        for operand in operands:
            if operand.unless_changed:
                self._settle(operand)
        counted = [each for each in operands if each.lost is not None]
        counts = self._session.readings.fetch([each.lost for each in counted])
        for operand, lost in zip(counted, counts, strict=True):
            operand.lost = tuple(lost.tolist())

    def _settle(self, operand: Operand) -> None:
        """The device's summaries have arrived. Equal hashes mean that nothing wrote the memory."""
        pairs = map(self._session.readings.finish, operand.unless_changed)
        operand.uninitialized = all(then.hash == now.hash for then, now in pairs)
        if operand.uninitialized:
            operand.summary = blank_summary(operand.summary)
