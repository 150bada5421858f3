"""Finds casts that lose a tensor to a narrow dtype's range: they saturate, or flush to zero."""

import math
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from probe_runner.observing import Call, Session, StorageMap, leaves, readable
from probe_runner.plugin import Finding, dtype_info, is_mask_constant

# The relative error from which the values outside the range have damaged a tensor.
DAMAGED = 0.1
# An outlier hides the others in a norm, so these count too: the share of rows that have lost half
# of their size, and in 8 bits the share of values that became zero.
ROWS_LOST, VALUES_LOST = 0.25, 0.5

_FP8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_LARGEST = {name: dtype_info(name).largest for name in (*_FP8, "float16")} | {"int8": 127.0}
_PIECE = 1 << 20


class _Loss(NamedTuple):
    """Sums of squares, and then counts."""

    size: float
    above: float
    below: float
    nonzero: float
    flushed: float
    rows: float
    rows_lost: float
    negative: float


class Casts:
    """Call its methods inside `unobserved()`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        # A cast to 8 bits usually follows a clamp to its range, which is where the values are lost.
        self._clamped: StorageMap[tuple[float, float]] = StorageMap()
        self._clamping: tuple[float, float] | None = None
        self._counts: Counter[Hashable] = Counter()
        self._findings: dict[Hashable, Finding] = {}

    def follows(self, call: Call) -> bool:
        keeps_dtype = call.info.name in ("clone", "contiguous", "flatten", "reshape")
        return call.info.name in ("clamp", "copy") or call.info.role == "copy" and not keeps_dtype

    def before(self, call: Call) -> None:
        self._clamping = None
        if call.info.name != "clamp" or not call.inputs:
            return
        values, numbers = call.inputs[0][1], leaves((call.args, call.kwargs))
        limits = [x for _, x in numbers if type(x) in (int, float) and x in _LARGEST.values()]
        if limits and _is_plain_float(values):
            sizes = values.float().abs()
            excess = (sizes - limits[0]).clamp_(min=0).norm()
            self._clamping = limits[0], float((excess / sizes.norm()).nan_to_num(0))

    def after(self, call: Call) -> None:
        if not (call.inputs and call.outputs) or call.info.per_item:
            return
        result = call.outputs[0][1]
        if call.info.name == "clamp":
            if self._clamping is not None and call.func is not None:
                self._clamped[result] = self._clamping
            return
        source = call.inputs[-1 if call.info.name == "copy" else 0][1]
        target = dtype_info(result.dtype).name
        if target in _LARGEST and source.dtype != result.dtype and _is_plain_float(source):
            self._check(call, source, target)

    def _check(self, call: Call, source: Tensor, target: str) -> None:
        limit, clipped = self._clamped.get(source) or (None, 0.0)
        if limit == _LARGEST[target] and clipped >= DAMAGED:
            self._report(call, "saturates", target, f"the clamp before it costs {clipped:.0%}")
        elif target != "int8" and (loss := _measure(source, target)).size:
            # A GradScaler lets gradients overflow on purpose, and most rows of one may be tiny.
            forward = call.phase != "backward"
            above, below = (math.sqrt(each / loss.size) for each in (loss.above, loss.below))
            flushed = f"{loss.flushed / loss.nonzero:.0%} of its values become zero"
            if forward and above >= DAMAGED:
                self._report(call, "saturates", target, f"that costs {above:.0%}")
            elif below >= DAMAGED:
                self._report(call, "flushes", target, f"{flushed}, and it loses {below:.0%}")
            elif forward and _hidden_by_outliers(loss, target):
                self._report(call, "flushes", target, flushed)

    def _report(self, call: Call, how: str, target: str, harm: str) -> None:
        key = call.site, call.op, call.phase, how
        self._counts[key] += 1
        if key not in self._findings:
            ends = {
                "saturates": f"The largest value of {target} is {_LARGEST[target]:g}.",
                "flushes": f"The smallest value of {target} is {dtype_info(target).smallest:.2g}.",
            }
            subject = f"The backward of {call.op}" if call.func is None else call.op
            harm += " of the tensor's norm" * harm.endswith("%")
            self._findings[key] = Finding.at(
                call, "high", f"cast_{how}", f"{subject} {how} in {target}: {harm}.",
                dtype=target, cause=ends[how], remedy=_REMEDIES[call.phase == "backward"],
            )  # fmt: skip
        self._findings[key].details["count"] = self._counts[key]
        self._session.report(self._findings[key], key)


_REMEDIES = (
    "Scale the values by their current largest before the cast, or use a dtype with more range.",
    "Scale the loss with a GradScaler, or use bfloat16.",
)


def _is_plain_float(tensor: Tensor) -> bool:
    return readable(tensor) is tensor and tensor.is_floating_point() and tensor.numel() > 0


def _hidden_by_outliers(loss: _Loss, target: str) -> bool:
    # Probabilities, which are never negative, have many values that rightly count for nothing.
    values_lost = target in _FP8 and loss.negative and loss.flushed >= VALUES_LOST * loss.nonzero
    return bool(values_lost or loss.rows_lost >= ROWS_LOST * loss.rows > 0)


def _measure(source: Tensor, target: str) -> _Loss:
    rows = source.detach().reshape(-1, source.shape[-1] if source.dim() else 1)
    parts = rows.split(max(_PIECE // rows.shape[1], 1))
    largest = max(float(_counted(part, target).abs().max()) for part in parts) or 1.0
    sums = sum(_measure_rows(_counted(part, target), target, largest) for part in parts)
    return _Loss(*torch.as_tensor(sums).tolist())


def _counted(rows: Tensor, target: str) -> Tensor:
    """Zeros in place of what was not finite to begin with, and of masks."""
    rows = rows.float().nan_to_num(0, 0, 0)
    return rows.masked_fill_(is_mask_constant(rows), 0) if target == "float16" else rows


def _measure_rows(rows: Tensor, target: str, unit: float) -> Tensor:
    """The fields of `_Loss`. Squares are in `unit`, so that they neither overflow nor vanish."""
    info, sizes = dtype_info(target), rows.abs()
    cast = rows.to(getattr(torch, target)).float()
    errors = ((cast.nan_to_num(0, 0, 0) - rows) / unit).square_()
    squares, below = (
        (rows / unit).square_().sum(1),
        (errors * (sizes < info.smallest_normal)).sum(1),
    )
    nonzero, filled = sizes > 0, (squares > 0) & (rows.shape[1] > 1)
    sums = (
        squares, errors * (sizes > info.largest), below, nonzero, nonzero & (cast == 0),
        filled, filled & (4 * below >= squares), rows < 0,
    )  # fmt: skip
    return torch.stack([each.sum(dtype=torch.float32) for each in sums])
