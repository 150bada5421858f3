"""Measures what an overflow did, by running the kernels after it again in a wider dtype.

Each tensor that the overflow has changed gets a shadow: the values that it would have if its dtype
had no largest value. A shadow is rounded as the real tensor is, so that they differ only through
the overflow. The stretch ends where the two agree again, or at a sink, where they are compared.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from probe_overflow_check.operands import Operand, blamed_op, whole_storage
from probe_overflow_check.origins import Origins
from probe_overflow_check.trails import Birth
from probe_runner.observing import (
    Call,
    Rerun,
    Session,
    Site,
    Skip,
    StorageMap,
    Update,
    begin_rerun,
    isolated,
    readable,
    unobserved,
)
from probe_runner.plugin import dtype_info

# A value is wrong if it is off by this share of its own size, and of its tensor's typical size.
_WRONG_FROM = 0.1
# These choose by size, so they go wrong when several large values have become the same Inf.
_CHOOSE_ONE = ("argmin", "argmax", "min", "max")


@dataclass(eq=False)
class _Stretch:
    """`latest` is the last kernel's call with its share of wrong values, if it still had any."""

    birth: Birth
    dtype: torch.dtype
    latest: tuple[Call, float] | None = None
    is_cut_short: bool = False

    def widen(self, dtype: torch.dtype) -> torch.dtype:
        is_narrower = dtype.is_floating_point and dtype.itemsize < self.dtype.itemsize
        return self.dtype if is_narrower else dtype


class _Shadow(NamedTuple):
    """`memory` stands for the whole storage, so that every view of it has a shadow too."""

    stretch: _Stretch
    dtype: torch.dtype
    memory: torch.Tensor

    def of(self, values: torch.Tensor) -> torch.Tensor:
        return self.memory.as_strided(values.shape, values.stride(), values.storage_offset())


class WiderRun:
    """`stretches` is empty unless a value has overflowed in this step."""

    def __init__(self, session: Session, origins: Origins, budget_mb: float) -> None:
        self._session = session
        self._origins = origins
        self._budget = budget_mb * 2**20
        self._shadows: StorageMap[_Shadow] = StorageMap()
        self.stretches: list[_Stretch] = []
        # An overflow in place has lost its inputs, so they are copied the next time its op runs.
        self.overflowed_in_place: set[tuple[Site, str]] = set()
        self._copied: tuple[Call, Rerun | None] | None = None
        self._running: tuple[Call, _Stretch, Rerun] | None = None

    def begin(self, birth: Birth, output: Operand) -> None:
        """Start a stretch at a kernel that has just run, unless its result is bad in any dtype."""
        call, wider = birth.call, dtype_info(output.values.dtype).wider
        if not wider or call.info.random or call.phase == "backward" or output.values.is_complex():
            return
        if self._origins.has_harmed(birth) or self._stretch_of(call):
            return
        if not call.written:
            rerun = self._kept(call)
        else:
            rerun = self._copied[1] if self._copied and self._copied[0] is call else None
            if birth.diagnosis and birth.diagnosis.is_overflow:
                self.overflowed_in_place.add((call.site, call.op))
        if rerun is None:
            return
        stretch = _Stretch(birth, getattr(torch, wider))
        self._follow(call, stretch, rerun)
        shadow = self._shadow(output.values)
        if shadow and (shadow.of(output.values).isfinite() & ~output.values.isfinite()).any():
            self.stretches.append(stretch)
        elif shadow:
            self._shadows.pop(output.values)

    def before_kernel(self, call: Call) -> None:
        self._running = self._copied = None
        reads = call.info.role in ("compute", "copy", "move") or call.op == "copy_"
        if reads and call.phase != "backward" and (stretch := self._stretch_of(call)):
            if rerun := self._kept(call):
                self._running = call, stretch, rerun
            else:
                self._cut_short(stretch)
        elif call.written and (call.site, call.op) in self.overflowed_in_place:
            self._copied = call, self._kept(call)

    def _stretch_of(self, call: Call) -> _Stretch | None:
        """The earliest stretch that has changed an input of the call."""
        shadows = (self._shadow(tensor) for _, tensor in call.inputs)
        stretches = [shadow.stretch for shadow in shadows if shadow]
        return min(stretches, key=lambda each: each.birth.order, default=None)

    def _kept(self, call: Call) -> Rerun | None:
        """The call, ready to be run again, if it can be and the budget allows."""
        needed = 2 * sum(tensor.numel() * tensor.element_size() for _, tensor in call.inputs)
        held = sum(shadow.memory.nbytes for shadow in self._shadows.values())
        if call.custom or needed + held > self._budget:
            return None
        try:
            with unobserved():
                return begin_rerun(call)
        except Skip:
            return None

    def after_kernel(self, call: Call) -> None:
        running, self._running = self._running, None
        if running is not None and running[0] is call:
            self._follow(*running)
        elif call.info.role == "fill":
            for _, tensor in call.written:
                self._overwritten(tensor)

    def _follow(self, call: Call, stretch: _Stretch, rerun: Rerun) -> None:
        try:
            with unobserved():
                results = self._rerun(call, stretch, rerun)
                stretch.latest = None
                for real, wide in results:
                    self._compare(call, stretch, real, wide)
        except (Skip, RuntimeError, TypeError):  # No such kernel or dtype, or no memory.
            self._cut_short(stretch)

    def _rerun(
        self, call: Call, stretch: _Stretch, rerun: Rerun
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor that the kernel returned or wrote, with its wide twin."""
        returned, inputs = rerun.finish(call), []
        for original, values in zip(rerun.originals, rerun.inputs, strict=True):
            shadow = self._shadow(original)
            values = values if shadow is None else shadow.of(original)
            inputs.append(values.to(stretch.widen(values.dtype), copy=rerun.writes))
        with isolated(rerun.autocast), rerun.guarded(inputs):
            pairs = list(zip(returned, rerun.run(inputs, stretch.widen), strict=True))
        hidden = call.written if call.result is None else ()
        return pairs + [(tensor, inputs[rerun.slots[slot]]) for slot, tensor in hidden]

    def _compare(
        self, call: Call, stretch: _Stretch, real: torch.Tensor, wide: torch.Tensor
    ) -> None:
        if not real.numel() or real.shape != wide.shape:
            return
        if not real.is_floating_point():
            self._compare_discrete(call, stretch, real, wide)
            return
        rounded = wide.to(real.dtype).to(wide.dtype)
        wide = torch.where(rounded.isfinite(), rounded, wide)
        self._note_peak(call, stretch.birth, real, wide)
        eps = dtype_info(real.dtype).eps
        if torch.allclose(real.to(wide.dtype), wide, rtol=2 * eps, atol=0, equal_nan=True):
            self._overwritten(real)
            return
        self._keep(stretch, real, wide)
        if share := _wrong_share(real, wide):
            stretch.latest = call, share
            if call.written and (call.phase == "optimizer" or self._is_gradient(call, real)):
                self._harmed(stretch, "a gradient or an update", share)

    def _is_gradient(self, call: Call, tensor: torch.Tensor) -> bool:
        parameters = self._session.parameters().values() if call.module is None else ()
        return any(each.grad is tensor for each in parameters)

    def _compare_discrete(
        self, call: Call, stretch: _Stretch, real: torch.Tensor, wide: torch.Tensor
    ) -> None:
        """Integers and booleans get no shadow, so they are judged where they are made.

        A test such as `isinf` rightly differs in a wider dtype. So a difference counts only if a
        finite input was wrong, or if the kernel had to choose among infinities.
        """
        inputs = [(each, self._shadow(each)) for _, each in call.inputs if each.numel()]
        was_misled = any(shadow and _wrong_share(each, shadow.of(each)) for each, shadow in inputs)
        is_choice = call.info.name in _CHOOSE_ONE and real.dtype is torch.int64
        if was_misled or is_choice and call.args[0].isinf().any():
            share = (real != wide).float().mean().item()
            self._harmed(
                stretch, f"the result of {blamed_op(call)} on line {call.site.line}", share
            )

    def _note_peak(self, call: Call, birth: Birth, real: torch.Tensor, wide: torch.Tensor) -> None:
        """Note the modules whose float16 values come within a factor of 2 of the largest."""
        halves = [wide] if real.dtype is torch.float16 else []
        for _, tensor in call.inputs:
            if tensor.dtype is torch.float16 and (shadow := self._shadow(tensor)):
                halves.append(shadow.of(tensor))
        peaks = [each.nan_to_num(0, 0, 0).abs().max().item() for each in halves if each.numel()]
        if call.module is not None and max(peaks, default=0) > dtype_info("float16").largest / 2:
            birth.peaks[call.module] = max(birth.peaks.get(call.module, 0), *peaks)

    def _keep(self, stretch: _Stretch, real: torch.Tensor, wide: torch.Tensor) -> None:
        shadow = self._shadow(real)
        if shadow is None:
            memory = whole_storage(real).to(wide.dtype, copy=True)
            shadow = self._shadows[real] = _Shadow(stretch, real.dtype, memory)
        shadow.of(real).copy_(wide)

    def _overwritten(self, real: torch.Tensor) -> None:
        """The tensor's own values are right. Other views of its storage may still be wrong."""
        if (shadow := self._shadow(real)) is None:
            return
        if real.numel() == shadow.memory.numel():
            self._shadows.pop(real)
        elif 0 not in real.stride():
            with unobserved():
                shadow.of(real).copy_(real)

    def _shadow(self, tensor: torch.Tensor) -> _Shadow | None:
        shadow = self._shadows.get(tensor) if readable(tensor) is tensor else None
        return shadow if shadow and shadow.dtype is tensor.dtype else None

    def reached(self, tensor: torch.Tensor, sink: str) -> None:
        if self.stretches and tensor.numel() and (shadow := self._shadow(tensor)):
            with unobserved():
                self._harmed(shadow.stretch, sink, _wrong_share(tensor, shadow.of(tensor)))

    def before_update(self, update: Update) -> None:
        """A gradient that is wrong may be too small to show in the weight that it moves."""
        for parameter in update.parameters() if self.stretches and not update.skipped else ():
            if parameter.grad is not None:
                self.reached(parameter.grad, "a gradient")

    def _cut_short(self, stretch: _Stretch) -> None:
        stretch.is_cut_short = True
        self._judge_latest(stretch)

    def _judge_latest(self, stretch: _Stretch) -> None:
        if stretch.latest is not None:
            call, share = stretch.latest
            self._harmed(stretch, f"the result of line {call.site.line}", share)

    def _harmed(self, stretch: _Stretch, what: str, share: float) -> None:
        if share:
            self._origins.harmed(stretch.birth, what, share)

    def step_end(self) -> None:
        for stretch in self.stretches:
            if self._origins.inference_only:  # No event shows what such a script does with it.
                self._judge_latest(stretch)
            stretch.birth.left_right_result = not (stretch.is_cut_short or stretch.latest)
        self.stretches, self._copied = [], None
        self._shadows.clear()


def _wrong_share(real: torch.Tensor, wide: torch.Tensor) -> float:
    """The share of values that are finite and wrong. The other sinks judge NaN and Inf."""
    dtype, true = dtype_info(real.dtype), wide.nan_to_num(0, 0, 0).abs()
    typical = torch.linalg.vector_norm(true).item() / math.sqrt(true.numel())
    # Once two runs differ at all, their rounding errors differ too, and grow with each layer.
    allowed = true.clamp_min(typical) * max(_WRONG_FROM, 32 * dtype.eps) + dtype.smallest_normal
    wrong = ((real - wide).abs() > allowed) & real.isfinite() & wide.isfinite()
    return float(wrong.sum().item() / wrong.numel())
