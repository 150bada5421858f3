"""The likely cause of a birth and its remedy, drawn from the kernel and its operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from probe_overflow_check.operands import Bad, Operand, blamed_op, scalars_of
from probe_runner.observing import Call, Session
from probe_runner.plugin import dtype_info, parse_slot

# The position of the argument that each op divides by.
_DENOMINATOR = {"div": 1, "remainder": 1, "fmod": 1, "addcdiv": 2, "reciprocal": 0}
_DOMAINS = {
    "acos": "[-1, 1]",
    "asin": "[-1, 1]",
    "atanh": "(-1, 1)",
    "erfinv": "(-1, 1)",
    "logit": "(0, 1)",
    "acosh": "[1, inf)",
}
_STEEP_AT_ZERO = ("sqrt", "rsqrt", "pow", "std", "norm", "linalg_vector_norm", "hypot", "atan2")


class Diagnosis(NamedTuple):
    cause: str
    remedy: str
    is_overflow: bool = False


@dataclass
class _BadCall:
    """What the rules look at. In a backward, `op` is the forward op that `kernel` belongs to."""

    session: Session
    call: Call
    inputs: list[Operand]
    output: Operand

    def __post_init__(self) -> None:
        self.kernel = self.call.info.name
        self.op = blamed_op(self.call)
        self.dtype = dtype_info(self.output.values.dtype)
        self.is_half = self.output.values.dtype is torch.float16

    def argument(self, index: int) -> torch.Tensor | None:
        """One positional argument's values, unless it is empty or was overwritten."""
        for each in self.inputs:
            if parse_slot(each.slot).position == index:
                usable = each.values.numel() and not each.overwritten
                return self.session.readings.real_values(each.values) if usable else None
        value = self.call.args[index] if index < len(self.call.args) else None
        return torch.tensor(float(value)) if isinstance(value, int | float) else None

    def has_zero(self, index: int) -> bool:
        values = self.argument(index)
        return values is not None and bool((values == 0).any())

    def has_below(self, index: int, bound: float) -> bool:
        values = self.argument(index)
        return values is not None and self.session.readings.extremes(values)[0] < bound

    @property
    def divides_by_zero(self) -> bool:
        return self.kernel in _DENOMINATOR and self.has_zero(_DENOMINATOR[self.kernel])


def diagnose(session: Session, call: Call, inputs: list[Operand], output: Operand) -> Diagnosis:
    bad_call = _BadCall(session, call, inputs, output)
    return next(filter(None, (rule(bad_call) for rule in _RULES)), None) or _overflow(bad_call)


def _lost_eps(bad_call: _BadCall) -> Diagnosis | None:
    fused = bad_call.kernel.startswith("fused_")
    if (
        bad_call.call.phase == "optimizer"
        and bad_call.is_half
        and (fused or bad_call.divides_by_zero)
    ):
        return Diagnosis(
            "The optimizer's eps is lost in half precision: float16 rounds 1e-8 and small squared "
            "gradients to 0, so the update divides by zero.",
            "Keep the weights in float32 and use autocast, or use bfloat16, or set eps=1e-4.",
        )
    return None


def _singular_gradient(bad_call: _BadCall) -> Diagnosis | None:
    if bad_call.call.forward is None or bad_call.call.forward.site is not bad_call.call.site:
        return None
    if "eig" in bad_call.op or "svd" in bad_call.op:
        return Diagnosis(
            f"The gradient of {bad_call.op} divides by the gaps between eigenvalues or singular "
            "values, and two of them are repeated.",
            "Add a small random diagonal to separate them, or use a Cholesky factor.",
        )
    at_zero = bad_call.divides_by_zero or bad_call.kernel == "pow" and bad_call.has_zero(0)
    if bad_call.op in _STEEP_AT_ZERO and at_zero:
        return Diagnosis(
            f"The gradient of {bad_call.op} is infinite at zero, and its input holds a zero.",
            f"Keep the input off zero before {bad_call.op}: x + 1e-8, or x.clamp_min(1e-8).",
        )
    if bad_call.divides_by_zero:
        return Diagnosis(
            f"The gradient of {bad_call.op} divides by zero. Masking the result, as with "
            "torch.where, hides that in forward only.",
            f"Make the input of {bad_call.op} safe before the call, as with x.clamp_min(1e-8).",
        )
    return None


def _logarithm(bad_call: _BadCall) -> Diagnosis | None:
    if bad_call.kernel not in ("log", "log2", "log10", "log1p", "xlogy"):
        return None
    what = "a negative number" if bad_call.output.bad == Bad.NAN else "zero"
    return Diagnosis(
        f"The log of {what}.",
        "Clamp the input with x.clamp_min(1e-8), or stay in log space with log_softmax, "
        "logsigmoid or a *_with_logits loss.",
    )


def _root(bad_call: _BadCall) -> Diagnosis | None:
    if bad_call.kernel in ("sqrt", "rsqrt", "pow") and bad_call.output.bad == Bad.NAN:
        return Diagnosis(
            f"{bad_call.kernel} of a negative number has no real result.",
            "Clamp the input with x.clamp_min(0): rounding can push a variance below zero.",
        )
    negative_power = bad_call.kernel == "pow" and bad_call.has_below(1, 0) and bad_call.has_zero(0)
    if bad_call.kernel == "rsqrt" or negative_power:
        return Diagnosis(f"{bad_call.kernel} divides by zero.", _epsilon_remedy(bad_call, "input"))
    return None


def _division(bad_call: _BadCall) -> Diagnosis | None:
    if not bad_call.divides_by_zero:
        return None
    return Diagnosis("Division by zero.", _epsilon_remedy(bad_call, "denominator"))


def _epsilon_remedy(bad_call: _BadCall, what: str) -> str:
    if bad_call.is_half:
        return f"Add an epsilon to the {what} in float32: in half precision one below 6e-8 is lost."
    return f"Add an epsilon to the {what}, or clamp it away from zero."


def _domain(bad_call: _BadCall) -> Diagnosis | None:
    if bad_call.op not in _DOMAINS:
        return None
    return Diagnosis(
        f"An input of {bad_call.op} is outside its domain {_DOMAINS[bad_call.op]}, or on its edge.",
        "Clamp the input to just inside that range, as in x.clamp(-1 + 1e-6, 1 - 1e-6).",
    )


def _masked_row(bad_call: _BadCall) -> Diagnosis | None:
    attends = "softmax" in bad_call.kernel or "attention" in bad_call.kernel
    fused_layer = (
        bad_call.kernel == "transformer_encoder_layer_fwd" and bad_call.output.bad == Bad.NAN
    )
    if attends and any(each.bad == Bad.NEGATIVE for each in bad_call.inputs) or fused_layer:
        return Diagnosis(
            "A fully masked row: every score in it is -inf, so softmax divides 0 by 0.",
            "Drop all-padding sequences, or leave one position of each row unmasked, or mask "
            "with torch.finfo(dtype).min.",
        )
    return None


def _empty(bad_call: _BadCall) -> Diagnosis | None:
    if bad_call.output.bad != Bad.NAN:
        return None
    if any(not each.values.numel() for each in bad_call.inputs):
        return Diagnosis(
            f"{bad_call.kernel} of an empty tensor is 0/0.",
            "Skip the term when nothing is selected, or use sum() / max(count, 1).",
        )
    if bad_call.kernel.startswith(("nll_loss", "cross_entropy")):
        return Diagnosis(
            "Every target is ignored (ignore_index) or has weight 0, so the mean is 0/0.",
            "Skip such batches, or use reduction='sum' and divide by max(count, 1).",
        )
    if bad_call.kernel in ("var", "std", "var_mean", "std_mean"):
        return Diagnosis(
            f"{bad_call.kernel} of a single value divides by n - 1 = 0.",
            "Pass correction=0, or make sure that there are two values.",
        )
    return None


def _mask_arithmetic(bad_call: _BadCall) -> Diagnosis | None:
    given_infinity = any(map(math.isinf, scalars_of(bad_call.call)))
    infinite = given_infinity or any(each.bad for each in bad_call.inputs)
    if bad_call.output.bad == Bad.NAN and infinite:
        return Diagnosis(
            "Arithmetic on a mask's or sentinel's infinity: 0 * inf and inf - inf are NaN.",
            "Select with masked_fill or torch.where, or use a finite constant.",
        )
    return None


def _alignment(bad_call: _BadCall) -> Diagnosis | None:
    if "ctc_loss" not in bad_call.kernel:
        return None
    return Diagnosis(
        "A target is too long for its input, so no CTC alignment exists.",
        "Filter such samples, or pass zero_infinity=True.",
    )


def _overflow(bad_call: _BadCall) -> Diagnosis:
    readings, dtype, limit = bad_call.session.readings, bad_call.dtype.name, bad_call.dtype.largest
    values = readings.real_values(bad_call.output.values)
    norms = [readings.wide_norm(each.values) for each in bad_call.inputs if not each.overwritten]
    if (
        bad_call.output.bad == Bad.NAN
        and max(norms, default=0) < limit**0.25
        and not values.isinf().any()
    ):
        return Diagnosis(
            f"{bad_call.kernel} is undefined for some of these operands.",
            "Look at the operands' ranges, and keep them inside the op's domain.",
        )
    text = f"{dtype} overflow: the result passes {limit:.5g}, the largest {dtype}."
    if bad_call.kernel in ("exp", "exp2", "expm1", "sinh", "cosh"):
        remedy = "Subtract the maximum first, or use logsumexp, softplus or sigmoid."
    elif bad_call.is_half:
        text = f"fp16 overflow: the result passes {limit:.5g}, the largest float16."
        remedy = "Compute this in float32 (x.float()), use bfloat16, or scale the inputs down."
    else:
        remedy = (
            "Find why the inputs are so large: unscaled data, an outlier or a high learning rate."
        )
    return Diagnosis(text, remedy, is_overflow=True)


# The first rule that applies gives the diagnosis.
_RULES: tuple[Callable[[_BadCall], Diagnosis | None], ...] = (
    _lost_eps,
    _domain,
    _singular_gradient,
    _logarithm,
    _root,
    _division,
    _masked_row,
    _mask_arithmetic,
    _alignment,
    _empty,
)
