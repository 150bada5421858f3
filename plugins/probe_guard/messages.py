"""The guard's own findings and notes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from probe_runner.plugin import Finding, counted, site_details

if TYPE_CHECKING:
    from probe_guard.case import Case
    from probe_guard.suspects import Suspect

_SUBJECTS = {
    "loss": "The loss",
    "gradient": "A gradient",
    "weight": "A weight",
    "buffer": "A buffer",
    "output": "A model's output",
    "scalar": "A loss or metric that no backward used",
    "written": "A value for a weight",
    "number": "A number that the script read",
}
_PHASES = {"gradient": "backward", "weight": "optimizer"}

UNTAPED_ACTIVATION = (
    "An activation reached the step's loss by a way that is not taped, such as a hook. The replay "
    "took its values as given, and ran no backward through it."
)


def _at(finding: Finding, stack: Sequence[Any]) -> Finding:
    if stack:
        finding.file, finding.line = stack[0][:2]
        finding.details.update(site_details(finding.file, finding.line, stack))
    return finding


def _trace_it(step: int) -> str:
    steps = f"{step - 1}-{step}" if step else step
    return f"Run the script again with task=overflow_check 'steps=[{steps}]' to trace it live."


def why_not(error: Exception | None, tape: Any) -> str:
    if error is not None:
        first_line = str(error).partition("\n")[0].rstrip(".")
        return f"the replay raised {type(error).__name__}: {first_line}"
    return tape.gap or "the replay made no such value"


def unreproduced(suspect: "Suspect", case: "Case", why: str) -> Finding:
    message = f"{_SUBJECTS[suspect.role]} was {suspect.bad}, and a replay could not show why."
    details = {"cause": f"The step was not reproduced: {why}.", "remedy": _trace_it(case.step)}
    phase = _PHASES.get(suspect.role, "forward")
    finding = Finding("critical", "unreproduced", message, None, case.step, phase, details=details)
    is_of_a_backward = suspect.role in ("loss", "gradient") or not case.tape.entries
    return _at(finding, case.stack if is_of_a_backward else case.tape.entries[-1].stack)


def device_failed(case: "Case") -> Finding:
    message = "The device failed in this step, so the step could be neither read nor replayed."
    details = {
        "cause": "A kernel tripped an assert: an index out of range, or a NaN given to a loss.",
        "remedy": _trace_it(case.step),
    }
    return Finding("critical", "device_error", message, None, case.step, details=details)


def spoilt_weight(suspect: "Suspect", name: str, step: int, stack: Sequence[Any]) -> Finding:
    subject = f"Parameter {name}" if name else "A weight"
    message = f"{subject} became {suspect.bad} after finite gradients."
    details = {
        "cause": "An update made the value, and its inputs were gone by the next check.",
        "remedy": _trace_it(step),
    }
    finding = Finding("critical", "unreproduced", message, None, step, "optimizer", details=details)
    return _at(finding, stack)


def compiled_only(case: "Case", place: Any, outcome: Any) -> Finding:
    suspect = case.first("loss", "gradient") or case.suspects[0]
    phase = _PHASES.get(suspect.role, "forward")
    message = f"{_SUBJECTS[suspect.role]} is {suspect.bad} when compiled, and finite when eager."
    is_exact = outcome is not None and place is outcome.first_bad
    where = "The call on this line is the first to give a bad value." if is_exact else ""
    again = "It was not replayed compiled." if outcome is None else "A compiled replay confirms it."
    details = {
        "cause": f"Compiled code computes it differently in the {phase}. {again} {where}".strip(),
        "remedy": "Compile with backend='aot_eager' to tell a fused kernel from a traced graph, "
        "and leave the part at fault out with torch.compiler.disable. If the model draws random "
        "numbers, set torch._inductor.config.fallback_random = True first: eager draws others.",
    }
    finding = Finding("critical", "compiled_only", message, None, case.step, phase, details=details)
    finding.op = place and place.name
    return _at(finding, place.stack if place else case.stack)


def accepted(suspect: "Suspect", step: int) -> str:
    rest = "It is no longer checked" if suspect.bad == "NaN" else "Only a NaN in it counts"
    subject = _SUBJECTS[suspect.role]
    return f"{subject} held a harmless or ignored {suspect.bad} at step {step}. {rest} after that."


def spoilt_by_ignored(step: int) -> str:
    return f"An ignored fault had spoilt the weights by step {step}. Nothing later was checked."


def not_judged(suspect: "Suspect", step: int, why: str) -> str:
    return (
        f"{_SUBJECTS[suspect.role]} held {suspect.bad} at step {step}, and was not traced: {why}."
    )


def skips(count: int, step: int) -> Finding:
    message = f"A GradScaler skipped {counted(count, 'step')} with non-finite gradients."
    return Finding("info", "scaler_skip", message, step=step, details={"count": count})


def spike(name: str, value: float, rise: float, step: int) -> Finding:
    message = f"The {name} rose to {value:.3g}, {rise:.3g} times its peak in the steps before."
    remedy = "Look at that step's batch and learning rate. task.capsule_on_spike=true saves it."
    details = {"count": 1, "last_step": step, "remedy": remedy}
    return Finding("medium", "spike", message, step=step, details=details)


def verified(count: int, with_gradients: bool) -> Finding:
    what = "loss and gradients" if with_gradients else "loss"
    message = f"Replays that gave the run's own {what}, bit for bit: {count:,}."
    return Finding("info", "replay_verified", message, details={"replays": count})


def unverified(step: int, why: str) -> Finding:
    message = f"A replay of this healthy step did not match the run: {why}."
    remedy = "A bad step of this script may not be reproduced. overflow_check traces it live."
    return Finding("medium", "replay_differs", message, step=step, details={"remedy": remedy})


def no_capsule(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"No capsule was saved: {error.strerror}. Free some space, or set output_dir."
    return f"No capsule was saved: {error}."


def left_out(parts: list[str]) -> str:
    return (
        f"The capsule lacks {' and '.join(parts)}, which did not fit task.capsule_budget_mb. "
        "A replay takes the script's own."
    )
