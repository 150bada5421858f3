"""Turns flagged tensors into findings: one for each call site where a fault starts or enters.

A call that only passes a fault on, or a module around the call that made it, is no finding.
"""

import math
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from probe_runner.observing import Call, Session, Summary, leaves
from probe_runner.plugin import Finding, dtype_info
from probe_tensor_check.options import Options
from probe_tensor_check.records import CallRecord, Operand

MAX_SITES = 200
MAX_OPERANDS = 16
# Most gradients have a few values that underflow, and come to no harm.
HARMFUL_UNDERFLOW = 0.1

_TRACE_IT = "task=overflow_check looks at the operands, and says whether it reached the loss."


class Fault(NamedTuple):
    """A kind of bad value. `grade` orders the faults of one `category` from mild to severe.

    A call made a fault if its outputs have a higher grade than its inputs.
    """

    category: str
    grade: int
    kind: str
    severity: str


NAN = Fault("non_finite", 3, "nan", "high")
INF = Fault("non_finite", 2, "inf", "high")
NEG_INF = Fault("non_finite", 1, "neg_inf", "medium")
OVERFLOW = Fault("overflow", 1, "overflow", "medium")
UNDERFLOW = Fault("underflow", 2, "underflow", "medium")
SLIGHT_UNDERFLOW = Fault("underflow", 1, "underflow", "info")

Worst = dict[str, tuple[Fault, Operand]]


def is_flagged(operand: Operand) -> bool:
    summary, lost = operand.summary, operand.lost
    bad = summary.num_nan or summary.num_inf or (lost is not None and any(lost))
    return bool(bad) and not operand.uninitialized


class FaultFinder:
    def __init__(self, session: Session, options: Options) -> None:
        self._session = session
        self._options = options
        self._counts: Counter[Hashable] = Counter()
        self._findings: dict[Hashable, Finding] = {}
        # The worst grade of each category so far in this step: anywhere (None), and in each call.
        self._grades: dict[tuple[str | None, str], int] = {}
        self._last_neg_inf: Call | None = None
        self._stopped = False

    def consider(self, record: CallRecord) -> None:
        inputs, outputs = _worst(record.inputs), _worst(record.outputs)
        if record.call.info.role == "view" and not outputs:
            return  # It does not read the rest of its input, which may be a buffer's unused part.
        for category in {**inputs, **outputs}:
            received = inputs[category][0].grade if category in inputs else 0
            made = category in outputs and outputs[category][0].grade > received
            fault, operand = (outputs if made else inputs)[category]
            self._judge(record, fault, operand, made)

    def device_failed(self, call: Call) -> None:
        """`call` is the last one that was launched. The readings of its step are lost."""
        finding = Finding.at(
            call, "high", "device_error",
            f"The device failed in or before {call.op}, with the step's summaries still on it.",
            seq=0, made_here=True,
            cause="A kernel tripped an assert: an index out of range, or a NaN given to a loss.",
            remedy="task.mode=abort reads each call at once, and stops at the first NaN.",
        )  # fmt: skip
        if "device_error" not in self._findings:
            self._findings["device_error"] = finding
            self._session.report(finding)

    def end_step(self) -> None:
        self._grades.clear()
        self._last_neg_inf = None

    def _judge(self, record: CallRecord, fault: Fault, operand: Operand, made: bool) -> None:
        call = record.call
        key = (call.site.file, call.site.line, call.op, call.phase, fault.category, fault.severity)
        self._counts[key] += 1
        # A backward also reads what its forward saved, which is not among its inputs.
        sources = [call.name, (call.forward or call).name] if made else [None]
        is_new = all(fault.grade > self._grades.get((name, fault.category), 0) for name in sources)
        self._remember(call, fault)
        if fault is NEG_INF and made and is_new:
            self._last_neg_inf = call
        aborts = self._aborts(record, fault, made)
        if key not in self._findings and (aborts or (is_new and self._has_room(fault))):
            self._findings[key] = self._finding(record, fault, operand, made)
        if (finding := self._findings.get(key)) is None:
            return
        finding.details["count"] = self._counts[key]
        self._session.report(finding, key)
        if aborts and not self._session.ignores(finding):
            self._stopped = True
            self._session.stop(
                _with_stack(call, self._message(call, fault, operand, made)), abort=True
            )

    def _remember(self, call: Call, fault: Fault) -> None:
        names: list[str | None] = [None]
        outer: Call | None = call
        while outer is not None:
            names.append(outer.name)
            outer = outer.parent
        for name in names:
            key = (name, fault.category)
            self._grades[key] = max(self._grades.get(key, 0), fault.grade)

    def _aborts(self, record: CallRecord, fault: Fault, made: bool) -> bool:
        """-Inf stops the run where it is computed, and not where a mask is built or applied."""
        if self._options.mode != "abort" or self._stopped:
            return False
        return fault is not NEG_INF or (made and not record.has_infinite_argument)

    def _has_room(self, fault: Fault) -> bool:
        kept = sum(each.severity == fault.severity for each in self._findings.values())
        if kept >= MAX_SITES:
            self._session.note(f"Only the first {MAX_SITES} call sites of a severity are findings.")
        return kept < MAX_SITES

    def _finding(self, record: CallRecord, fault: Fault, operand: Operand, made: bool) -> Finding:
        message = self._message(record.call, fault, operand, made)
        return Finding.at(
            record.call, fault.severity, fault.kind, message,
            seq=record.seq, slot=operand.slot, made_here=made, received=record.call.collective,
            operands=_operands(record),
            share=_affected(fault, operand) / operand.summary.numel,
            **self._explanation(record, fault, operand, made),
        )  # fmt: skip

    def _explanation(
        self, record: CallRecord, fault: Fault, operand: Operand, made: bool
    ) -> dict[str, str]:
        if fault.category != "non_finite":
            target = self._options.target_dtype
            return {"target_dtype": target, **_out_of_range_cause(fault.kind, target)}
        given_inf = any(each.summary.num_inf for each in record.inputs if is_flagged(each))
        details = _non_finite_cause(fault.kind, made, given_inf, operand.summary)
        if fault is not NEG_INF and (source := self._last_neg_inf) and _given_neg_inf(record):
            details["cause"] = (
                f"It was given -Inf, last produced by {source.name} at "
                f"{source.site.file}:{source.site.line}."
            )
        return details

    def _message(self, call: Call, fault: Fault, operand: Operand, made: bool) -> str:
        count, numel = _affected(fault, operand), operand.summary.numel
        amount = f"{count} of {numel} values of {operand.slot} ({100 * count / numel:.3g}%)"
        if fault.category != "non_finite":
            return f"In {call.op}, {amount} would {fault.kind} in {self._options.target_dtype}."
        value = {NAN: "NaN", INF: "+Inf", NEG_INF: "-Inf"}[fault]
        return f"{call.op} {'produced' if made else 'was given'} {value}: {amount}."


def _worst(operands: list[Operand]) -> Worst:
    worst: Worst = {}
    for operand in filter(is_flagged, operands):
        for fault in (NAN, INF, NEG_INF, OVERFLOW, UNDERFLOW, SLIGHT_UNDERFLOW):
            least = HARMFUL_UNDERFLOW * operand.summary.numel if fault is UNDERFLOW else 1
            known = worst.get(fault.category)
            if _affected(fault, operand) >= least and (not known or fault.grade > known[0].grade):
                worst[fault.category] = fault, operand
    return worst


def _affected(fault: Fault, operand: Operand) -> int:
    if fault.category == "non_finite" and operand.excused:
        return 0
    summary = operand.summary
    overflow, underflow = operand.lost or (0, 0)
    counts = {
        "nan": summary.num_nan,
        "inf": summary.num_inf - summary.num_neg_inf,
        "neg_inf": summary.num_neg_inf,
        "overflow": overflow,
        "underflow": underflow,
    }
    return counts[fault.kind]


def _operands(record: CallRecord) -> list[dict[str, Any]]:
    operands = [each for each in record.inputs + record.outputs if not each.uninitialized]
    if len(operands) > MAX_OPERANDS:
        operands = list(filter(is_flagged, operands))[:MAX_OPERANDS]
    return [
        {"slot": each.slot, "summary": str(each.summary), "bad": is_flagged(each)}
        for each in operands
    ]


def _given_neg_inf(record: CallRecord) -> bool:
    return any(each.summary.num_neg_inf for each in record.inputs if is_flagged(each))


def has_infinite_argument(call: Call) -> bool:
    arguments = leaves((call.args, call.kwargs))
    return any(isinstance(value, float) and math.isinf(value) for _, value in arguments)


def _with_stack(call: Call, message: str) -> str:
    frames = [f'  File "{file}", line {line}, in {name}' for file, line, name in call.site.stack]
    return "\n".join([f"{message} That is {call.name}, at step {call.step}.", *reversed(frames)])


def _non_finite_cause(kind: str, made: bool, given_inf: bool, summary: Summary) -> dict[str, str]:
    if not made:
        cause = "It came with the data or the weights, or from a call that has no record."
    elif kind == "nan" and given_inf:
        cause = "Arithmetic on an infinity, such as Inf - Inf or Inf * 0."
    elif kind == "nan":
        cause = "An input is outside the op's domain, as in 0 / 0 or the root of a negative number."
    elif kind == "neg_inf":
        cause = f"A mask, the log of zero, or a result below the range of {summary.dtype}."
    else:
        limit = f"{summary.dtype} ({dtype_info(summary.dtype).largest:.5g})"
        cause = f"A result above the range of {limit}, or a division by zero."
    return {"cause": cause, "remedy": _TRACE_IT}


def _out_of_range_cause(kind: str, target_dtype: str) -> dict[str, str]:
    limits = dtype_info(target_dtype)
    if kind == "overflow":
        return {
            "cause": f"The largest value of {target_dtype} is {limits.largest:.5g}.",
            "remedy": "Keep this op in a wider dtype, or scale its inputs down.",
        }
    return {
        "cause": f"The smallest value of {target_dtype} is {limits.smallest:.3g}.",
        "remedy": "Keep this op in a wider dtype. For gradients, scale the loss with a GradScaler.",
    }
