"""Finds sums and updates that round away in a 16-bit dtype.

No single call shows this, since each is off by one rounding at most. So a sample of every 16-bit
sum gets an exact twin in float64, which follows it from call to call and from step to step.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probe_free_benchmark.samples import norm, ratio, sample
from probe_runner.observing import Call, Session, StorageMap, map_leaves, readable, tensors_in
from probe_runner.plugin import Finding, dtype_info

_MAX_KEPT = 4096

_NARROW = (torch.float16, torch.bfloat16)
_FUSED_UPDATES = ("fused_adam", "fused_adamw", "fused_adagrad", "fused_sgd")
_ADDS = ("add", "sub", "rsub", "lerp", "addcmul", "addcdiv", *_FUSED_UPDATES)
_SCALES = ("mul", "div")
_SCATTERS = ("scatter_add", "scatter_reduce", "index_add", "index_reduce", "index_put", "put")
# These add up many terms in one call, which some kernels do in the result's own dtype.
_MANY_TERMS = (*_SCATTERS, "cumsum", "embedding_bag", "embedding_dense_backward")

# A sum is wrong when it is off by this share of its size. One rounding to bfloat16 gives 0.4%.
WRONG = 0.05
# The share of their movement that updated values have lost. Training makes up for some of that, so
# an optimizer is `high` only once it has stalled.
STALLED, SLOWED = 0.8, 0.5
# How often a line must have updated a value before it is judged, in an optimizer and elsewhere.
MIN_UPDATES, MIN_ROUNDS = 3, 8
# An error or a step that has risen by this factor counts as still growing.
GROWING = 1.2


@dataclass
class _Visits:
    """How one value has fared at one line, since it first came there."""

    first: "_Twin"
    last: Tensor
    rounds: int = 0
    reach: float = 0.0  # The furthest that the exact value has been from its first.
    path: float = 0.0
    errors: dict[int, float] = field(default_factory=dict)  # After 1, 2, 4, ... rounds.


@dataclass(eq=False)
class _Value:
    """A running value. It lives on through each call that only nudges or scales it."""

    dtype: torch.dtype
    compensated: bool = False
    visits: dict[Hashable, _Visits] = field(default_factory=dict)


class _Twin(NamedTuple):
    actual: Tensor
    exact: Tensor
    value: _Value | None


class _Pending(NamedTuple):
    """A call's exact result, the twins that went into it, and its own error over all values."""

    exact: Tensor
    sources: list[_Twin]
    whole: Tensor | None = None


@dataclass
class _Line:
    """`shares` has, for each value, the share of its movement that was lost, and its weight."""

    call: Call
    dtype: torch.dtype
    shares: dict[object, tuple[float, int]] = field(default_factory=dict)
    error: float = 0.0
    rounds: int = 0


class SmallSteps:
    """Call its methods inside `unobserved()`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._twins: StorageMap[dict[Hashable, _Twin]] = StorageMap()
        self._lines: dict[Hashable, _Line] = {}
        self._changed: set[Hashable] = set()
        self._waiting: tuple[Call, list[_Pending | None]] | None = None

    def follows(self, call: Call) -> bool:
        name = call.info.name
        if not (name in _ADDS or name in _SCALES or name in _MANY_TERMS or _copies(call)):
            return False
        tensors = [tensor for _, tensor in call.inputs]
        if call.kwargs.get("rounding_mode") or "out" in call.kwargs or not tensors:
            return False
        if not (self._twins or any(each.dtype in _NARROW for each in tensors) or _casts(call)):
            return False
        return all(readable(each) is each and not each.is_complex() for each in tensors)

    def before(self, call: Call) -> None:
        """A call that works in place is computed now, while its operands are still there."""
        if call.info.in_place:
            items = _items(call, call.args[0])
            self._waiting = call, [self._compute(call, *item) for item in items]

    def after(self, call: Call) -> None:
        waiting, self._waiting = self._waiting, None
        items = list(_items(call, call.args[0] if call.info.in_place else call.result))
        if not call.info.in_place:
            waiting = call, [self._compute(call, *item) for item in items]
        if waiting is not None and waiting[0] is call:
            for (result, _), pending in zip(items, waiting[1], strict=True):
                if pending is not None:
                    self._settle(call, result, pending)

    def _compute(self, call: Call, result: Tensor, arguments: Any) -> _Pending | None:
        operands = tensors_in(arguments)
        if _copies(call):
            operands = operands[1:2] if call.info.in_place else operands[:1]
        if not (result.is_floating_point() and result.numel() and operands):
            return None
        # A twin begins at a sum, or where state is stored. Most other tensors never meet a sum.
        begins = result.dtype in _NARROW
        if call.info.name not in (*_ADDS, *_MANY_TERMS):
            begins &= not (torch.is_grad_enabled() and any(each.requires_grad for each in operands))
            begins &= call.phase != "backward" and operands[0].is_floating_point()
        if not (begins or any(each in self._twins for each in operands)):
            return None
        try:
            if call.info.name in _MANY_TERMS:
                return self._of_many_terms(call, result, operands[0])
            twins = {id(each): self._twin(each, result.shape) for each in operands}
            if _copies(call):
                return _Pending(twins[id(operands[0])].exact, list(twins.values()))
            given = {key: twin.exact.clone() for key, twin in twins.items()}
            if call.info.name in _FUSED_UPDATES:  # It takes its step and its rate as scalars.
                given |= {id(x): x.to("cpu", copy=True) for x in operands if x.dim() < result.dim()}
            args, kwargs = map_leaves(arguments, lambda x: given.get(id(x), x))
            exact = call.func(*args, **kwargs)
            return _Pending(tensors_in(args if exact is None else exact)[0], list(twins.values()))
        except (RuntimeError, IndexError):  # The shapes do not fit, as in the user's own call.
            return None

    def _of_many_terms(self, call: Call, result: Tensor, first: Tensor) -> _Pending | None:
        """Which terms meet is not known from a sample, so the whole call is made in float32."""
        if result.dtype not in _NARROW:
            return None

        def widen(value: Any) -> Any:
            if torch.is_tensor(value) and value.dtype in _NARROW:
                return value.float()
            return torch.float32 if isinstance(value, torch.dtype) else value

        args, kwargs = map_leaves((call.args, call.kwargs), widen)
        whole = tensors_in(call.func(*args, **kwargs))[0]
        exact = sample(whole, result.shape)
        only_adds = call.info.name in ("scatter_add", "index_add") or _accumulates(call)
        if not only_adds:
            return _Pending(exact, [], whole)
        start = self._twin(first, result.shape)
        return _Pending(exact + start.exact - start.actual, [start], whole)

    def _twin(self, tensor: Tensor, shape: torch.Size) -> _Twin:
        """Its twin. If it has none, or was written out of sight, its values count as exact."""
        actual = sample(tensor, shape)
        known = (self._twins.get(tensor) or {}).get(_view(tensor))
        if known is not None and tensor.shape == shape and torch.equal(known.actual, actual):
            return known
        return _Twin(actual, actual, None)

    def _settle(self, call: Call, result: Tensor, pending: _Pending) -> None:
        actual, exact = sample(result, result.shape), pending.exact
        if not math.isfinite(norm(actual - exact)):
            return
        value = _continued(call, pending) or _Value(result.dtype)
        value.dtype = result.dtype if result.dtype in _NARROW else value.dtype
        twin = _Twin(actual, exact, value)
        views = self._twins.get(result)
        if views is None or len(views) > _MAX_KEPT:
            views = self._twins[result] = {}
        views[_view(result)] = twin
        adds = call.info.name in _ADDS or pending.whole is not None
        if adds and value.dtype in _NARROW:
            self._judge(call, result, twin, value, pending.whole)

    def _judge(
        self, call: Call, result: Tensor, twin: _Twin, value: _Value, whole: Tensor | None
    ) -> None:
        is_weight = result.requires_grad and result.is_leaf
        key = call.site, call.op, call.module, is_weight
        visits = value.visits.get(key)
        if visits is None:
            visits = value.visits[key] = _Visits(twin._replace(value=None), twin.exact)
            if whole is None:
                return
        else:
            visits.rounds += 1
        line = self._lines.setdefault(key, _Line(call, value.dtype))
        line.rounds = max(line.rounds, visits.rounds + 1)
        self._changed.add(key)
        share = _lost_share(visits, twin, in_optimizer=call.phase == "optimizer")
        # An activation is judged by its error alone: a residual branch may rightly add little.
        is_state = not (torch.is_grad_enabled() and result.requires_grad)
        if (
            share is not None
            and is_state
            and (value in line.shares or len(line.shares) < _MAX_KEPT)
        ):
            line.shares[value] = share, len(twin.exact)
        # A weight's twin drifts off in any run, since the gradients are those of the real one.
        if call.phase != "optimizer" and (whole is not None or visits.rounds >= MIN_ROUNDS):
            size = max(norm(twin.exact), norm(visits.first.exact), visits.reach)
            line.error = max(line.error, ratio(norm(twin.exact - twin.actual), size))
            if whole is not None:
                line.error = max(line.error, ratio(norm(whole - result), norm(whole)))

    def report(self) -> None:
        """Findings are renewed at each step, because a share can fall again."""
        for key in self._changed:
            if finding := _finding(self._lines[key]):
                self._session.report(finding, key)
            elif self._lines[key].shares:
                self._session.retract(key)
        self._changed.clear()


def _copies(call: Call) -> bool:
    return call.info.role == "copy" and call.info.name != "reshape" or call.info.name == "copy"


def _casts(call: Call) -> bool:
    return _copies(call) and call.info.name not in ("clone", "contiguous", "flatten")


def _accumulates(call: Call) -> bool:
    return bool(call.kwargs.get("accumulate")) or any(each is True for each in call.args[3:4])


def _items(call: Call, results: Any) -> Iterator[tuple[Tensor, Any]]:
    """Each result with its arguments. An op over lists is taken as one call for each position."""
    if not call.info.per_item:
        yield from ((each, (call.args, call.kwargs)) for each in tensors_in(results)[:1])
        return
    for at, result in enumerate(results):
        args = [x[at : at + 1] if isinstance(x, list | tuple) else x for x in call.args]
        yield result, (args, call.kwargs)


def _continued(call: Call, pending: _Pending) -> _Value | None:
    """The running value of which the result is the next state, if there is one."""
    sources = [each for each in pending.sources if each.value is not None]
    if not sources:
        return None
    nearest = min(sources, key=lambda each: norm(pending.exact - each.exact))
    if call.info.name == "sub" and len(sources) == 2 and sources[0].value is sources[1].value:
        # Kahan's summation takes the old state from the new, to carry the rounding error along.
        assert nearest.value is not None
        nearest.value.compensated = True
        return None
    scales = _copies(call) or call.info.name in _SCALES and len(sources) == 1
    is_near = norm(pending.exact - nearest.exact) <= norm(nearest.exact) / 2
    return nearest.value if scales or is_near else None


def _lost_share(visits: _Visits, twin: _Twin, in_optimizer: bool) -> float | None:
    """Note one more round, and return how much of its movement the value has lost so far."""
    moved = twin.exact - visits.first.exact
    error, step = (
        norm(moved - (twin.actual - visits.first.actual)),
        norm(twin.exact - visits.last),
    )
    visits.last, visits.path = twin.exact, visits.path + step
    visits.reach, rounds = max(visits.reach, norm(moved)), visits.rounds
    if rounds.bit_count() == 1:
        visits.errors[rounds] = error
    stands_still = visits.reach <= 1e-6 * norm(twin.exact)
    if stands_still or rounds + 1 < (MIN_UPDATES if in_optimizer else MIN_ROUNDS):
        return None
    share = min(error / visits.reach, 1.0)
    if in_optimizer:  # During a warm-up, the steps that count are yet to come.
        return min(share, SLOWED) if step > GROWING * visits.path / rounds else share
    # An average that has settled a rounding error from its target has lost nothing that matters.
    return share if error >= GROWING * visits.errors[1 << rounds.bit_length() - 2] else 0.0


def _finding(line: _Line) -> Finding | None:
    kept = [each for value, each in line.shares.items() if not getattr(value, "compensated", 0)]
    share = ratio(sum(lost * weight for lost, weight in kept), sum(weight for _, weight in kept))
    call, dtype = line.call, dtype_info(line.dtype)
    over = f" over {line.rounds:,} rounds" if line.rounds > 1 else ""
    if line.error >= WRONG:
        message = f"{call.op} adds up in {dtype.name}, and{over} ends {line.error:.0%} off."
    elif share >= SLOWED:
        message = f"{call.op} updates in {dtype.name}, and{over} loses {share:.0%} of the change."
    else:
        return None
    mild = call.phase == "optimizer" and share < STALLED
    return Finding.at(
        call, "medium" if mild else "high", "rounds_away", message,
        dtype=dtype.name, relative_change=line.error, share=share,
        cause=f"A term under {dtype.eps / 4:.2%} of the value that it is added to changes nothing.",
        remedy="Keep this running value in float32, and cast a copy where a narrow one is needed.",
    )  # fmt: skip


def _view(tensor: Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
