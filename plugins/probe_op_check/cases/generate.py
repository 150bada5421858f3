"""The arguments of a case, and the cases of a suite, each with its label in the case matrix."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from probe_op_check.cases import shapes
from probe_op_check.cases.case import LAYOUTS, MESHES, Case, parse_sizes
from probe_op_check.cases.shapes import LEADING, Axis
from probe_op_check.options import Options
from probe_op_check.suite import OMITTED, Suite, Tensor


def arguments_of(suite: Suite, case: Case) -> dict[str, Any]:
    """The chosen alternative of each argument that is passed."""
    chosen = {
        name: alternatives[int(case.of(name, "choice") or 0)]
        for name, alternatives in suite.arguments.items()
    }
    if "rejected" in case.traits:
        chosen |= list(suite.rejected.values())[int(case.traits["rejected"])]
    return {name: each for name, each in chosen.items() if each is not OMITTED}


def tensors_of(suite: Suite, case: Case) -> dict[str, Tensor]:
    return {name: x for name, x in arguments_of(suite, case).items() if isinstance(x, Tensor)}


def shape_of(name: str, tensor: Tensor, case: Case) -> list[int]:
    axes = shapes.present(tensor.shape, case.sizes)
    broadcast = case.of(name, "broadcast")
    while broadcast == "dropped" and axes and axes[0].broadcasts:
        axes.pop(0)
    return [
        1 if axis.broadcasts and broadcast in ("ones", f"axis{index}") else axis.size(case.sizes)
        for index, axis in enumerate(axes)
    ]


def largest_input(suite: Suite, case: Case) -> int:
    counts = [math.prod(shape_of(name, x, case)) for name, x in tensors_of(suite, case).items()]
    return max(counts, default=0)


def dimensions(suite: Suite) -> list[str]:
    """The names of the suite's dimensions, with those of `...` first if it has them."""
    declared = [each for alternatives in suite.arguments.values() for each in alternatives]
    declared += [each for changes in suite.rejected.values() for each in changes.values()]
    tensors = [each for each in declared if isinstance(each, Tensor)]
    axes: list[Axis] = [axis for tensor in tensors for axis in shapes.parse(tensor.shape)]
    names = [axis.name for axis in axes if axis.name]
    names += [tensor.high for tensor in tensors if isinstance(tensor.high, str)]
    return sorted(dict.fromkeys(names), key=lambda name: name not in LEADING)


Labelled = Iterator[tuple[str, Case]]

MAX_GRID = 256
POSITIVE = {"values": "positive"}

# Each dimension gets a different size, so that swapped axes give a wrong shape.
_ODD = (3, 5, 7, 9, 11, 13)
_EVEN = (4, 6, 8, 10, 12, 14)
# A float16 sum of the positive values goes visibly wrong past 1024.
_LONG = (2053, 521, 131)
_MAX_ELEMENTS = 2**16
# For each timed size: the most that one dimension may be, and that one input may hold.
_TIMED = ((8, 2**10), (128, 2**14), (2048, 2**18))


def unsharded_cases(suite: Suite, options: Options, seed: int) -> Labelled:
    for dtype in options.dtypes:
        plain = plain_case(suite, dtype)
        for choices in _single_choices(suite):
            chosen = plain.plus(choices)
            yield from _sizes(suite, chosen)
            yield from _layouts(suite, chosen)
            yield from _broadcasts(suite, chosen)
            yield from _frozen_inputs(suite, chosen)
        yield from _long_sizes(suite, plain)
        for choices in _grid(suite, random.Random(seed)):
            yield "argument grid", plain.plus(choices)
        yield from _random(suite, plain, options.random_cases, random.Random(f"{seed} {dtype}"))
        for index, description in enumerate(suite.rejected):
            yield f"rejects {description}", plain.plus({"rejected": str(index)})


def sharded_cases(suite: Suite, options: Options) -> Labelled:
    """The first dtype runs on every mesh. Other dtypes and arguments run on two ranks only."""
    uneven, *other_dtypes = (plain_case(suite, dtype) for dtype in options.dtypes)
    even = uneven.resized(dict(zip(uneven.sizes, itertools.cycle(_EVEN))))
    for mesh in MESHES:
        for case in (even, uneven):
            yield from _placements(suite, case.plus({"mesh": mesh}), alone=case is uneven)
    for case in [*other_dtypes, *map(uneven.plus, _single_choices(suite))]:
        yield from _placements(suite, case.plus({"mesh": "2"}), alone=False)


def timed_cases(suite: Suite, options: Options) -> Iterator[Case]:
    plain = plain_case(suite, options.dtypes[0])
    for text in options.sizes:
        yield plain.resized({k: v for k, v in parse_sizes(text).items() if k in dimensions(suite)})
    for size, elements in () if options.sizes else _TIMED:
        while size > 1 and largest_input(suite, _all(plain, size)) > elements:
            size //= 2
        yield _all(plain, size)
    if not options.sizes and largest_input(suite, _all(plain, 2)) > _TIMED[-1][1] // 4:
        yield from (_all(plain, size) for size in (2, 4))  # Large samples still get a few batches.


def plain_case(suite: Suite, dtype: str) -> Case:
    """Small odd sizes, two axes for `...`, and the first alternative of each argument."""
    names = [name for name in dimensions(suite) if name != LEADING[-1]]
    return Case(dtype, dict(zip(names, itertools.cycle(_ODD))))


def grid_size(suite: Suite) -> int:
    return math.prod(map(len, suite.arguments.values()))


def _all(case: Case, size: int) -> Case:
    return case.resized(dict.fromkeys(case.sizes, size))


def _sizes(suite: Suite, plain: Case) -> Labelled:
    yield "odd sizes", plain
    # These stay inside the domain of log, sqrt and acos, where normal values give NaN.
    yield "positive values", plain.plus(POSITIVE)
    for size in (1, 0):
        for name in plain.sizes:
            yield f"{name} = {size}", plain.resized({name: size})
        yield f"all sizes {size}", _all(plain, size)
    for size in (8, 33):
        if largest_input(suite, _all(plain, size)) <= _MAX_ELEMENTS:
            yield f"all sizes {size}", _all(plain, size)
    if LEADING[0] in plain.sizes:
        named = {name: size for name, size in plain.sizes.items() if name not in LEADING}
        for count in (0, 1, 3):
            leading = dict(zip(LEADING[:count], _ODD, strict=False))
            yield f"{count}-dim for ...", replace(plain, sizes=leading | named)


def _long_sizes(suite: Suite, plain: Case) -> Labelled:
    for name in plain.sizes:
        cases = [_all(plain, 3).resized({name: size}) for size in _LONG]
        for case in [each for each in cases if largest_input(suite, each) <= _MAX_ELEMENTS][:1]:
            yield f"long {name}", case
            yield f"long {name}", case.plus(POSITIVE)


def _layouts(suite: Suite, plain: Case) -> Labelled:
    names = list(tensors_of(suite, plain))
    for layout in LAYOUTS:
        together = plain.plus({f"{name}.layout": layout for name in names})
        yield f"non-contiguous: {layout}", together
        yield f"non-contiguous: {layout}", together.plus(POSITIVE)
    for name in names:
        yield "non-contiguous: strided", plain.plus({f"{name}.layout": "strided"})


def _broadcasts(suite: Suite, plain: Case) -> Labelled:
    dropped = {}
    for name, tensor in tensors_of(suite, plain).items():
        axes = shapes.present(tensor.shape, plain.sizes)
        ways = [f"axis{index}" for index, axis in enumerate(axes) if axis.broadcasts]
        for way in [*ways, "ones", "dropped"] if ways else []:
            yield f"{name} broadcast", plain.plus({f"{name}.broadcast": way})
            dropped[f"{name}.broadcast"] = "dropped"
    if dropped:
        yield "all broadcast", plain.plus(dropped)


def _frozen_inputs(suite: Suite, plain: Case) -> Labelled:
    """Kernels often take another path for an input that needs no gradient."""
    names = list(tensors_of(suite, plain))
    for frozen in [names, *([name] for name in names)]:
        yield "inputs without gradient", plain.plus({f"{name}.grad": "off" for name in frozen})


def _random(suite: Suite, plain: Case, count: int, chance: random.Random) -> Labelled:
    for _ in range(count):
        case = plain.resized({name: chance.randint(2, 70) for name in plain.sizes})
        case = case.plus(_choices(suite, chance.randrange(grid_size(suite))))
        while (
            largest_input(suite, case) > _MAX_ELEMENTS and max(case.sizes.values(), default=0) > 3
        ):
            case = case.resized({name: size // 2 + 1 for name, size in case.sizes.items()})
        yield "random sizes", case


def _single_choices(suite: Suite) -> Iterator[dict[str, str]]:
    yield {}
    for name, alternatives in suite.arguments.items():
        for index in range(1, len(alternatives)):
            yield {f"{name}.choice": str(index)}


def _grid(suite: Suite, chance: random.Random) -> list[dict[str, str]]:
    count = grid_size(suite)
    points = (
        range(count) if count <= MAX_GRID else [chance.randrange(count) for _ in range(MAX_GRID)]
    )
    return [_choices(suite, point) for point in points]


def _choices(suite: Suite, point: int) -> dict[str, str]:
    """The alternatives at one point of the argument grid."""
    choices = {}
    for name, alternatives in suite.arguments.items():
        point, index = divmod(point, len(alternatives))
        if index:
            choices[f"{name}.choice"] = str(index)
    return choices


def _placements(suite: Suite, case: Case, alone: bool) -> Labelled:
    ways = _ways_to_place(suite, case, alone and len(case.mesh) == 1)
    uneven = "uneven " if any(size % 2 for size in case.sizes.values()) else ""
    for labels in itertools.product(ways, repeat=len(case.mesh)):
        traits = {
            f"{name}.placement": ",".join(ways[label].get(name, "R") for label in labels)
            for name in tensors_of(suite, case)
            if any(name in ways[label] for label in labels)
        }
        label = " x ".join(labels)
        if "Shard" in label or alone or case.ranks == 1:
            yield (uneven if "Shard" in label else "") + label, case.plus(traits)


def _ways_to_place(suite: Suite, case: Case, alone: bool) -> dict[str, Mapping[str, str]]:
    """Placements on one mesh axis: of all inputs alike and, with `alone`, of each by itself."""
    together: dict[str, dict[str, str]] = {"Replicate": {}}
    apart = {}
    for name, tensor in tensors_of(suite, case).items():
        for index, axis in enumerate(shapes.present(tensor.shape, case.sizes)):
            sharded = together.setdefault(f"Shard({axis.name or f'size {axis.factor}'})", {})
            if sharded.setdefault(name, f"S{index}") != f"S{index}":  # As in the shape "N N".
                together[f"Shard({index}) of {name}"] = {name: f"S{index}"}
            apart[f"Shard({index}) of {name}"] = {name: f"S{index}"}
        if tensor.dtype is None:
            together.setdefault("Partial", {})[name] = "P"
            apart[f"Partial {name}"] = {name: "P"}
    return {**together, **(apart if alone else {})}
