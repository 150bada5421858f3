"""Puts births and their trails into words, as findings."""

from probe_overflow_check.causes import Diagnosis
from probe_overflow_check.operands import blamed_op
from probe_overflow_check.trails import HOPS_AT_EACH_END, Birth, Kind, Trail
from probe_runner.observing import Call
from probe_runner.plugin import Finding, Settings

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
        if settings.steps:
            finding.details["cause"] += " It may also have been born in a step outside `steps`."
    return finding


def harmless(birth: Birth, level: str, count: int) -> Finding:
    absorber = birth.absorbed_by
    fate = (
        f"{blamed_op(absorber)} absorbed it" if absorber else "it reached no loss, weight or output"
    )
    severity = "info" if birth.routine else "medium"
    finding = _with_evidence(
        severity, "absorbed", f"{_what_happened(birth)}, and {fate}.", birth, level
    )
    finding.details.update(count=count, sent=birth.sent)
    if birth.sent:  # `analyze` words it anew if the value did harm on another rank.
        finding.details["birth"] = _what_happened(birth)
    if absorber is not None:
        finding.details["absorbed_by"] = _hop(absorber, level)
    return finding


def skips(count: int, step: int) -> Finding:
    message = f"A GradScaler skipped {count} step(s) with non-finite gradients, as it is meant to."
    return Finding("info", "scaler_skip", message, step=step, details={"count": count})


def _with_evidence(severity: str, kind: str, message: str, birth: Birth, level: str) -> Finding:
    finding = located(severity, kind, message, birth.call, level)
    finding.phase = birth.phase
    if diagnosis := birth.diagnosis or _CAUSES.get(birth.kind):
        finding.details.update(cause=diagnosis.cause, remedy=diagnosis.remedy)
    if birth.operands is not None:
        finding.details["operands"] = birth.operands
    return finding


def _what_happened(birth: Birth) -> str:
    op = "A tensor" if birth.phase == "data" else blamed_op(birth.call)
    subject = f"The backward of {op}" if birth.phase == "backward" and op != birth.call.op else op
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
    record = call.parent
    while level == "L0" and record is not None and record.kind != "module":
        record = record.parent
    if level == "L1" and record is not None and record.kind != "api":
        record = None
    if record is None:
        # Some kernels run outside any API call, as in `torch.from_numpy` or summing gradients.
        return None if level == "L0" else call.name
    return record.name
