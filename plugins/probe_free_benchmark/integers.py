"""Finds whole numbers that are too large for their float dtype, where that does harm.

A count that is rounded from 815 to 816 does none, and a position does. So the calls that follow are
made twice more in a finer dtype, from the exact numbers and from the rounded ones, and compared.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from probe_runner.observing import (
    Call,
    Session,
    Skip,
    begin_rerun,
    isolated,
    map_leaves,
    readable,
    tensors_in,
    write_count,
)
from probe_runner.plugin import Finding, dtype_info

# The relative change of a later result from which the rounding has done harm.
HARM = 0.05
MAX_HOPS = 10

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MAKERS = ("arange", "linspace", "tensor", "as_tensor", "asarray", "new_tensor", "full")
# Other ops take integers only as indices, or not at all.
_PROMOTERS = ("add", "sub", "rsub", "mul", "div", "pow", "outer", "einsum", "sin", "cos")


class _Origin(NamedTuple):
    call: Call
    dtype: torch.dtype
    largest: float


@dataclass
class _Twins:
    """A tensor as it would be from the exact numbers, and from the rounded ones."""

    exact: Tensor
    rounded: Tensor
    origin: _Origin
    hops: int = 0
    writes: int | None = None


class LargeIntegers:
    """Call its methods inside `unobserved()`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._twins = WeakIdKeyDictionary()
        self._findings: dict[Hashable, Finding] = {}
        self._given: dict[int, _Twins] = {}

    def follows(self, call: Call) -> bool:
        info = call.info
        if info.random or info.per_item or call.phase != "forward":
            return False
        if len(self._twins) or info.role == "copy" or info.name in _MAKERS:
            return True
        if not (info.multiplies or info.name in _PROMOTERS or info.name == "cumsum"):
            return False
        # Arithmetic on float32 alone rounds no whole number, unless autocast narrows it.
        only_float32 = all(tensor.dtype is torch.float32 for _, tensor in call.inputs)
        return not only_float32 or torch._C._is_any_autocast_enabled()

    def exact(self, tensor: Tensor) -> Tensor | None:
        """The numbers that were rounded to give this tensor, for `task.fix`."""
        twins = self._twins.get(tensor)
        return twins.exact if twins is not None and twins.hops == 0 else None

    def before(self, call: Call) -> None:
        self._given = {}
        for _, tensor in call.inputs if len(self._twins) else ():
            twins = self._twins.get(tensor)
            if twins is not None and twins.writes == write_count(tensor):
                self._given[id(tensor)] = twins

    def after(self, call: Call) -> None:
        given, self._given = self._given, {}
        result = call.outputs[0][1] if call.outputs else None
        if result is None or readable(result) is not result or not result.numel():
            return
        # What is overwritten can be computed again only from its twin.
        if any(id(tensor) not in given for _, tensor in call.written):
            return
        try:
            if given:
                self._follow(call, given)
            elif result.dtype in _FLOATS and call.info.name in _MAKERS:
                self._begin_at_maker(call, result)
            elif result.dtype in _FLOATS:
                self._begin_at_operands(call, result.dtype)
                self._begin_at_sum(call, result)
        except (Skip, RuntimeError, TypeError, IndexError):
            # A rerun may lack a kernel in the finer dtype, or the device may lack that dtype.
            self._session.note(
                f"Large whole numbers were not followed through {call.op}, which could not be run "
                "again in a finer dtype."
            )

    def _begin_at_maker(self, call: Call, result: Tensor) -> None:
        if _magnitude(result) >= _limit(result.dtype):
            exact = _call_again(call, call.args, call.kwargs | {"dtype": torch.float64})[0]
            if twins := _rounding(call, exact, result.dtype):
                twins.rounded = result.detach().to(twins.exact.dtype, copy=True)
                self._keep(result, twins)

    def _begin_at_sum(self, call: Call, result: Tensor) -> None:
        """Small positions are exact until an offset is added, or until they are counted up."""
        adds = call.info.name in ("add", "cumsum") and result.element_size() == 2
        if adds and result not in self._twins and _magnitude(result) >= _limit(result.dtype):
            exact = _rerun(call, {}, torch.float32, lambda twins: twins.exact)[0]
            if twins := _rounding(call, exact, result.dtype):
                self._keep(result, twins)

    def _begin_at_operands(self, call: Call, dtype: torch.dtype) -> None:
        """A cast, a promotion, or autocast."""
        info = call.info
        takes_integers = info.role == "copy" or info.name in _PROMOTERS
        if not (takes_integers or info.multiplies):
            return
        given = {}
        for _, tensor in call.inputs[:1] if info.role == "copy" else call.inputs:
            if _may_be_whole(tensor, dtype) and (twins := _rounding(call, tensor, dtype)):
                given[id(tensor)] = twins
        if given and info.role == "copy":
            (twins,), result = given.values(), call.outputs[0][1]
            twins.exact, twins.rounded = (x.to(result.device) for x in (twins.exact, twins.rounded))
            self._keep(result, twins)
        elif given:
            self._follow(call, given)

    def _follow(self, call: Call, given: dict[int, _Twins]) -> None:
        info, first = call.info, min(given.values(), key=lambda each: each.hops)
        # A total or a loss can be near zero by chance, which makes any change look large.
        if info.sums or info.averages or info.is_loss or first.hops >= MAX_HOPS:
            return
        if info.role not in ("compute", "view", "copy", "move") or call.collective:
            return
        begin_rerun(call)  # It refuses arguments that a second call would disturb.
        finer, computes = first.exact.dtype, info.role == "compute"
        exact = _rerun(call, given, finer, lambda twins: twins.exact)
        rounded = _rerun(call, given, finer, lambda twins: twins.rounded)
        for (_, result), right, wrong in zip(call.outputs, exact, rounded, strict=False):
            if result.is_floating_point() or result.is_complex():
                change = _change(right, wrong) if computes else 0.0
                if change >= HARM:
                    self._report(first.origin, call, f"moves by {change:.0%} of its size")
                else:
                    self._keep(result, _Twins(right, wrong, first.origin, first.hops + computes))
            elif first.hops == 0 and (count := int((right != wrong).sum())):
                self._report(
                    first.origin, call, f"changes in {count:,} of {right.numel():,} places"
                )

    def _keep(self, result: Tensor, twins: _Twins) -> None:
        if twins.exact.shape == result.shape and not isinstance(result, torch.nn.Parameter):
            twins.writes = write_count(result)
            self._twins[result] = twins

    def _report(self, origin: _Origin, victim: Call, harm: str) -> None:
        call, dtype = origin.call, dtype_info(origin.dtype)
        key = call.site, call.op, "large_integers"
        if key not in self._findings:
            where = "" if victim.site.line is None else f" on line {victim.site.line}"
            self._findings[key] = Finding.at(
                call, "high", "large_integers",
                f"{call.op} rounds whole numbers of up to {origin.largest:,.0f} to {dtype.name}, "
                f"and the result of {victim.op}{where} {harm}.",
                dtype=dtype.name, count=0,
                cause=f"{dtype.name} holds every whole number only up to {_limit(origin.dtype):,}.",
                remedy=f"Keep them as integers or in {dtype.wider} until after {victim.op}, "
                "outside autocast. task.fix=true shows the effect.",
            )  # fmt: skip
        self._findings[key].details["count"] += 1
        self._session.report(self._findings[key], key)


def _limit(dtype: torch.dtype) -> int:
    return 2 ** (dtype_info(dtype).fraction_bits + 1)


def _magnitude(values: Tensor) -> float:
    """The largest value. Negative ones do not count, since masks are such numbers."""
    return values.max().item()


def _may_be_whole(tensor: Tensor, dtype: torch.dtype) -> bool:
    """A quick look, which nearly every tensor fails."""
    if tensor.dtype in (dtype, torch.bool) or tensor.is_complex() or readable(tensor) is not tensor:
        return False
    if not tensor.is_floating_point():
        return tensor.numel() > 0 and torch.iinfo(tensor.dtype).max > _limit(dtype)
    is_finer = dtype_info(tensor.dtype).eps < dtype_info(dtype).eps
    return is_finer and tensor.numel() > 0 and _magnitude(tensor) % 1 == 0


def _rounding(call: Call, values: Tensor, dtype: torch.dtype) -> _Twins | None:
    """None unless the large values are whole numbers that change in `dtype`.

    The small ones are left as they are, since a table may have a column of ids among its features.
    """
    if not _limit(dtype) < (largest := _magnitude(values)) <= dtype_info(dtype).largest:
        return None
    fits = largest <= _limit(torch.float32) and dtype is not torch.float32
    exact = values.detach().to(torch.float32 if fits else torch.float64, copy=True)
    is_large = exact > _limit(dtype)
    rounded = torch.where(is_large, exact.to(dtype).to(exact.dtype), exact)
    if not (is_large & (exact != rounded)).any() or (exact[is_large] % 1).any():
        return None
    return _Twins(exact, rounded, _Origin(call, dtype, largest))


def _rerun(
    call: Call, given: dict[int, _Twins], finer: torch.dtype, side: Callable[[_Twins], Tensor]
) -> list[Tensor]:
    def argument(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return finer if value.is_floating_point else value
        if not isinstance(value, Tensor):
            return value
        if id(value) in given:
            return side(given[id(value)]).to(finer, copy=True)
        return value.detach().to(finer if value.is_floating_point() else value.dtype, copy=True)

    args, kwargs = map_leaves((call.args, call.kwargs), argument)
    if call.op in ("float", "half", "bfloat16"):
        return [args[0]]
    return _call_again(call, args, kwargs)


def _call_again(call: Call, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    with isolated({}):  # It hides warnings: the user's own call has given any that is due.
        return tensors_in(call.func(*args, **kwargs))


def _change(right: Tensor, wrong: Tensor) -> float:
    finite = right.isfinite() & wrong.isfinite()
    error, size = (float(each[finite].norm()) for each in (wrong - right, right))
    return error / max(size, error) if error else 0.0
