"""Puts a difference in the outcome into words, and places it where no single call is to blame."""

from typing import Any

from probe_compare.inputs.outcomes import Named, module_outputs
from probe_compare.inputs.values import Value, error, holds_copies, pooled
from probe_compare.options import NAMES
from probe_compare.outcome.gaps import Gap
from probe_compare.outcome.judge import Fault, OutcomeJudge
from probe_compare.outcome.limits import LEAP, typical
from probe_compare.outcome.pairing import nearest
from probe_compare.tensors.tolerance import NOISE_MARGIN
from probe_runner.plugin import Finding, site_details

MAX_LISTED = 20


def of_fault(judge: OutcomeJudge, fault: Fault) -> Finding:
    explain = {
        "weights": _weights, "missing": _missing, "data": _data, "update": _update, "state": _state,
    }  # fmt: skip
    finding = _results(judge, fault) if fault.kind == "results" else explain[fault.kind](fault)
    if judge.options.exact and finding.kind != "initial_weights":
        finding.kind = "first_difference"
    if fault.gaps[0].role in ("weight", "gradient", "update"):
        finding.details["parameters"] = [gap.value.name for gap in fault.gaps[:MAX_LISTED]]
    return finding


def remarks(judge: OutcomeJudge) -> list[Finding]:
    found = []
    if judge.late_start:
        found.append(of_fault(judge, judge.late_start))
        found[0].severity = "medium"
    if judge.other_weights and not judge.fault:
        found.append(of_fault(judge, judge.other_weights))
        found[-1].severity = "info"
        found[-1].message += " The results agree all the same, on this data."
        del found[-1].details["remedy"]
    if judge.skipped:
        step, side = judge.skipped
        message = (
            f"Only the {NAMES[side]}'s GradScaler skipped the update of step {step}, so the steps "
            "from there on cannot be compared."
        )
        details = {"remedy": "Start the GradScaler from a lower init_scale."}
        found.append(Finding("medium", "skipped", message, step=step, details=details))
    if judge.unused_output and not judge.fault:
        step, gap = judge.unused_output
        message = (
            f"The model's {gap.value.name} differs by {gap.error:.2g} (relative), but only in "
            "values that change neither the loss nor a gradient, such as those of padding."
        )
        found.append(_at(gap.value, "unused_output", message, step, "forward", "medium"))
    return found


def factor_sentence(factor: float | None) -> str:
    return f"every gradient is {f'{factor:#.3g}'.rstrip('.')} times the baseline's"


def _at(
    value: Value,
    kind: str,
    message: str,
    step: int,
    phase: str,
    severity: str = "high",
    **more: Any,
) -> Finding:
    file, line = value.site[0], value.site[1] or None
    return Finding(
        severity, kind, message, value.rank, step, phase, value.name, None, value.module,
        file, line, site_details(file, line) | more,
    )  # fmt: skip


def _weights(fault: Fault) -> Finding:
    first = fault.gaps[0]
    which = (
        f"{len(fault.gaps)} of {fault.total} parameters. The first, {first.value.name}, "
        f"differs by {first.error:.2g} (relative)."
    )
    if fault.step == 0:
        message = f"The initial weights differ in {which}"
        remedy = "Load one checkpoint in both runs, or set one seed (seed=0)."
    else:
        message = f"The weights already differ when step {fault.step} begins, in {which}"
        remedy = "Record both runs from step 0, to see where that began."
    return _at(first.value, "initial_weights", message, fault.step, "forward", remedy=remedy)


def _missing(fault: Fault) -> Finding:
    first = fault.gaps[0]
    message = f"{first.value.name} gets a gradient only in the {NAMES[bool(first.ratio)]}."
    if len(fault.gaps) > 1:
        message += f" In all, {len(fault.gaps)} parameters get one in only one run."
    cause = "It is frozen, or a detach() or no_grad() lies after it."
    return _at(first.value, "missing_gradient", message, fault.step, "backward", cause=cause)


def _data(fault: Fault) -> Finding:
    message = (
        f"The input data differs: over all ranks and micro-batches, step {fault.step} has other "
        f"samples in the two runs, and {_how(fault.gaps[0])}."
    )
    remedy = "Give both runs the same global batch, and check how it is divided among the ranks."
    return _at(
        fault.place or fault.gaps[0].value,
        "input_data",
        message,
        fault.step,
        "forward",
        remedy=remedy,
    )


def _results(judge: OutcomeJudge, fault: Fault) -> Finding:
    verdict, first = judge.steps[fault.step], fault.gaps[0]
    if verdict.forward_differs and verdict.same_data and (place := _first_module(judge, fault)):
        value, size = place
        message = (
            f"The runs part in {value.module or 'the outermost module'}: its values are the first "
            f"to differ, by {size:.2g} (relative), and {_how(first)}."
        )
        return _at(value, "introduced", message, fault.step, "forward", error=size)
    if fault.is_scaled_gradient:
        message = f"In step {fault.step}, {factor_sentence(fault.factor)}."
        cause = (
            "The loss is divided by another number (of ranks, micro-batches or tokens), gradients "
            "are summed and not averaged, or they are clipped to another norm."
        )
        loss = fault.place or first.value
        return _at(
            loss,
            "gradient_scale",
            message,
            fault.step,
            "backward",
            cause=cause,
            factor=fault.factor,
        )
    if first.role != "gradient":
        message = f"In step {fault.step}, {_how(first)}."
        return _at(first.value, _kind(judge, fault), message, fault.step, "forward")
    if verdict.forward_differs and fault.place:
        message = f"In step {fault.step}, the model's outputs differ, and {_how(first)}."
        return _at(fault.place, _kind(judge, fault), message, fault.step, "forward")
    loss_differs = verdict.figures.get("loss", (0.0, 0.0))[0] > judge.limits.rounding
    if (
        loss_differs
        and fault.place
        and len(fault.gaps) >= fault.total
        and "output" in verdict.figures
    ):
        return _loss(fault, fault.place)
    return _gradients(judge, fault)


def _loss(fault: Fault, loss: Value) -> Finding:
    message = (
        f"In step {fault.step}, the model's outputs agree, but the loss and every gradient differ: "
        f"{_how(fault.gaps[0])}."
    )
    cause = (
        "The loss's formula or targets differ. A common case is a mean of means, over ranks or "
        "micro-batches that hold other numbers of tokens."
    )
    return _at(loss, "divergence", message, fault.step, "backward", cause=cause)


def _gradients(judge: OutcomeJudge, fault: Fault) -> Finding:
    """A backward starts at the loss, so the fault lies just after the last module that differs."""
    gradients = [gap for gap in fault.gaps if gap.role == "gradient"]
    ran = module_outputs(judge.sides.plain[1], judge.sides.ranks_of(1)[:1], {fault.step})["output"]
    places: dict[str | None, int] = {path: number for number, path in enumerate(ran)}
    last = max(gradients, key=lambda gap: places.get(gap.value.module, -1))
    which = "Nearest to the loss" if last.value.module in places else "Most of all"
    message = (
        f"In step {fault.step}, {len(gradients)} of {fault.total} gradients differ. "
        f"{which}, {_how(last)}."
    )
    cause = (
        "The loss, compiled code, a backward on the way to this parameter, or what is done to the "
        "gradients before the update (zeroing, accumulation, clipping, averaging over ranks)."
    )
    return _at(last.value, _kind(judge, fault), message, fault.step, "backward", cause=cause)


def _kind(judge: OutcomeJudge, fault: Fault) -> str:
    """A difference that was already most of the way to its limit a step earlier has built up."""
    earlier = judge.steps.get(fault.step - 1)
    return "drift" if earlier and earlier.differs and judge.limits.measured else "divergence"


def _how(gap: Gap) -> str:
    what = {"output": f"the model's {gap.value.name}", "loss": "the loss"}
    subject = what.get(gap.role, f"the gradient of {gap.value.name}")
    noise = f", where rounding-sized noise makes {gap.noise:.1g}" if gap.noise else ""
    return f"{subject} differs by {gap.error:.2g} (relative){noise}"


def _first_module(judge: OutcomeJudge, fault: Fault) -> tuple[Value, float] | None:
    """The first module whose outputs differ, taken over all its calls and ranks."""
    sides, verdict = judge.sides, judge.steps[fault.step]
    steps = {fault.step} if verdict.alike or verdict.trains else judge.pooled_steps
    a, b, *noisy = (
        module_outputs(side, sides.ranks_of(index % 2), steps) if side else {}
        for index, side in enumerate((*sides.plain, *sides.noisy))
    )
    partners = {judge.pairing.path(path): path for path in a["output"]}

    def excess(role: str, path: str) -> float:
        names = partners[path], path
        x, y = (side[role].get(name, []) for side, name in zip((a, b), names, strict=True))
        if not x or not y or not holds_copies(pooled(x), pooled(y)):
            return 0.0
        noise = [
            error(plain, other[role][name])
            for plain, other, name in zip((x, y), noisy, names, strict=True)
            if other and name in other[role]
        ]
        size = error(x, y, same_order=verdict.alike)
        limit = max(
            [judge.limits.rounding, LEAP * fault.earlier, *(NOISE_MARGIN * n for n in noise)]
        )
        return size if size > limit else 0.0

    outputs: Named = b["output"]
    for path in (each for each in outputs if each in partners):
        if size := excess("output", path):
            value = outputs[path][0]
            if path and (arrived := excess("input", path)):  # It was made between two children.
                value.module, size = nearest(path.rpartition(".")[0], partners), arrived
            return value, size
    return None


def _update(fault: Fault) -> Finding:
    ratios = sorted(gap.ratio for gap in fault.gaps)
    ratio, size = ratios[len(ratios) // 2], typical(fault.gaps)
    if not 0 < ratio < 1e30:
        how = "are not zero, as the baseline's are" if ratio else "are zero, unlike the baseline's"
    elif fault.factor or 2 * abs(ratio - 1) > size * max(ratio, 1) > 0.02:
        how = f"are {ratio:.3g} times the baseline's"
    else:
        how = f"differ by {size:.2g}"
    message = (
        f"The update of step {fault.step} differs for {len(fault.gaps)} of {fault.total} "
        f"parameters, although their gradients agree: the candidate's changes {how}."
    )
    cause = "The optimizer, its state, or its settings (learning rate, schedule, weight decay)."
    return _at(fault.gaps[0].value, "optimizer", message, fault.step, "optimizer", cause=cause)


def _state(fault: Fault) -> Finding:
    gap, last = fault.gaps[0], max(fault.history)
    builds_up = bool(fault.history.get(fault.step - 1))
    message = (
        f"{gap.value.name}, which the script keeps from step to step, "
        f"{'drifts apart' if builds_up else 'differs'}: by {gap.error:.2g} (relative) in step "
        f"{fault.step}"
        + (f", and {fault.history[last]:.2g} in step {last}." if last > fault.step else ".")
    )
    cause = (
        "Each write adds a small error. A change below a value's last bit is lost."
        if builds_up
        else "Another formula or setting writes it, such as another momentum."
    )
    kind = "drift" if builds_up else "divergence"
    return _at(
        gap.value, kind, message, fault.step, "forward", cause=cause, error=fault.history[last]
    )
