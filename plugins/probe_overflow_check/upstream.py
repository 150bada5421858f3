"""Looks behind a birth for earlier causes whose values were still finite."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from probe_overflow_check.lineage import Lineage, Result, value_ancestors
from probe_overflow_check.operands import blamed_op
from probe_runner.observing import Call, Session, readable

_MAX_HOPS = 4
_MAX_CHAIN = 1024
# A factor by which one op, or one line over the steps, must raise values to count as a cause.
_RAISED = 30
# Weights and normalised data stay far below this.
_LARGE = 100
# In exact arithmetic these never give zero.
_NEVER_ZERO = ("exp", "exp2", "softmax", "safe_softmax", "sigmoid")


class Hop(NamedTuple):
    """An earlier cause. If it has a `remedy`, the origin's own would only hide the fault."""

    call: Call
    message: str
    remedy: str | None = None

    def as_details(self) -> dict[str, Any]:
        call = self.call
        place = {"file": call.site.file, "line": call.site.line, "step": call.step}
        return {**place, "op": blamed_op(call), "message": self.message}


class Upstream:
    def __init__(self, session: Session, lineage: Lineage) -> None:
        self._session = session
        self._lineage = lineage

    def of_overflow(self, call: Call, inputs: list[torch.Tensor]) -> list[Hop]:
        """Follow the largest operand back, to where it became large."""
        start, named = self._lineage.parents(inputs), self._named_tensors()
        hops = [*_wraps(start)]
        parents, step = start, call.step
        for _ in range(_MAX_CHAIN):
            finite = [each for each in parents if 0 < each.norm < math.inf]
            if not finite:
                break
            largest = max(finite, key=lambda each: each.norm)
            grown = [hop for each in finite if (hop := self._growth(each, step))]
            if grown:
                lines = {hop.call.site[:2] for hop in grown}
                nearer = [hop for hop in hops if hop.call.site[:2] not in lines]
                return _distinct(nearer)[: _MAX_HOPS - 1] + _distinct(grown)[:1]
            hops += [hop for each in finite if (hop := self._large_weight(each, named))]
            hops += _raised(largest, is_named=largest in named)
            parents, step = list(largest.parents), largest.call.step
        return _distinct(hops)

    def of_operand(self, call: Call, operand: torch.Tensor, holds_zero: bool) -> list[Hop]:
        """For an operand that is outside the op's domain, such as a zero or a negative number."""
        start = self._lineage.parents([operand])
        hops = [*_wraps(start), *(_underflows(start) if holds_zero else ())]
        named = self._named_tensors()
        for result in value_ancestors(start, _keeps_elements_apart):
            # In the first step, what was computed just now counts as set-up too.
            is_given = result.call.info.role in ("import", "factory")
            is_older = result.call.step < call.step or is_given and result.call.site != call.site
            if result.at_set_up and (result in named or is_older):
                return _distinct([*hops, *_how_it_was_set_up(result, named)])
        return _distinct(hops or list(_maker(call, start)))

    def _growth(self, result: Result, used_in_step: int) -> Hop | None:
        """A value that one step leaves to the next, and that has grown all the while."""
        step = result.call.step
        first_step, first_norm = self._lineage.first_at_site(result)
        is_carried = step < used_in_step or result.forgot and result.call.info.in_place
        if not is_carried or step - first_step < 2 or result.norm <= _RAISED * first_norm:
            return None
        message = (
            f"The value that {blamed_op(result.call)} carries from step to step grew for "
            f"{step - first_step} steps, from a norm of {first_norm:.3g} to {result.norm:.3g}."
        )
        remedy = f"Stop the growth on line {result.call.site.line}: a wider dtype only delays this."
        return Hop(result.call, message, remedy)

    def _large_weight(
        self, result: Result, named: dict[Result, tuple[str, torch.Tensor]]
    ) -> Hop | None:
        if result not in named or result.norm < _LARGE:
            return None
        name, values = named[result]
        peak = max(map(abs, self._session.readings.extremes(values)))
        if not _LARGE <= peak < math.inf:
            return None
        writer = _writer(result).call
        return Hop(writer, f"{blamed_op(writer)} left values up to {peak:.3g} in {name}.")

    def _named_tensors(self) -> dict[Result, tuple[str, torch.Tensor]]:
        named: dict[str, torch.Tensor] = {
            f"parameter {name}": each for name, each in self._session.parameters().items()
        }
        for path, module in self._session.modules():
            buffers = module.named_buffers(path, recurse=False)
            named.update((f"buffer {name}", each) for name, each in buffers)
        return {
            result: (name, values)
            for name, tensor in named.items()
            if (values := readable(tensor)) is not None and (result := self._lineage.of(values))
        }


def counted_mask(start: list[Result]) -> Result | None:
    """The mask whose set elements this tensor counts, as `(labels != -100).sum()` does."""
    found = list(value_ancestors(start, _is_counting))
    sources = [each for each in found if not _is_counting(each)]
    masks = [each for each in sources if each.dtype is torch.bool]
    others = [each for each in sources if each not in masks and each.call.info.role != "factory"]
    is_count = masks and not others and any(each.call.info.sums for each in found)
    return masks[0] if is_count else None


def _is_counting(result: Result) -> bool:
    info = result.call.info
    return _only_moves(result) or info.sums or info.name == "add" or _only_scales(result)


def _only_scales(result: Result) -> bool:
    return result.call.info.name in ("mul", "div", "floor_divide") and len(result.parents) == 1


def _wraps(start: list[Result]) -> Iterator[Hop]:
    for result in value_ancestors(start, lambda each: each.call.phase == "forward"):
        if result.remark:
            line = result.call.site.line
            is_cast = result.call.info.role != "compute"
            fix = (
                "Clamp the values, or cast to a wider dtype," if is_cast else "Cast to float first"
            )
            yield Hop(result.call, result.remark, f"{fix} on line {line}.")


def _underflows(start: list[Result]) -> Iterator[Hop]:
    for result in value_ancestors(start, _only_moves):
        if result.call.info.name in _NEVER_ZERO:
            yield Hop(result.call, f"{blamed_op(result.call)} gave values that rounded to zero.")


def _maker(call: Call, start: list[Result]) -> Iterator[Hop]:
    """The op on an earlier line that computed the operand, as a variance that came out negative."""
    while len(start) == 1:
        result = start[0]
        info, is_here = result.call.info, result.call.site[:2] == call.site[:2]
        if info.role == "compute" and not (is_here or _only_scales(result)):
            yield Hop(
                result.call, f"The operand comes from the result of {blamed_op(result.call)}."
            )
            return
        start = list(result.parents) if _keeps_elements_apart(result) else []


def _raised(result: Result, is_named: bool) -> Iterator[Hop]:
    call = result.call
    is_source = call.info.role in ("import", "factory", "fill") and call.op != "copy_"
    if is_source and result.rms >= _LARGE and not is_named:
        how = (
            "entered torch" if call.info.role == "import" else f"were written by {blamed_op(call)}"
        )
        yield Hop(call, f"The values {how} at a typical size of {result.rms:.3g}.")
    sources = [each for each in result.parents if each.norm]
    if sources and call.info.role == "compute":
        # A sum raises each value and a broadcast raises the norm, so neither counts alone.
        norm, rms = max(each.norm for each in sources), max(each.rms for each in sources)
        if result.norm > _RAISED * norm and result.rms > _RAISED * rms:
            text = f"{blamed_op(call)} raised the typical size from {rms:.3g} to {result.rms:.3g}."
            yield Hop(call, text)


def _how_it_was_set_up(
    table: Result, named: dict[Result, tuple[str, torch.Tensor]]
) -> Iterator[Hop]:
    what = named[table][0] if table in named else "a tensor"
    writer = _writer(table)
    is_import = writer.call.info.role == "import"
    how = "entered torch" if is_import else f"{blamed_op(writer.call)} wrote"
    yield Hop(writer.call, f"The operand comes from {what}, which {how} here at set-up.")
    for result in itertools.islice(value_ancestors([writer], lambda each: True), 1, None):
        if result.call.info.role != "allocate":
            yield Hop(result.call, f"That was made from the result of {blamed_op(result.call)}.")


def _writer(result: Result) -> Result:
    """What gave a weight its values. `model.half()` and `model.to(device)` only carried them."""
    while result.call.info.role == "copy" and result.parents:
        result = result.parents[0]
    return result


def _only_moves(result: Result) -> bool:
    return result.call.info.role in ("copy", "move")


def _keeps_elements_apart(result: Result) -> bool:
    return _only_moves(result) or result.call.info.pointwise


def _distinct(hops: list[Hop]) -> list[Hop]:
    by_line: dict[tuple[str | None, int | None], Hop] = {}
    for hop in hops:
        by_line.setdefault(hop.call.site[:2], hop)
    return list(by_line.values())[:_MAX_HOPS]
