"""Checks gradients by finite differences. With no reference, nothing else shows a wrong one."""

import itertools
from dataclasses import replace

import torch

from probe_op_check.outcome import Outcome
from probe_op_check.worker.evaluate import Result, evaluate
from probe_op_check.worker.inputs import Inputs

# Small steps suit kinks and steep functions. Large ones suit an operator that works in float32.
_STEPS = (1e-9, 1e-7, 1e-5, 1e-4, 1e-3, 3e-3, 1e-2)
_AGREEMENT = 2e-3


def check(inputs: Inputs) -> Outcome | None:
    # Rounded values tie with each other and land on kinks, where there is no slope to measure.
    names = inputs.differentiable
    moved = {
        k: v * (1 + 1e-3 * inputs.normal(f"{k} offset", v.shape))
        for k, v in inputs.values.items()
        if k in names
    }
    inputs = replace(inputs, values=inputs.values | moved).widened()
    centre = evaluate(inputs.subject.candidate, inputs, "candidate")
    for name in names if centre.gradients is not None else []:
        if outcome := _check_input(inputs, centre, name):
            return outcome
    return None


def _check_input(inputs: Inputs, centre: Result, name: str) -> Outcome | None:
    assert centre.gradients is not None
    direction = inputs.values[name] * inputs.normal(f"{name} direction", inputs.values[name].shape)
    terms = centre.gradients[name] * direction
    claimed, slopes = terms.sum().item(), []
    for step in _STEPS:
        above, below = (_loss(inputs, centre, name, sign * step * direction) for sign in (1, -1))
        slopes.append((above - below).sum().item() / (2 * step))
        margin = _AGREEMENT * max(terms.norm().item(), abs(slopes[-1])) + 1e-6 * above.norm().item()
        if not abs(slopes[-1] - claimed) > margin:  # NaN too, as outside the operator's domain.
            return None
    for slope, other in itertools.pairwise(slopes):
        if abs(slope - other) < 0.01 * abs(slope - claimed):
            message = (
                f"gives a wrong gradient for {name}: along a random direction it has the slope "
                f"{claimed:.6g}, and finite differences in float64 give {slope:.6g}"
            )
            details = {"slot": name, "actual": claimed, "expected": slope}
            return Outcome("fail", "wrong_gradient", "backward", message, name, details=details)
    return None


def _loss(inputs: Inputs, centre: Result, name: str, shift: torch.Tensor) -> torch.Tensor:
    """The terms of the sum whose gradient backward computed."""
    shifted = replace(inputs, values=inputs.values | {name: inputs.values[name] + shift})
    outputs = evaluate(inputs.subject.candidate, shifted, "candidate", slots=()).outputs
    terms = []
    for slot in centre.differentiable:
        output, middle = outputs.get(slot), centre.outputs[slot]
        if output is None or output.shape != middle.shape:
            return torch.tensor(torch.nan)
        term = (output * inputs.upstream(slot, output).conj()).real.double()
        terms.append(term.masked_fill(middle.isinf(), 0).flatten())
    return torch.cat(terms)
