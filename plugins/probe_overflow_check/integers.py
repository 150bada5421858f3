"""Notices integers that wrap around, which leaves a wrong value and no NaN or Inf."""

import torch

from probe_overflow_check.operands import blamed_op, scalars_of
from probe_runner.observing import Call, Session, map_leaves, readable, unobserved
from probe_runner.plugin import dtype_info

_NARROW = frozenset({torch.int8, torch.uint8, torch.int16, torch.int32})
# Indices are int64 and are everywhere, so in int64 only these ops are checked.
_OUTGROW_INT64 = ("pow", "prod", "cumprod")

_CASTS = ("to_copy", "copy")
_GROW_AT_MOST_TO_A_SQUARE = ("add", "sub", "rsub", "mul", "neg", "abs")
_GROW = (*_GROW_AT_MOST_TO_A_SQUARE, "pow", "sum", "cumsum", "prod", "cumprod", "mm", "bmm", "dot")


def may_wrap(call: Call, dtype: torch.dtype) -> bool:
    return dtype in _NARROW or dtype is torch.int64 and call.info.name in _OUTGROW_INT64


def wrap_around(session: Session, call: Call, dtype: torch.dtype) -> str | None:
    """A sentence if the kernel's true result does not fit its dtype. Its inputs must be intact."""
    name, limits = call.info.name, torch.iinfo(dtype)
    if name not in _CASTS and name not in _GROW or call.custom:
        return None
    inputs = [tensor for _, tensor in call.inputs]
    if not inputs or any(readable(each) is not each or not each.numel() for each in inputs):
        return None
    with unobserved():
        if name in _CASTS:
            low, high = session.readings.extremes(inputs[-1])
        elif _surely_fits(session, call, inputs, limits):
            return None
        else:
            low, high = session.readings.extremes(_in_float32(call))
    if limits.min - 1 < low and high < limits.max + 1:
        return None
    worst = high if high > limits.max else low
    return (
        f"{blamed_op(call)} wrapped around: its true result reaches {worst:.6g}, and "
        f"{dtype_info(dtype).name} holds {limits.min:.10g} to {limits.max:.10g}."
    )


def _surely_fits(
    session: Session, call: Call, inputs: list[torch.Tensor], limits: torch.iinfo
) -> bool:
    if call.info.name not in _GROW_AT_MOST_TO_A_SQUARE or limits.min == 0:
        return False
    bounds = [bound for each in inputs for bound in session.readings.extremes(each)]
    largest = max(map(abs, [*bounds, *scalars_of(call)]))
    return bool(largest * (largest + 1) <= limits.max)


def _in_float32(call: Call) -> torch.Tensor:
    def widen(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(torch.float32, copy=True)
        return torch.float32 if isinstance(leaf, torch.dtype) else leaf

    args, kwargs = map_leaves((call.args, call.kwargs), widen)
    result: torch.Tensor = call.func(*args, **kwargs)
    return result
