"""Pairs the parameters of two sides by their values, and their modules by parameters and data."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from probe_compare.inputs.outcomes import Named, Outcome
from probe_compare.inputs.values import Value, error, holds_copies, pooled, statistics_error

# Tensors with equal statistics and a larger error than this hold their values in another order.
REORDERED = 0.5
# Statistics are summed in float32 on some devices, and by msprobe.
LEAST_EPS = 1e-5
# With less than this share of the smaller model paired, the two are not the same model.
ENOUGH = 0.5
# A tensor is compared with only so many others, so that pairing takes linear time.
NEARBY = 32


@dataclass(eq=False)
class Group:
    """Parameters of each side that hold the same values: one each, or one and its parts."""

    a: tuple[str, ...]
    b: tuple[str, ...]
    by: str
    same_order: bool = True

    @property
    def how(self) -> str:
        if len(self.a) != len(self.b):
            return "split" if len(self.a) == 1 else "fused"
        return self.by if self.same_order else f"{self.by}, transposed or reordered"


@dataclass
class Pairing:
    """`modules` maps paths of the baseline to the candidate's. `regrouped` ones hold the parts."""

    renamed: Callable[[str], str]
    groups: list[Group] = field(default_factory=list)
    lone: tuple[dict[str, Value], dict[str, Value]] = field(default_factory=lambda: ({}, {}))
    modules: dict[str, str] = field(default_factory=dict)
    regrouped: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    sizes: list[int] = field(default_factory=lambda: [0, 0])
    paired_size: int = 0
    _known: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    _taken: set[str] = field(default_factory=set)
    _owners: list[tuple[Group, set[str], set[str]]] = field(default_factory=list)

    @property
    def share(self) -> float:
        """How much of the smaller model has a partner."""
        return self.paired_size / min(self.sizes) if min(self.sizes) else 1.0

    @property
    def renames(self) -> bool:
        return any(group.a != group.b for group in self.groups)

    @property
    def baseline_names(self) -> set[str]:
        return self._known[0]

    def extend(self, a: Outcome, b: Outcome) -> list[Group]:
        """Pair the parameters that no earlier step had, and return their groups."""
        new = False
        for side, named in enumerate((a["weight"], b["weight"])):
            for name in [each for each in named if each not in self._known[side]]:
                self.lone[side][name] = whole = _whole(named[name])
                self.sizes[side] += whole.numel
                self._known[side].add(name)
                new = True
        before = len(self.groups)
        if new:
            self._pair(a["gradient"], b["gradient"])
        for group in self.groups[before:]:
            self._settle(group, a["weight"], b["weight"])
        if len(self.groups) > before:
            self._map_by_parameters()
        return self.groups[before:]

    def _pair(self, *gradients: Named) -> None:
        self._by_name(lambda x, y: _varies(x) and _same_values(x, y))
        self._by_values()
        for side in (0, 1):
            self._parts_of_fused(side)
        self._by_sibling()
        if any(group.by != "name" for group in self.groups):
            self._in_order(
                lambda each: None if _varies(each) else (each.numel, each.max), gradients
            )
        self._by_name(lambda x, y: x.numel == y.numel or holds_copies(x, y) and _same_spread(x, y))
        # In a port that is otherwise paired, what is left over was loaded wrongly or not at all.
        # A compiled model's parameters have no names, so there the order is all that is known.
        unnamed = any(all(each.module is None for each in side.values()) for side in self.lone)
        if self.share >= ENOUGH or unnamed:
            self._in_order(lambda each: each.numel, gradients)

    def _add(self, a: Sequence[str], b: Sequence[str], by: str) -> None:
        values = [self.lone[0].pop(name) for name in a], [self.lone[1].pop(name) for name in b]
        self.paired_size += min(sum(each.numel for each in side) for side in values)
        self.groups.append(Group(tuple(a), tuple(b), by, len(a) == len(b)))
        x, y = ({each.module for each in side if each.module is not None} for side in values)
        self._owners.append((self.groups[-1], x, y))

    def _map_by_parameters(self) -> None:
        """Pair the modules that hold the same parameters, and then those that share one."""
        for group, x, y in self._owners:
            if len(group.a) != len(group.b) and len(x) != len(y):
                self.regrouped[0].update(x)
                self.regrouped[1].update(y)
        if self.renames:
            self._map_same_contents()
        for group, x, y in self._owners:
            if group.by != "order" and len(x) == len(y) == 1:
                self._map(min(x), min(y))
        self._owners.clear()

    def _map_same_contents(self) -> None:
        sure = [group for group in self.groups if group.by != "order"]
        below = [_spans(sure, side) for side in (0, 1)]
        for group in (each for each in sure if len(each.a) == len(each.b)):
            # A module that holds more than a fused tensor, like torch's attention, has a partner.
            self.regrouped[0].difference_update(_holders(group.a))
            self.regrouped[1].difference_update(_holders(group.b))
        for span, paths in below[0].items():
            partners = below[1].get(span, [])
            same = [(path, self.renamed(path)) for path in paths if self.renamed(path) in partners]
            for x, y in [*same, *zip(paths, partners, strict=False)]:
                if x not in self.regrouped[0] and y not in self.regrouped[1]:
                    self._map(x, y)

    def _map(self, a: str, b: str) -> None:
        # The outermost modules always correspond, whatever parameters they hold themselves.
        if a not in self.modules and b not in self._taken and bool(a) == bool(b):
            self.modules[a] = b
            self._taken.add(b)

    def _settle(self, group: Group, a: Named, b: Named) -> None:
        if group.same_order and group.a[0] in a and group.b[0] in b:
            x, y = a[group.a[0]], b[group.b[0]]
            transposed = x[0].axes != y[0].axes and len(x) == len(y) == 1
            shuffled = error(x, y) > REORDERED and _same_spread(_whole(x), _whole(y))
            group.same_order = not (transposed or shuffled)

    def _by_name(self, accept: Callable[[Value, Value], bool]) -> None:
        for name, value in list(self.lone[0].items()):
            partner = self.lone[1].get(self.renamed(name))
            if partner and accept(value, partner):
                self._add([name], [partner.name], "name")

    def _by_values(self) -> None:
        index = _Index(self.lone[1])
        for value in list(filter(_varies, self.lone[0].values())):
            if found := index.find([value], value.numel, _key(value)):
                self._add([value.name], [found], "values")

    def _parts_of_fused(self, side: int) -> None:
        """Find each fused tensor of this side among the runs of neighbours on the other."""
        index, lone = _Index(self.lone[side]), self.lone[1 - side]
        for family in (lambda each: len(each.axes) > 1, lambda each: each.shape):
            sequences = _families(filter(_varies, lone.values()), family).values()
            for sequence, numel in itertools.product(sequences, index.sizes()):
                for parts, key in _runs(sequence, numel):
                    found = index.find(parts, numel, key)
                    if found and all(each.name in lone for each in parts):
                        names = [found], [each.name for each in parts]
                        self._add(names[side], names[1 - side], "values")

    def _by_sibling(self) -> None:
        """A bias of zeros has no values to go by, so it follows the weight of its module."""
        for group in [each for each in self.groups if each.by == "values"]:
            a, b = ([*dict.fromkeys(map(_bias_of, side))] for side in (group.a, group.b))
            if all(name in self.lone[0] for name in a) and all(name in self.lone[1] for name in b):
                x, y = ([self.lone[s][name] for name in names] for s, names in enumerate((a, b)))
                if holds_copies(pooled(x), pooled(y)):
                    self._add(a, b, "module")

    def _in_order(self, key: Callable[[Value], object], gradients: Sequence[Named]) -> None:
        """Pair the tensors that `key` cannot tell apart by their gradients, or else in order."""
        a, b = (_families(side.values(), key) for side in self.lone)
        for kind in [
            each for each in a if each is not None and len(a[each]) == len(b.get(each, ()))
        ]:
            left = dict.fromkeys(each.name for each in b[kind])
            for name in (each.name for each in a[kind] if each.name in gradients[0]):
                others = [each for each in itertools.islice(left, NEARBY) if each in gradients[1]]
                errors = {each: error(gradients[0][name], gradients[1][each]) for each in others}
                if errors and errors[best := min(others, key=errors.__getitem__)] < REORDERED:
                    self._add([name], [best], "gradient")
                    del left[best]
            rest = [each.name for each in a[kind] if each.name in self.lone[0]]
            for x, y in zip(rest, left, strict=True):
                self._add([x], [y], "order")

    def pair_modules(self, a: dict[str, Named], b: dict[str, Named]) -> None:
        """Pair the remaining modules by what they take and return."""
        for x, y in list(self.modules.items()):
            # A tied weight is named after one of its modules, which may be another on each side.
            calls = a["output"].get(x), b["output"].get(y)
            widths = {each[0].shape[-1:] for each in calls if each}
            if x != y and len(widths) > 1:
                self._taken.remove(self.modules.pop(x))
        for path in a["output"]:
            if self.path(path) in b["output"]:
                self._map(path, self.path(path))
        for role in ("output", "input"):
            self._by_data(a, b, role)

    def _by_data(self, a: dict[str, Named], b: dict[str, Named], role: str) -> None:
        paired = set(self.modules), set(self._taken)
        waiting = defaultdict(list)
        for path in _unpaired_leaves(b, paired[1] | self.regrouped[1]):
            waiting[nearest(path, paired[1])].append(path)
        for path in _unpaired_leaves(a, paired[0] | self.regrouped[0]):
            others = waiting[self.modules.get(nearest(path, paired[0]), "")]
            for other in others:
                x, y = a[role][path][0], b[role][other][0]
                alike = a["output"][path][0].numel == b["output"][other][0].numel
                if alike and x.numel == y.numel and error([x], [y]) < REORDERED / 10:
                    self._map(path, other)
                    others.remove(other)
                    break

    def path(self, path: str) -> str:
        """The candidate's spelling of a baseline's module path."""
        if path in self.modules:
            return self.modules[path]
        parent = nearest(path, self.modules)
        rest = self.renamed(path[len(parent) :].lstrip(".")) if parent else self.renamed(path)
        new = f"{self.modules[parent]}.{rest}".strip(".") if parent else rest
        return f"{new}'" if new in self._taken else new


def nearest(path: str, among: Iterable[str]) -> str:
    """The innermost of these modules that is or holds this one, or else the outermost module."""
    while path and path not in among:
        path = path.rpartition(".")[0]
    return path


class _Index:
    """Finds a tensor by its values. They are sorted, so that few need a closer look."""

    def __init__(self, lone: dict[str, Value]) -> None:
        self._lone = lone
        self._by_size = _families(filter(_varies, lone.values()), lambda value: value.numel)
        for values in self._by_size.values():
            values.sort(key=_key)
        self._eps = max((each.eps for each in lone.values()), default=0)

    def sizes(self) -> list[int]:
        return [size for size in self._by_size if isinstance(size, int)]

    def find(self, parts: list[Value], numel: int, key: float) -> str | None:
        """The name of the tensor that holds the values of these parts."""
        values = self._by_size.get(numel, [])
        width = 2 * max(parts[0].eps, self._eps, LEAST_EPS) * max(abs(key), 1)
        start = bisect.bisect_left(values, key - width, key=_key)
        stop = bisect.bisect_right(values, key + width, key=_key)
        if not (near := [each for each in values[start:stop] if each.name in self._lone]):
            return None
        whole = pooled(parts)
        near = [each for each in near if _same_values(each, whole)]
        near.sort(key=lambda each: (error([each], [whole]) > REORDERED, abs(_key(each) - key)))
        return near[0].name if near else None


def _key(value: Value) -> float:
    """The sum of the values over their norm: about 1 in size, and hardly moved by a cast."""
    return value.mean * value.numel / value.norm


def _runs(sequence: list[Value], numel: int) -> Iterator[tuple[list[Value], float]]:
    """Each run of two or more neighbours that has this many values, with its key."""
    ends = list(itertools.accumulate((each.numel for each in sequence), initial=0))
    sums = list(itertools.accumulate((each.mean * each.numel for each in sequence), initial=0.0))
    squares = list(itertools.accumulate((each.norm**2 for each in sequence), initial=0.0))
    stops = {end: stop for stop, end in enumerate(ends)}
    for start in range(len(sequence)):
        stop = stops.get(ends[start] + numel, start)
        if stop > start + 1 and (square := squares[stop] - squares[start]) > 0:
            yield sequence[start:stop], (sums[stop] - sums[start]) / square**0.5


def _bias_of(weight: str) -> str:
    """torch also has names such as `in_proj_weight` and `weight_ih_l0`."""
    path, dot, name = weight.rpartition(".")
    return path + dot + (name.replace("weight", "bias") if "weight" in name else "bias")


def _whole(pieces: list[Value]) -> Value:
    """A parameter's shards together. Replicas count once."""
    if _varies(pieces[0]):
        pieces = list({each.hash: each for each in pieces}.values())
    whole = pooled(pieces)
    if len(pieces) > 1 and len(pieces[0].axes) > 1:
        whole.shape = (len(pieces), *pieces[0].shape)
    return whole


def _varies(value: Value) -> bool:
    return value.min < value.max and value.norm > 0


def _same_spread(a: Value, b: Value) -> bool:
    return statistics_error(a, b) <= max(a.eps, b.eps, LEAST_EPS)


def _same_values(a: Value, b: Value) -> bool:
    return a.numel == b.numel and _same_spread(a, b)


def _families(values: Iterable[Value], key: Callable[[Value], object]) -> dict[object, list[Value]]:
    families = defaultdict(list)
    for value in values:
        families[key(value)].append(value)
    return families


def _spans(groups: list[Group], side: int) -> dict[tuple[int, int], list[str]]:
    """Modules, innermost first, under a key that two share if they hold the same groups."""
    count: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for number, group in enumerate(groups):
        for path in _holders((group.a, group.b)[side]):
            count[path] += 1
            total[path] += hash((number, len(groups)))
    spans = defaultdict(list)
    for path in sorted(count, key=len, reverse=True):
        spans[count[path], total[path]].append(path)
    return spans


def _holders(names: Sequence[str]) -> set[str]:
    """The paths of all modules around these parameters."""
    parts = [name.split(".") for name in names]
    return {".".join(each[:depth]) for each in parts for depth in range(1, len(each))}


def _unpaired_leaves(calls: dict[str, Named], paired: set[str]) -> Iterator[str]:
    """Modules without children that change their input. One that hands it on fits anywhere."""
    parents = {path.rpartition(".")[0] for path in calls["output"]}
    for path, (output, *_) in calls["output"].items():
        given = calls["input"].get(path, [output])[0]
        changes = given is not output and (output.hash is None or given.hash != output.hash)
        if path and changes and path not in paired and path not in parents:
            yield path
