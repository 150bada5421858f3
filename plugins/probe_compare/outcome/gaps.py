"""How far apart the two sides are in one step, and how far rounding-sized noise moved each."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from probe_compare.inputs.outcomes import Outcome
from probe_compare.inputs.values import Value, distance, error, in_step, pooled, row_errors
from probe_compare.outcome.pairing import REORDERED, Group, Pairing

ROLES = ("output", "loss", "gradient", "update", "state")

# A GradScaler multiplies the loss by a power of two, which is rarely below this one.
LEAST_LOSS_SCALE = 128


@dataclass(slots=True)
class Gap:
    """One tensor of the outcome, on both sides.

    value     the candidate's tensor, for its name and place
    error     relative to `size`, the larger of the two norms
    ratio     the candidate's norm over the baseline's
    noise     the larger error that noise made on a side, if that was measured
    decides   whether the verdict may rest on it
    own       for an update, the error that rounding its weight to the weight's dtype can make;
              for a state, the error that it may have taken over from a weight
    in_order  whether the two sides hold the values in the same order
    eps       that of the coarser dtype
    """

    role: str
    value: Value
    error: float
    size: float
    ratio: float
    noise: float = 0.0
    decides: bool = True
    own: float = 0.0
    in_order: bool = True
    eps: float = 0.0


@dataclass
class Side:
    """A step of one side, and the same step of its run with noise."""

    plain: Outcome
    noisy: Outcome | None

    def pieces(self, role: str, names: Sequence[str], noisy: bool = False) -> list[Value]:
        """Empty unless it has every one of these tensors."""
        outcome = self.noisy if noisy else self.plain
        if outcome is None or not all(name in outcome[role] for name in names):
            return []
        return [value for name in names for value in outcome[role][name]]

    def noise(self, role: str, names: Sequence[str]) -> float:
        """How far noise moved these tensors, as an absolute distance."""
        noisy = self.pieces(role, names, noisy=True)
        return _distance(self.pieces(role, names), noisy) if noisy else 0.0


def batches_alike(a: Outcome, b: Outcome) -> bool:
    """Whether both sides gave their model the step's data in the same portions."""
    if a["input"] and b["input"]:
        x, y = ([(each.rank, each.numel) for each in inputs(side)] for side in (a, b))
        return x == y
    if a["input"] or b["input"]:  # The other's model is compiled, so its calls have no partners.
        return not (a["loss"] and b["loss"])
    return len(a.all("loss")) == len(b.all("loss"))


def inputs(outcome: Outcome) -> list[Value]:
    """What the step's first model was given. Later calls may be a loss's, or take its results."""
    values = outcome.all("input")
    kinds = [(each.module, each.dtype, len(each.shape), each.requires_grad) for each in values]
    return [each for each, kind in zip(values, kinds, strict=True) if kind == kinds[0]]


def of_step(a: Side, b: Side, pairing: Pairing, alike: bool) -> list[Gap]:
    gaps = [*(_outputs(a, b) if alike else by_rows([a], [b])), *_losses(a, b, alike)]
    for group in pairing.groups:
        gaps += filter(None, (of_parameter("gradient", group, a, b), _update(group, a, b)))
    return gaps


def of_parameter(role: str, group: Group, a: Side, b: Side) -> Gap | None:
    x, y = a.pieces(role, group.a), b.pieces(role, group.b)
    if not x or not y:
        return None
    return _gap(role, x, y, group.same_order, a.noise(role, group.a), b.noise(role, group.b))


def _gap(role: str, x: list[Value], y: list[Value], same_order: bool, *noise: float) -> Gap:
    a, b = pooled(x), pooled(y)
    size = max(a.rms, b.rms) * math.sqrt(min(a.numel, b.numel))
    # Noise was measured on all of a side's replicas together.
    shares = [
        each / side.norm * side.rms for each, side in zip(noise, (a, b), strict=False) if side.norm
    ]
    relative = max(shares, default=0) / max(a.rms, b.rms) if size else 0.0
    in_order = same_order and bool(in_step(x, y))
    ratio = b.rms / a.rms if a.rms else math.inf if b.rms else 1.0
    return Gap(
        role,
        y[0],
        error(x, y, same_order),
        size,
        ratio,
        relative,
        in_order=in_order,
        eps=max(a.eps, b.eps),
    )


def _distance(x: list[Value], y: list[Value]) -> float:
    return error(x, y) * max(pooled(x).norm, pooled(y).norm) if x and y else 0.0


def _outputs(a: Side, b: Side) -> Iterator[Gap]:
    """Pair the outputs in order. If the models return other things, each takes the nearest."""
    x, y = (side.plain.all("output") for side in (a, b))
    noise = _noise_of_each("output", a) | _noise_of_each("output", b)
    if [(each.name, each.numel) for each in x] == [(each.name, each.numel) for each in y]:
        pairs = list(zip(x, y, strict=True))
    elif len(x) <= len(y):
        pairs = list(_nearest(x, y))
    else:
        pairs = [pair[::-1] for pair in _nearest(y, x)]
    trains = bool(a.plain["loss"] and b.plain["loss"])
    for one, other in pairs:
        gap = _gap("output", [one], [other], True, noise.get(one, 0), noise.get(other, 0))
        # In training, an output counts by what it does to the loss and the gradients. Integers,
        # such as the experts that a router chose, flip whenever two scores are nearly equal.
        gap.decides = not (trains and (other.requires_grad or not other.eps))
        yield gap


def _nearest(few: list[Value], many: list[Value]) -> Iterator[tuple[Value, Value]]:
    for value in few:
        kind = value.rank, value.numel, bool(value.eps)
        if same_size := [each for each in many if (each.rank, each.numel, bool(each.eps)) == kind]:
            yield value, min(same_size, key=lambda each: error([value], [each]))


def _noise_of_each(role: str, side: Side) -> dict[Value, float]:
    plain, noisy = side.plain.all(role), side.noisy.all(role) if side.noisy else []
    return {x: _distance([x], [y]) for x, y in zip(plain, noisy, strict=False)}


def by_rows(a: list[Side], b: list[Side]) -> Iterator[Gap]:
    """Compare the outputs of batches that are cut in other ways, over one step or several."""
    x, y, *noisy = (
        _by_width([side.noisy if with_noise else side.plain for side in sides])
        for with_noise in (False, True)
        for sides in (a, b)
    )
    trains = any(side.plain["loss"] for side in b)
    for width in [each for each in y if each in x]:
        gap = _gap("output", x[width], y[width], False)
        if (errors := row_errors(x[width], y[width])) is not None:
            gap.error = _rms(errors)
        elif pooled(x[width]).numel != pooled(y[width]).numel:
            continue
        for plain, other in zip((x, y), noisy, strict=True):
            if width in other:
                errors = row_errors(plain[width], other[width])
                moved = error(plain[width], other[width]) if errors is None else _rms(errors)
                gap.noise = max(gap.noise, moved)
        gap.decides = not trains
        yield gap


def _by_width(outcomes: list[Outcome | None]) -> dict[int, list[Value]]:
    found = defaultdict(list)
    for value in (value for outcome in outcomes if outcome for value in outcome.all("output")):
        if value.eps and value.shape:
            found[value.shape[-1] if len(value.shape) > 1 else 1].append(value)
    return found


def _rms(values: np.ndarray) -> float:
    return math.sqrt((values**2).mean())


def _losses(a: Side, b: Side, alike: bool) -> Iterator[Gap]:
    x, y = a.plain.all("loss"), b.plain.all("loss")
    if not x or not y:
        return
    if not alike or [each.numel for each in x] != [each.numel for each in y]:
        # Scripts average or sum over ranks and micro-batches in many ways. The gradients decide.
        yield replace(_unscaled(_total(x), _total(y), 0, 0), decides=False)
        return
    noise = _noise_of_each("loss", a) | _noise_of_each("loss", b)
    for one, other in zip(x, y, strict=True):
        yield _unscaled(one, other, noise.get(one, 0), noise.get(other, 0))


def _total(losses: list[Value]) -> Value:
    """The sum over a rank's backward passes, averaged over the ranks."""
    total = sum(each.mean * each.numel for each in losses) / len({each.rank for each in losses})
    return replace(
        losses[0], numel=1, min=total, max=total, mean=total, norm=abs(total), sketch=None
    )


def _unscaled(a: Value, b: Value, noise_a: float, noise_b: float) -> Gap:
    """Undo a GradScaler's scale. If a script does not undo it, its gradients show that."""
    power = round(math.log2(b.norm / a.norm)) if a.norm and b.norm else 0
    scale = 2.0**power if 2 ** abs(power) >= LEAST_LOSS_SCALE else 1.0
    return _gap("loss", [a], [b.divided(scale)], True, noise_a, noise_b / scale)


def _update(group: Group, a: Side, b: Side) -> Gap | None:
    x, y = _moves(a, group.a), _moves(b, group.b)
    if not x or not y:
        return None
    # An update's limit follows from the gradients, so its noise is only shown.
    noise = [_distance(x, _moves(a, group.a, True)), _distance(y, _moves(b, group.b, True))]
    gap = _gap("update", x, y, group.same_order, *noise)
    after = pooled(a.pieces("updated", group.a)), pooled(b.pieces("updated", group.b))
    rms = max(pooled(x).rms, pooled(y).rms)
    if not rms:
        return gap
    if not gap.in_order:
        before = pooled(a.pieces("weight", group.a)), pooled(b.pieces("weight", group.b))
        # Neither a tensor's mean nor its norm changes by more than the tensor itself.
        means = [new.mean - old.mean for old, new in zip(before, after, strict=True)]
        norms = [new.rms - old.rms for old, new in zip(before, after, strict=True)]
        gap.error = max(abs(means[0] - means[1]), abs(norms[0] - norms[1])) / rms
    # A sketch is kept in float32, whatever the weight's dtype.
    gap.own = max(after[0].eps, after[1].eps, 2.0**-23) * max(after[0].rms, after[1].rms) / rms
    return gap


def _moves(side: Side, names: Sequence[str], noisy: bool = False) -> list[Value]:
    """What the update added to each piece of a weight. Its norm is an estimate."""
    if noisy and side.noisy is None:
        return []
    before, after = (side.pieces(role, names, noisy) for role in ("weight", "updated"))
    if [each.numel for each in before] != [each.numel for each in after]:
        return []
    return [_move(old, new) for old, new in zip(before, after, strict=True)]


def _move(old: Value, new: Value) -> Value:
    mean = new.mean - old.mean
    if old.sketch is None or new.sketch is None:
        norm = math.hypot(mean * math.sqrt(new.numel), new.norm - old.norm)
        return replace(new, min=0, max=0, mean=mean, norm=norm)
    hashes = f"{old.hash} {new.hash}"
    sketch = new.sketch - old.sketch
    return replace(
        new, min=0, max=0, mean=mean, norm=distance(old, new), hash=hashes, sketch=sketch
    )


class States:
    """Follows what a script keeps from step to step and does not train, such as averages."""

    def __init__(self) -> None:
        self._last: dict[object, tuple[object, object]] = {}
        self._of_weights: dict[int, float] = defaultdict(float)

    def gaps(self, a: Side, b: Side, pairing: Pairing) -> list[Gap]:
        found = []
        for role, group in self._pairs(a.plain, b.plain, pairing):
            x, y = a.pieces(role, group.a), b.pieces(role, group.b)
            if not x or not y or pooled(x).numel != pooled(y).numel:
                continue
            # A constant, such as a table of positions, counts only by what it does to the outputs.
            hashes = x[0].hash, y[0].hash
            last, self._last[role, group.b] = self._last.get((role, group.b), hashes), hashes
            if (last != hashes or role == "carried") and (gap := of_parameter(role, group, a, b)):
                found.append(replace(gap, role="state"))
        self._follow_weights(a, b, pairing, {gap.value.numel for gap in found})
        for gap in found:
            gap.own = self._of_weights[gap.value.numel] / gap.size if gap.size else 0.0
        return found

    def _follow_weights(self, a: Side, b: Side, pairing: Pairing, sizes: set[int]) -> None:
        """Keep the largest distance between two trained weights of each of these sizes.

        Adam turns a gradient that is all rounding error into a random walk, as for a bias before a
        normalisation. The running mean behind that bias, or an average of it, walks along.
        """
        for group in pairing.groups if sizes else ():
            weights = b.pieces("updated", group.b)
            if (
                weights
                and weights[0].numel in sizes
                and (gap := of_parameter("updated", group, a, b))
            ):
                size = weights[0].numel
                self._of_weights[size] = max(self._of_weights[size], gap.error * gap.size)

    def _pairs(self, a: Outcome, b: Outcome, pairing: Pairing) -> Iterator[tuple[str, Group]]:
        for name, (value, *_) in a["state"].items():
            partner = f"{pairing.path(value.module or '')}.{name.rpartition('.')[2]}".lstrip(".")
            yield "state", Group((name,), (partner,), "name")
        for group in pairing.groups:
            if group.b[0] not in b["gradient"] and group.b[0] not in b["updated"]:
                yield "weight", group
        yield from (("carried", group) for group in _carried(a.all("carried"), b.all("carried")))


def _carried(a: list[Value], b: list[Value]) -> Iterator[Group]:
    """These have no names, so they pair by shape: in order, or else with the nearest."""
    by_shape: dict[object, tuple[list[Value], list[Value]]] = defaultdict(lambda: ([], []))
    for side, values in enumerate((a, b)):
        for value in values:
            by_shape[value.shape][side].append(value)
    for ours, theirs in (each for each in by_shape.values() if len(each[0]) == len(each[1])):
        for value, partner in zip(ours, theirs, strict=True):
            if error([value], [partner]) > REORDERED / 10:
                partner = min(theirs, key=lambda each: error([value], [each]))
            yield Group((value.name,), (partner.name,), "order")
