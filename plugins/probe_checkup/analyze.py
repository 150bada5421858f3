"""Joins the members' findings into one list: each fault once, and a cause before its effects."""

import heapq
import itertools
from collections.abc import Mapping
from dataclasses import replace

from probe_checkup.sections import sections, verdict
from probe_runner.plugin import Analysis, Finding

# What members say of the call that made a NaN or Inf. At one source line they mean one fault.
NONFINITE = {
    ("overflow_check", "origin"),
    ("overflow_check", "absorbed"),
    ("tensor_check", "nan"),
    ("tensor_check", "inf"),
    ("tensor_check", "neg_inf"),
}

# For a cause, the findings that are only its effects when they come in its step or later.
EFFECTS = {
    ("overflow_check", "origin"): {
        ("grad_probe", "nonfinite_gradient"),
        ("grad_probe", "all_steps_skipped"),
        ("tensor_check", "nan"),
        ("tensor_check", "inf"),
    },
    ("tensor_check", "nan"): {("grad_probe", "nonfinite_gradient")},
    ("tensor_check", "inf"): {("grad_probe", "nonfinite_gradient")},
    ("train_check", "parameter_not_optimized"): {
        ("grad_probe", "never_updated"),
        ("grad_probe", "no_gradient"),
    },
    ("train_check", "discarded_gradients"): {
        ("grad_probe", "no_gradient"),
        ("grad_probe", "zero_gradient"),
    },
    ("train_check", "misplaced_clipping"): {("grad_probe", "update_too_small")},
    ("train_check", "ddp_bypassed"): {
        ("grad_probe", "replica_gradients"),
        ("grad_probe", "replica_weights"),
    },
}


def combine(members: Mapping[str, Analysis]) -> Analysis:
    findings = each_fault_once(in_order([each.findings for each in members.values()]))
    members = _without_ignored_effects(members, findings)
    notes = [f"{name}: {note}" for name, each in members.items() for note in _notes(each)]
    checked = any(not each.failure for each in members.values())
    summary = "; ".join(f"{name}: {verdict(each)}" for name, each in members.items()) + "."
    failure = None if checked else "No member could check anything. The notes say why."
    return Analysis(findings, sections(members), notes, summary, failure)


def _without_ignored_effects(
    members: Mapping[str, Analysis], findings: list[Finding]
) -> dict[str, Analysis]:
    """What was folded into an ignored finding must not count in its own member's verdict."""
    accepted = {
        (other["task"], other["message"])
        for finding in findings
        if "ignored" in finding.details
        for other in finding.details.get("also_found", [])
    }
    return {
        name: replace(
            each, findings=[f for f in each.findings if (name, f.message) not in accepted]
        )
        for name, each in members.items()
    }


def _notes(analysis: Analysis) -> list[str]:
    reason = analysis.failure and analysis.failure.partition("\n")[0]
    return [f"no verdict. {reason}", *analysis.notes] if reason else analysis.notes


def in_order(members: list[list[Finding]]) -> list[Finding]:
    """By severity and then by time. A member's own order stands, as it knows its own causes."""
    ordered: list[Finding] = []
    for severity in ("critical", "high", "medium", "info"):
        lists = [[each for each in found if each.severity == severity] for found in members]
        ordered += heapq.merge(*lists, key=lambda finding: finding.moment)
    return ordered


def each_fault_once(findings: list[Finding]) -> list[Finding]:
    """Fold a finding into another member's finding that explains it. The list is in order."""
    kept = {id(each): replace(each, details=dict(each.details)) for each in findings}
    for cause, other in itertools.product(filter(_can_explain, findings), findings):
        if id(cause) in kept and id(other) in kept and _explains(cause, other):
            also = kept[id(cause)].details.setdefault("also_found", [])
            also.append({"task": other.task, "kind": other.kind, "message": other.message})
            also += kept.pop(id(other)).details.get("also_found", [])
    return list(kept.values())


def _can_explain(finding: Finding) -> bool:
    return _label(finding) in NONFINITE or _label(finding) in EFFECTS


def _explains(cause: Finding, other: Finding) -> bool:
    if cause.task == other.task:
        return False
    if _label(other) in EFFECTS.get(_label(cause), ()):
        is_later = (other.step or 0) >= (cause.step or 0)
        return is_later and (cause.task != "train_check" or _is_same_fault(cause, other))
    same_line = cause.file is not None and (cause.file, cause.line) == (other.file, other.line)
    both_nonfinite = {_label(cause), _label(other)} <= NONFINITE
    return same_line and both_nonfinite and cause.reaches(other.severity)


def _is_same_fault(cause: Finding, other: Finding) -> bool:
    """A layer that is cut off from the loss is a fault of its own, whatever else the loop does."""
    if other.kind in ("no_gradient", "zero_gradient"):
        is_left_in_optimizer = cause.kind == "parameter_not_optimized" and other.module is None
        if not (is_left_in_optimizer or cause.details.get("applied_nothing")):
            return False
    return cause.reaches(other.severity)


def _label(finding: Finding) -> tuple[str, str]:
    return finding.task or "", finding.kind
