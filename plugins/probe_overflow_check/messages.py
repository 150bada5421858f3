"""Puts births and their trails into words, as findings."""

from typing import Any

from probe_overflow_check.causes import Diagnosis
from probe_overflow_check.operands import blamed_op
from probe_overflow_check.trails import HOPS_AT_EACH_END, Birth, Kind, Trail
from probe_runner.observing import Call
from probe_runner.plugin import Finding, Settings, counted, dtype_info

_MODULES_NAMED = 4

_CAUSES = {
    Kind.DATA: Diagnosis(
        "The value was already bad when it entered torch: from NumPy, a file or a loader's worker.",
        "Check that batch and its preprocessing, or the checkpoint that was loaded.",
    ),
    Kind.RECEIVED: Diagnosis(
        "Another rank sent the value.",
        "Probe every rank, with no `ranks` filter, to find where it was born.",
    ),
    Kind.DELIBERATE: Diagnosis(
        "A non-finite Python number, or a mask, was never masked out again.",
        "Check where the number comes from. For a mask, leave those positions out of the result.",
    ),
    Kind.UNINITIALISED: Diagnosis(
        "Uninitialised memory was read before it was written.",
        "Allocate with torch.zeros, or initialise all of it.",
    ),
}
_WRITTEN_UNSEEN = " Or code that was not observed wrote it, such as a C++ kernel or a graph."


def located(severity: str, kind: str, message: str, call: Call, level: str) -> Finding:
    finding = Finding.at(call, severity, kind, message, kernel=call.name)
    finding.name, finding.op = _record_name(call, level), blamed_op(call)
    return finding


def origin(trail: Trail, sink: str, step: int, settings: Settings) -> Finding:
    birth = trail.birth
    when = "" if step == birth.call.step or birth.kind is Kind.DATA else f" at step {step}"
    kind = "received" if birth.kind is Kind.RECEIVED else "origin"
    message = f"{_what_happened(birth)}, and it reached {sink}{when}."
    finding = _with_evidence("critical", kind, message, birth, settings.level)
    finding.details.update(
        count=1, sink=sink, sink_step=step, path=_path(trail, sink, settings.level)
    )
    if birth.kind is Kind.DATA:
        # Data may enter torch long before it is used, so report the step that it spoiled.
        finding.step, finding.details["entered_step"] = step, birth.call.step
        if birth.call.info.role != "import":
            finding.details["cause"] += _WRITTEN_UNSEEN
        if settings.steps:
            finding.details["cause"] += " It may also have been born in a step outside `steps`."
    return finding


def harmless(birth: Birth, level: str, count: int) -> Finding:
    absorber = birth.absorbed_by
    fate = (
        f"{blamed_op(absorber)} absorbed it" if absorber else "it reached no loss, weight or output"
    )
    # A division by zero is exact, and `min`, `where` or an index may drop its result on purpose.
    info = absorber.info if absorber else None
    chooses = info and (info.selects or info.compares or info.role == "move")
    is_dropped = chooses and _is_exact(birth)
    # A clamp gives the same in any dtype, but it may be there only because of the overflow.
    is_right = absorber and birth.left_right_result and not absorber.info.name.startswith("clamp")
    severity = "info" if birth.routine or is_dropped or is_right else "medium"
    fate += ". A wider dtype gives the same result" if is_right else ""
    finding = _with_evidence(
        severity, "absorbed", f"{_what_happened(birth)}, and {fate}.", birth, level
    )
    is_overflow = birth.diagnosis is not None and birth.diagnosis.is_overflow
    finding.details.update(count=count, sent=birth.sent, overflow=is_overflow)
    if birth.sent:  # `analyze` words it anew if the value did harm on another rank.
        finding.details["birth"] = _what_happened(birth)
    if absorber is not None:
        finding.details["absorbed_by"] = _hop(absorber, level)
    return finding


def _is_exact(birth: Birth) -> bool:
    return birth.diagnosis is not None and birth.diagnosis.at_zero


def harmful(birth: Birth, what: str, share: float, level: str, count: int) -> Finding:
    absorber = birth.absorbed_by
    hidden = f"{blamed_op(absorber)} hid it" if absorber else "it vanished"
    wrong = f"{100 * share:.3g}% of the values in {what} are" if share < 1 else f"{what} is"
    message = f"{_what_happened(birth)} and {hidden}, but {wrong} wrong, as a wider dtype shows."
    finding = _with_evidence("high", "absorbed", message, birth, level)
    finding.details.update(count=count, wrong_share=share)
    if absorber is not None:
        finding.details["absorbed_by"] = _hop(absorber, level)
    return finding


def constant_in_output(birth: Birth, level: str) -> Finding:
    message = f"{_what_happened(birth)}, and it is in the model's output, perhaps as a blank."
    finding = _with_evidence("medium", "absorbed", message, birth, level)
    finding.details["count"] = 0
    return finding


def skips(count: int, step: int) -> Finding:
    steps = counted(count, "step")
    message = f"A GradScaler skipped {steps} with non-finite gradients, as it is meant to."
    return Finding("info", "scaler_skip", message, step=step, details={"count": count})


def _with_evidence(severity: str, kind: str, message: str, birth: Birth, level: str) -> Finding:
    finding = located(severity, kind, message, birth.call, level)
    finding.phase = birth.phase
    if diagnosis := birth.diagnosis or _CAUSES.get(birth.kind):
        finding.details["cause"] = diagnosis.cause
        # A cure for an earlier cause comes first: the origin's own would only hide that cause.
        remedies = [*(hop.remedy for hop in birth.upstream), _keep_wide(birth), diagnosis.remedy]
        if remedy := next(filter(None, remedies), None):
            finding.details["remedy"] = remedy
    if birth.upstream:
        finding.details["upstream"] = [hop.as_details() for hop in birth.upstream]
    if birth.peaks:
        finding.details["keep_in_float32"] = _headroom(birth)
    if birth.operands is not None:
        finding.details["operands"] = birth.operands
    return finding


def _headroom(birth: Birth) -> list[dict[str, Any]]:
    largest = dtype_info("float16").largest
    return [
        {"module": module, "largest": peak, "headroom": largest / peak}
        for module, peak in birth.peaks.items()
    ]


def _keep_wide(birth: Birth) -> str | None:
    rows = _headroom(birth)
    if not rows:
        return None
    names = [f"{row['module'] or 'the model'} ({row['headroom']:.2g}x)" for row in rows]
    if len(names) > _MODULES_NAMED:
        names[_MODULES_NAMED:] = [f"and {len(names) - _MODULES_NAMED} more in the report"]
    return (
        "Use bfloat16, or keep these modules in float32, each with its headroom in float16: "
        f"{', '.join(names)}."
    )


def _what_happened(birth: Birth) -> str:
    call = birth.call
    op = "A tensor" if birth.phase == "data" else blamed_op(call)
    if birth.kind is Kind.ACCIDENT and call.info.role == "allocate":
        return f"A kernel outside torch wrote {birth.bad} into the result of {op}"
    is_derived = birth.phase == "backward" and (op != call.op or call.kind != "kernel")
    name = "compiled code" if op == "compiled" else op
    subject = f"The backward of {name}" if is_derived else name.replace("compiled c", "Compiled c")
    return {
        Kind.ACCIDENT: f"{subject} made {birth.bad}",
        Kind.DATA: f"{birth.bad} came in with the data",
        Kind.RECEIVED: f"A non-finite value was received in {op}",
        Kind.DELIBERATE: f"{subject} was given {birth.bad} as a constant",
        Kind.UNINITIALISED: f"{op} left {birth.bad} in uninitialised memory",
    }[birth.kind]


def _path(trail: Trail, sink: str, level: str) -> list[str]:
    hops = [_hop(call, level) for call in trail.hops]
    if trail.left_out:
        hops.insert(HOPS_AT_EACH_END, f"{trail.left_out} more calls")
    return [_hop(trail.birth.call, level), *hops, sink]


def _hop(call: Call, level: str) -> str:
    name = _record_name(call, level) if level != "L0" else None
    inside = f" in {call.module}" if call.module else ""
    return f"{name or blamed_op(call)}{inside} (line {call.site.line})"


def _record_name(call: Call, level: str) -> str | None:
    """The name of the record that holds a kernel at this level."""
    if level == "L2":
        return call.name
    record = call if call.kind == "api" else call.parent
    while level == "L0" and record is not None and record.kind != "module":
        record = record.parent
    if level == "L1" and record is not None and record.kind != "api":
        record = None
    if record is None:
        # Some kernels run outside any API call, as in `torch.from_numpy` or summing gradients.
        return None if level == "L0" else call.name
    return record.name
