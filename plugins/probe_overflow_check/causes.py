"""The likely cause of a birth and its remedy, drawn from the kernel and its operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from probe_overflow_check.lineage import Lineage
from probe_overflow_check.operands import Bad, Operand, blamed_op, scalars_of
from probe_overflow_check.upstream import counted_mask
from probe_runner.observing import Call, Session, tensors_in
from probe_runner.plugin import dtype_info, parse_slot

# The position of the argument that each op divides by.
_DENOMINATOR = {"div": 1, "remainder": 1, "fmod": 1, "addcdiv": 2, "reciprocal": 0}
_RUNNING_VARIANCE = 4  # Its position among the arguments of batch norm's kernels.
# Each op's domain, and a call that keeps its input a margin inside it.
_DOMAINS = {
    "acos": ("[-1, 1]", "x.clamp(-1 + {0}, 1 - {0})"),
    "asin": ("[-1, 1]", "x.clamp(-1 + {0}, 1 - {0})"),
    "atanh": ("(-1, 1)", "x.clamp(-1 + {0}, 1 - {0})"),
    "erfinv": ("(-1, 1)", "x.clamp(-1 + {0}, 1 - {0})"),
    "logit": ("(0, 1)", "x.clamp({0}, 1 - {0})"),
    "acosh": ("[1, inf)", "x.clamp_min(1 + {0})"),
    "log1p": ("(-1, inf)", "x.clamp_min(-1 + {0})"),
}
# A margin beside 1 that each dtype can tell from 1.
_MARGINS = {"float16": "1e-3", "bfloat16": "1e-2"}
_DROP_IGNORED = "Drop the samples that have no label, as when truncation leaves only a prompt, "
_STEEP_AT_ZERO = ("sqrt", "rsqrt", "pow", "std", "norm", "linalg_vector_norm", "hypot", "atan2")


class Diagnosis(NamedTuple):
    """`operand` is the position of the argument at fault. With `at_zero`, the fault is a zero.

    There is no `remedy` where none is sure to work.
    """

    cause: str
    remedy: str | None = None
    is_overflow: bool = False
    operand: int | None = None
    at_zero: bool = False


@dataclass
class _BadCall:
    """What the rules look at. In a backward, `op` is the forward op that `kernel` belongs to."""

    session: Session
    lineage: Lineage
    call: Call
    inputs: list[Operand]
    output: Operand

    def __post_init__(self) -> None:
        self.kernel = self.call.info.name
        self.op = blamed_op(self.call)
        self.dtype = dtype_info(self.output.values.dtype)
        self.is_half = self.output.values.dtype is torch.float16
        self.epsilon = "1e-4" if self.is_half else "1e-8"  # float16 rounds 1e-8 to 0.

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


def diagnose_unseen(writer: Call) -> Diagnosis:
    """For a value that no kernel of torch's made. In a backward, a GradScaler may yet cure it."""
    may_be_scaled = writer.phase == "backward"
    if blamed_op(writer) == "compiled":
        cause = "The value was born inside compiled code, from inputs that were finite."
        return Diagnosis(cause, "Run with compile=eager to name the operation.", may_be_scaled)
    cause = "A kernel that writes through an address, as Triton and C++ ones do, made the value."
    return Diagnosis(cause, None, may_be_scaled)


def diagnose(
    session: Session, lineage: Lineage, call: Call, inputs: list[Operand], output: Operand
) -> Diagnosis:
    bad_call = _BadCall(session, lineage, call, inputs, output)
    return next(filter(None, (rule(bad_call) for rule in _RULES)), None) or _overflow(bad_call)


def _given_nan(bad_call: _BadCall) -> Diagnosis | None:
    if not any(map(math.isnan, scalars_of(bad_call.call))):
        return None
    return Diagnosis(f"A Python number that {bad_call.op} was given is NaN already.")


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
    clamp = f"x.clamp_min({bad_call.epsilon})"
    if bad_call.op in _STEEP_AT_ZERO and at_zero:
        return Diagnosis(
            f"The gradient of {bad_call.op} is infinite at zero, and its input holds a zero.",
            f"Keep the input off zero before {bad_call.op}: x + {bad_call.epsilon}, or {clamp}.",
        )
    if bad_call.divides_by_zero:
        return Diagnosis(
            f"The gradient of {bad_call.op} divides by zero. Masking the result, as with "
            "torch.where, hides that in forward only.",
            f"Make the input of {bad_call.op} safe before the call, as with {clamp}.",
        )
    return None


def _logarithm(bad_call: _BadCall) -> Diagnosis | None:
    if bad_call.kernel not in ("log", "log2", "log10", "xlogy"):
        return None
    at_zero = bad_call.output.bad != Bad.NAN
    return Diagnosis(
        f"The log of {'zero' if at_zero else 'a negative number'}.",
        f"Clamp the input with x.clamp_min({bad_call.epsilon}).",
        operand=int(bad_call.kernel == "xlogy"),
        at_zero=at_zero,
    )


def _root(bad_call: _BadCall) -> Diagnosis | None:
    if bad_call.kernel in ("sqrt", "rsqrt", "pow") and bad_call.output.bad == Bad.NAN:
        return Diagnosis(
            f"{bad_call.kernel} of a negative number has no real result.",
            f"If only rounding made it negative, use x.clamp_min({bad_call.epsilon}).",
            operand=0,
        )
    negative_power = bad_call.kernel == "pow" and bad_call.has_below(1, 0) and bad_call.has_zero(0)
    if bad_call.kernel == "rsqrt" or negative_power:
        remedy = _epsilon_remedy(bad_call, "input")
        return Diagnosis(f"{bad_call.kernel} divides by zero.", remedy, operand=0, at_zero=True)
    return None


def _division(bad_call: _BadCall) -> Diagnosis | None:
    if not bad_call.divides_by_zero:
        return None
    position = _DENOMINATOR[bad_call.kernel]
    cause, remedy = "Division by zero.", _epsilon_remedy(bad_call, "denominator")
    divisor = bad_call.lineage.parents(bad_call.call.args[position : position + 1])
    mask = counted_mask(divisor)
    if mask is not None and mask.ignores:
        cause = "Division by a count of labels that is 0: all labels of a sample or batch are -100."
        remedy = _DROP_IGNORED + "or divide by count.clamp_min(1)."
    elif mask is not None:
        cause = "Division by a count that is 0: its mask selects nothing."
        remedy = "Divide by count.clamp_min(1), or skip the term when nothing is selected."
    return Diagnosis(cause, remedy, operand=position, at_zero=True)


def _epsilon_remedy(bad_call: _BadCall, what: str) -> str:
    if bad_call.is_half:
        return f"Use x.float() + 1e-8 as the {what}: half precision loses an epsilon below 6e-8."
    return f"Add an epsilon to the {what}, as in x + 1e-8."


def _domain(bad_call: _BadCall) -> Diagnosis | None:
    if bad_call.op not in _DOMAINS:
        return None
    domain, clamp = _DOMAINS[bad_call.op]
    margin = _MARGINS.get(bad_call.dtype.name, "1e-6")
    return Diagnosis(
        f"An input of {bad_call.op} is outside its domain {domain}, or on its edge.",
        f"Clamp the input to just inside that range, as in {clamp.format(margin)}.",
        operand=0,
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
        fix = "use reduction='sum' and divide by max(count, 1)."
        if bad_call.kernel.startswith("nll_loss") and len(args := bad_call.call.args) == 5:
            labels, ignore_index = args[1], args[4]
            if (labels == ignore_index).all():
                cause = f"All labels of this batch are {ignore_index}, and so are ignored."
                return Diagnosis(f"{cause} Their mean is 0/0.", f"{_DROP_IGNORED}or {fix}")
        cause = "Every target is ignored or has weight 0, so the mean is 0/0."
        return Diagnosis(cause, f"Skip such batches, or {fix}")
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


def _negative_variance(bad_call: _BadCall) -> Diagnosis | None:
    if "batch_norm" not in bad_call.kernel or bad_call.call.phase != "forward":
        return None
    # It is read directly: `argument` skips what the schema marks as overwritten.
    variances = tensors_in(bad_call.call.args[_RUNNING_VARIANCE : _RUNNING_VARIANCE + 1])
    if not any((each < 0).any() for each in variances):
        return None
    cause = "The running variance is negative, so it has no square root."
    return Diagnosis(cause, operand=_RUNNING_VARIANCE)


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
        return Diagnosis(f"{bad_call.kernel} is undefined for some of these operands.", operand=0)
    text = f"{dtype} overflow: the result passes {limit:.5g}, the largest {dtype}."
    remedy = None
    if bad_call.is_half:
        text = f"fp16 overflow: the result passes {limit:.5g}, the largest float16."
        remedy = "Compute this in float32 (x.float()), or use bfloat16."
    if bad_call.kernel in ("exp", "exp2", "expm1", "sinh", "cosh"):
        # Half of the range is left for the products and sums that follow.
        bound = int(math.log(limit) / 2)
        remedy = (
            f"Bound the exponent with x.clamp(-{bound}, {bound}). If this is part of a softmax, "
            "logsumexp, softplus or sigmoid, call that instead."
        )
    return Diagnosis(text, remedy, is_overflow=True)


# The first rule that applies gives the diagnosis.
_RULES: tuple[Callable[[_BadCall], Diagnosis | None], ...] = (
    _given_nan,
    _lost_eps,
    _domain,
    _singular_gradient,
    _logarithm,
    _root,
    _division,
    _masked_row,
    _mask_arithmetic,
    _negative_variance,
    _alignment,
    _empty,
)
