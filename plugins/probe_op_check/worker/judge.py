"""Decides one case: runs the reference and the candidate, and names the first difference."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from probe_op_check.outcome import Outcome, skipped
from probe_op_check.worker import finite_differences
from probe_op_check.worker.accuracy import AccuracyCheck, allowed_multiple, first_wrong
from probe_op_check.worker.evaluate import PARAMETER, Result, error_text, evaluate, raised
from probe_op_check.worker.inputs import Inputs
from probe_op_check.worker.load import Operator, counterparts

_HALVES = ("float16", "bfloat16")


@dataclass
class Evidence:
    """The candidate's result, and the results that it is judged against.

    `truth` is the most precise result. `own` is the reference's in the case's dtype, if there is a
    reference. `trusted` and `again` run the reference and the candidate on nudged inputs.
    """

    inputs: Inputs
    actual: Result
    truth: Result
    own: Result | None
    trusted: Callable[[int], Result]
    again: Callable[[int], Result] | None = None

    @property
    def model(self) -> Result:
        """The result whose shapes and dtypes the candidate must match."""
        return self.own or self.truth


def check(inputs: Inputs) -> Outcome:
    dtypes = {value.dtype for value in inputs.values.values() if torch.is_tensor(value)}
    if torch.float64 in dtypes and _has_truth_elsewhere(inputs):
        return skipped(f"{inputs.device.type} has no float64")
    if "rejected" in inputs.case.traits:
        return _check_rejection(inputs)
    if inputs.subject.reference is None:
        return _check_against_itself(inputs)
    return _check_against_reference(inputs)


def decide(evidence: Evidence) -> Outcome:
    actual = evidence.actual
    if evidence.truth.is_random and (
        evidence.inputs.case.mesh or evidence.inputs.case.has(".layout")
    ):
        return skipped("the random numbers that it draws depend on the layout and the placement")
    if evidence.truth.is_random and _has_truth_elsewhere(evidence.inputs):
        return skipped("in float64 it must run on the CPU, which draws other random numbers")
    if actual.error is not None and actual.phase == "forward":
        return raised(actual.error, "forward")
    fault = (
        _modified(actual, "forward") or _wrong_form(evidence) or _wrong_numbers(evidence, "forward")
    )
    if fault:
        return fault
    if error := evidence.truth.error or evidence.model.error:
        return Outcome(
            gaps=[f"gradients were not checked, as the true one raises {error_text(error)}"]
        )
    if actual.error is not None:
        return raised(actual.error, "backward")
    fault = _modified(actual, "backward") or _wrong_numbers(evidence, "backward")
    return fault or Outcome(phase=actual.phase, gaps=_gaps(evidence))


def _has_truth_elsewhere(inputs: Inputs) -> bool:
    return inputs.widened().device != inputs.device


def _check_rejection(inputs: Inputs) -> Outcome:
    if evaluate(inputs.subject.candidate, inputs, "candidate", slots=()).error is not None:
        return Outcome()
    description = list(inputs.subject.suite.rejected)[int(inputs.case.traits["rejected"])]
    message = f"accepts what it must reject: {description}"
    return Outcome("fail", "not_rejected", message=message, signature=description)


def _check_against_reference(inputs: Inputs) -> Outcome:
    candidate, reference = inputs.subject.candidate, inputs.subject.reference
    assert reference is not None
    own = evaluate(reference, inputs, "reference")
    if own.raised_in("forward"):
        return skipped(f"the reference raises {error_text(own.error)}")
    slots = own.differentiable if own.error is None else []
    truth = evaluate(reference, inputs.widened(), "reference", slots)
    if truth.raised_in("forward"):
        return skipped(f"in float64 the reference raises {error_text(truth.error)}")
    if _shapes(truth) != _shapes(own):
        return skipped("the shapes of the reference's outputs depend on the precision")

    def again(draw: int) -> Result:
        return _renamed(evaluate(candidate, inputs.nudged(draw), "candidate", slots), own)

    def trusted(draw: int) -> Result:
        return evaluate(reference, inputs.nudged(draw), "reference", slots)

    outcome = decide(Evidence(inputs, again(0), truth, own, functools.cache(trusted), again))
    if outcome.kind == "error" and inputs.case.is_empty and _rejects_with_data(reference, inputs):
        return skipped("the reference accepts these arguments only when they are empty")
    return outcome


def _rejects_with_data(reference: Operator, empty: Inputs) -> bool:
    """Some of torch's ops return early on an empty input, before they refuse its dtype."""
    case = empty.case.resized({name: size or 3 for name, size in empty.case.sizes.items()})
    filled = Inputs.make(empty.subject, case)
    return evaluate(reference, filled, "reference", slots=()).error is not None


def _check_against_itself(inputs: Inputs) -> Outcome:
    def trusted(draw: int) -> Result:
        return evaluate(inputs.subject.candidate, inputs.nudged(draw).widened(), "candidate")

    def again(draw: int) -> Result:
        return evaluate(inputs.subject.candidate, inputs.nudged(draw), "candidate")

    truth = trusted(0)
    if truth.raised_in("forward"):
        return skipped(f"in float64 the candidate raises {error_text(truth.error)}")
    if truth.error is not None and not _is_unimplemented(truth.error) and not inputs.case.is_empty:
        return raised(truth.error, "backward")
    actual = again(0)
    if actual.error is not None and inputs.case.dtype in _HALVES:
        return skipped(f"in half precision the candidate raises {error_text(actual.error)}")
    outcome = decide(Evidence(inputs, actual, truth, None, functools.cache(trusted), again))
    return outcome if outcome.failed else finite_differences.check(inputs) or outcome


def _is_unimplemented(error: BaseException) -> bool:
    return "derivative for" in str(error) and "not implemented" in str(error)


def _shapes(result: Result) -> dict[str, Any]:
    return {slot: getattr(output, "shape", None) for slot, output in result.outputs.items()}


def _renamed(result: Result, reference: Result) -> Result:
    """Give a module's parameters the names of the reference's, and drop those that have none."""
    if result.gradients is not None and reference.gradients is not None:
        ours, theirs = (
            {name: x for name, x in each.items() if name.startswith(PARAMETER)}
            for each in (result.gradients, reference.gradients)
        )
        result.gradients = {k: v for k, v in result.gradients.items() if k not in ours}
        result.gradients |= {other: ours[one] for one, other in counterparts(ours, theirs).items()}
    return result


def _modified(actual: Result, phase: str) -> Outcome | None:
    if actual.modified is None or actual.modified[1] != phase:
        return None
    name = actual.modified[0]
    return Outcome(
        "fail", "input_modified", phase, f"modifies {name}", name, details={"slot": name}
    )


def _wrong_form(evidence: Evidence) -> Outcome | None:
    actual, model = evidence.actual.outputs, evidence.model.outputs
    if set(actual) != set(model):
        return _mismatch("wrong_shape", "the outputs", ", ".join(actual), ", ".join(model))
    for slot, wanted in model.items():
        output = actual[slot]
        if torch.is_tensor(output) != torch.is_tensor(wanted) or (output is None) != (
            wanted is None
        ):
            return _mismatch(
                "wrong_dtype", f"{slot} of type", type(output).__name__, type(wanted).__name__
            )
        if not torch.is_tensor(wanted):
            continue
        if output.shape != wanted.shape:
            return _mismatch(
                "wrong_shape", f"{slot} of shape", list(output.shape), list(wanted.shape)
            )
        if evidence.own and output.dtype != wanted.dtype:
            return _mismatch("wrong_dtype", f"{slot} of dtype", output.dtype, wanted.dtype)
    return None


def _mismatch(kind: str, what: str, actual: object, wanted: object) -> Outcome:
    details = {"actual": str(actual), "expected": str(wanted)}
    return Outcome(
        "fail", kind, "forward", f"returns {what} {actual}, not {wanted}", what, details=details
    )


def _wrong_numbers(evidence: Evidence, phase: str) -> Outcome | None:
    def numbers(result: Result) -> dict[str, Any]:
        return result.outputs if phase == "forward" else result.gradients or {}

    actual, again = numbers(evidence.actual), evidence.again
    multiple = allowed_multiple(evidence.inputs, phase, has_reference=evidence.own is not None)
    comparisons = {
        slot: AccuracyCheck(actual[slot], truth, evidence.inputs, multiple)
        for slot, truth in numbers(evidence.truth).items()
        if torch.is_tensor(truth) and slot in actual
    }
    for slot, comparison in comparisons.items():
        comparison.learn(numbers(evidence.own).get(slot) if evidence.own else None)
        _ignore_undefined(evidence, comparison, phase)
        if phase == "backward":
            # Backward often works from the rounded output, as a saturated softmax's does.
            comparison.expect_rounding_of(min(_largest_output(evidence.truth), 1))
    wrong = first_wrong(
        comparisons,
        lambda draw: numbers(evidence.trusted(draw)),
        (lambda draw: numbers(again(draw))) if again else None,
        evidence.inputs.is_tiny,
    )
    return None if wrong is None else _wrong_number(evidence, phase, wrong, comparisons[wrong])


def _largest_output(result: Result) -> float:
    outputs = [result.outputs[slot].abs().nan_to_num(0, 0) for slot in result.differentiable]
    return max((output.max().item() for output in outputs if output.numel()), default=0)


def _ignore_undefined(evidence: Evidence, comparison: AccuracyCheck, phase: str) -> None:
    not_finite = ~comparison.actual.isfinite()
    if phase == "backward":
        comparison.ignore(~comparison.truth.isfinite())
        if not_finite.any() and _left_domain(evidence):
            comparison.ignore(not_finite)
    if (
        evidence.own is None or phase == "backward"
    ) and comparison.scale * comparison.scale > comparison.largest:
        comparison.ignore(not_finite)  # One product on the way to such a value would overflow.


def _left_domain(evidence: Evidence) -> bool:
    """Whether forward rightly gave NaN, or overflowed. Its gradient then means nothing."""
    return any(
        (output.isnan() | (output.isinf() & evidence.truth.outputs[slot].isfinite())).any()
        for slot, output in evidence.actual.outputs.items()
        if torch.is_tensor(output)
    )


def _wrong_number(evidence: Evidence, phase: str, slot: str, comparison: AccuracyCheck) -> Outcome:
    worst = comparison.worst()
    kind = "wrong_value" if phase == "forward" else "wrong_gradient"
    what = f"wrong values in {slot}" if phase == "forward" else f"a wrong gradient for {slot}"
    message = (
        f"gives {what}: {worst['actual']:.7g} at {worst['index']}, not {worst['expected']:.7g} "
        f"(error {worst['error']:.2g}, allowed {worst['allowed']:.2g})"
    )
    if phase == "backward":
        kind = "half_overflow" if comparison.is_overflow else kind
        detached = [
            x for x in evidence.model.differentiable if x not in evidence.actual.differentiable
        ]
        if slot in evidence.actual.unreached:
            message = f"gives no gradient for {slot}"
        message += f", as {', '.join(detached)} is detached from autograd" if detached else ""
    return Outcome("fail", kind, phase, message, slot, details={"slot": slot, **worst})


def _gaps(evidence: Evidence) -> list[str]:
    outputs = [x for x in evidence.truth.outputs.values() if torch.is_tensor(x)]
    gaps: list[str] = []
    if evidence.inputs.case.is_empty:
        return gaps
    if len(outputs) < sum(x is not None for x in evidence.truth.outputs.values()):
        gaps.append("outputs that are neither tensors nor numbers were not compared")
    if any(x.numel() and x.isnan().all() for x in outputs):
        gaps.append("the true output is all NaN, which proves little (a suite can set a range)")
    if (
        evidence.inputs.differentiable
        and not evidence.model.differentiable
        and not evidence.inputs.case.is_empty
    ):
        gaps.append("gradients were not checked, as no output is differentiable")
    if set(evidence.truth.gradients or ()) - set(evidence.actual.gradients or ()):
        gaps.append("the parameters' gradients were not checked, as the modules' shapes differ")
    return gaps
