"""Puts results into words: a finding for each cause of failure, and a verdict for each suite."""

import shlex
import sys
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from probe_op_check.cases.case import Case, sizes_text
from probe_op_check.options import Options
from probe_op_check.runner import CaseResult, FailureGroup, SuiteResult
from probe_op_check.targets import Target
from probe_runner.plugin import Finding, escaped, listed, site_details

_SEVERITIES = {"crash": "critical", "hang": "critical", "half_overflow": "medium"}
_REMEDIES = {
    "hang": "If it is only slow, as when it compiles at its first call, raise task.timeout.",
    "half_overflow": "Compute backward in float32, or leave float16 out of task.dtypes.",
    "input_modified": "Write to a copy: the caller, and autograd, may still need the tensor.",
    "missing_sharding_rule": (
        "Register one with torch.distributed.tensor.experimental.register_sharding, or build the "
        "operator from ops that have one. Make new tensors from an input, as with torch.ones_like."
    ),
}


def findings_of(checked: SuiteResult, options: Options, seed: int) -> list[Finding]:
    findings = [_fault(checked, cause, options, seed) for cause in checked.causes]
    return findings + _too_slow(checked, options, seed)


def _fault(checked: SuiteResult, cause: FailureGroup, options: Options, seed: int) -> Finding:
    case, outcome = cause.smallest.case, cause.smallest.outcome
    message = (
        f"{checked.name} {outcome.message.rstrip('.')}. Case: {_case_text(cause.description)}."
    )
    if case.mesh:
        message += f" It {verdict(checked)}." if checked.unsharded else ""
    # Only the timing runs under DDP, so a command for the case alone would not show the failure.
    is_ddp = options.ddp_ranks and cause.smallest in checked.timed
    details = {
        "case": cause.description,
        "cause": _likely_cause(checked, cause),
        "remedy": _REMEDIES.get(outcome.kind),
        "verdict": verdict(checked),
        "count": len(cause.failures),
        "failing": list(dict.fromkeys(each.label for each in cause.failures)),
        "command": rerun_command(checked, options, seed, None if is_ddp else case),
        **outcome.details,
    }
    site = (outcome.file, outcome.line) if outcome.file else checked.site
    finding = _finding(checked, outcome.kind, outcome.phase, message, site, details)
    finding.rank = outcome.rank
    return finding


def _too_slow(checked: SuiteResult, options: Options, seed: int) -> list[Finding]:
    rows = [(each.case, row) for each in checked.timed for row in each.outcome.timings]
    slow = [
        pair for pair in rows if options.min_speedup and pair[1]["speedup"] < options.min_speedup
    ]
    if not slow:
        return []
    case, row = min(slow, key=lambda pair: pair[1]["speedup"])
    message = (
        f"{checked.name} is below task.min_speedup={options.min_speedup:g} in {len(slow)} of "
        f"{len(rows)} timings. The lowest is {row['speedup']:.3g}x ({row['low']:.3g} to "
        f"{row['high']:.3g}) at {sizes_text(case.sizes) or 'its fixed size'}, on {checked.device}."
    )
    details = {
        "case": row["case"],
        "speedup": row["speedup"],
        "spread": [row["low"], row["high"]],
        "device": checked.device,
        "count": len(slow),
        "command": rerun_command(checked, options, seed, None),
    }
    return [_finding(checked, "too_slow", row["phase"], message, checked.site, details)]


def _finding(
    checked: SuiteResult, kind: str, phase: str, message: str, site: Any, details: dict[str, Any]
) -> Finding:
    file, line = site
    return Finding(
        _SEVERITIES.get(kind, "high"),
        kind,
        message,
        phase=phase,
        name=checked.name,
        op=checked.name,
        file=file,
        line=line,
        details={k: v for k, v in details.items() if v is not None} | site_details(file, line),
    )


def _case_text(case: dict[str, Any]) -> str:
    parts = [case["dtype"]]
    for index, name in enumerate(case["inputs"]):
        words = [name, str(case["shapes"][index])]
        words += [case["layouts"][index]] if case["layouts"][index] != "contiguous" else []
        parts.append(" ".join(words + (case["placements"][index] if case["mesh"] else [])))
    parts += [f"{name}={value}" for name, value in case["arguments"].items()]
    return ", ".join(parts + ([f"mesh {case['mesh']}"] if case["mesh"] else []))


def _likely_cause(checked: SuiteResult, cause: FailureGroup) -> str:
    """What the failing cases have in common, and the passing ones lack."""
    cases = [each.case for each in cause.failures]
    peers = ran(checked.sharded if cases[0].mesh else checked.unsharded)
    passing = [each.case for each in peers if not each.outcome.failed]
    dtypes = {case.dtype for case in cases}
    conditions = {
        "on empty inputs": lambda case: case.is_empty,
        "when a dimension has size 1": lambda case: 1 in case.sizes.values(),
        "on non-contiguous inputs": lambda case: case.has(".layout"),
        "when an input is broadcast": lambda case: case.has(".broadcast"),
        "when an input needs no gradient": lambda case: case.has(".grad"),
        "on long axes": lambda case: max(case.sizes.values(), default=0) > 32,
        "on more than one rank": lambda case: case.ranks > 1,
        f"in {' and '.join(sorted(dtypes))}": lambda case: case.dtype in dtypes,
    }
    only = [
        k
        for k, holds in conditions.items()
        if all(map(holds, cases)) and not all(map(holds, passing))
    ]
    if only and cause.smallest.outcome.kind != "not_rejected":
        return f"It fails in this way only {', '.join(only)}."
    return f"It fails in this way on: {listed((each.label for each in cause.failures), 4)}."


def verdict(checked: SuiteResult) -> str:
    """Such as: passes unsharded; forward passes sharded; backward fails under every placement."""
    while_timed = [cause.smallest for cause in checked.causes if cause.smallest in checked.timed]
    unsharded = ran([*checked.unsharded, *while_timed])
    sharded = ran(checked.sharded)
    clauses = []
    if unsharded:
        clauses.append(_unsharded(unsharded, " unsharded" if checked.sharded else ""))
    if sharded:
        clauses += _sharded(sharded)
    return "; ".join(clauses) or "was not checked"


def ran(tried: Iterable[CaseResult]) -> list[CaseResult]:
    return [each for each in tried if each.outcome.status != "skip"]


def _failing(tried: list[CaseResult], phase: str) -> list[CaseResult]:
    return [each for each in tried if each.outcome.failed and each.outcome.phase == phase]


def _unsharded(tried: list[CaseResult], where: str) -> str:
    phases = [phase for phase in ("forward", "backward") if _failing(tried, phase)]
    if not phases:
        return f"passes{where}"
    if all(each.outcome.kind == "half_overflow" for each in tried if each.outcome.failed):
        return f"passes{where}, but for gradients that overflow in float16"
    return f"fails{where} in {' and '.join(phases)}"


def _sharded(tried: list[CaseResult]) -> list[str]:
    forward, backward = _failing(tried, "forward"), _failing(tried, "backward")
    if not forward and not backward:
        return ["passes sharded"]
    clauses = [f"forward fails {_under(forward, tried)}" if forward else "forward passes sharded"]
    if backward:
        reached = [each for each in tried if each.outcome.phase == "backward"]
        clauses.append(f"backward fails {_under(backward, reached)}")
    return clauses


def _under(failures: list[CaseResult], tried: list[CaseResult]) -> str:
    labels = [each.label for each in failures]
    if set(labels) == {each.label for each in tried}:
        return "under every placement"
    simplest = min(len(each.case.mesh) for each in failures)
    evens = {label: label.removeprefix("uneven ") for label in labels}
    shown = [each.label for each in failures if len(each.case.mesh) == simplest]
    names = (evens[label] if evens[label] in labels else label for label in shown)
    return f"under {listed(names, 4)}"


_CHECK_KEYS = ("device", "backward", "tolerance", "timeout")
_SPEED_KEYS = ("dtypes", "sizes", "min_speedup", "ddp_ranks")


def rerun_command(checked: SuiteResult, options: Options, seed: int, case: Case | None) -> str:
    """A shell command that repeats one case, or the timing if `case` is None, from any folder."""
    keys: dict[str, Any] = {"suite": checked.suite, "inputs": options.inputs or None}
    for key in ("candidate", "reference"):
        if name := getattr(options, key):
            keys[key] = str(Target.of_function(key, name))
    defaults = Options()
    for key in _CHECK_KEYS if case else (*_CHECK_KEYS, *_SPEED_KEYS):
        if getattr(options, key) != getattr(defaults, key):
            keys[key] = getattr(options, key)
    keys["case"] = case and str(case)
    overrides = [
        f"task.{key}={_for_hydra(value)}" for key, value in keys.items() if value is not None
    ]
    program = [sys.executable, "-m", "probe_runner", "task=op_check"]
    return shlex.join([*program, *overrides, f"seed={seed}"])


def _for_hydra(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_for_hydra, value))}]"
    if isinstance(value, str):
        return QuotedString(escaped(value), Quote.double).with_quotes()
    return str(value).lower()
