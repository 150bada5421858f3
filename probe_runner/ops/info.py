"""What kind of operation a call is, going by its name. `schemas.py` adds what torch knows."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal, cast

from probe_runner.ops import table

Role = Literal[
    "compute", "view", "copy", "move", "fill", "factory", "allocate", "import", "read", "manage"
]

# The user chooses the names of these records, so a name says nothing about what they compute.
_NAMED_BY_USER = ("Module", "Autograd", "Triton")
_OPERATOR = re.compile(
    r"__([ir])(add|sub|mul|div|truediv|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift)__"
)
_FUSED_OVER_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")


@dataclass(frozen=True)
class OpInfo:
    """`name` is one spelling for `add`, `add_`, `__iadd__`, `__radd__` and `_foreach_add_`.

    `role` says where the result's values come from:

    compute   arithmetic, or anything unknown
    view      the same memory as its input
    copy      the same values as its input, possibly in new memory or another dtype
    move      rearranged or chosen from its inputs, with no arithmetic
    fill      written over its first argument, which it does not read
    factory   made from nothing; it reads only the shapes of its tensors
    allocate  uninitialised memory
    import    from outside torch, such as a NumPy array
    read      it hands a number to Python
    manage    nowhere: it does bookkeeping, such as waiting for a collective
    """

    name: str
    role: Role = "compute"
    in_place: bool = False
    per_item: bool = False  # It takes lists, and treats each position in them by itself.
    pointwise: bool = False  # Known only while the call runs, since it comes from torch's tags.
    samples: bool = False  # Its result is random numbers.
    drops: bool = False  # It applies a random mask or slope to its input.
    rounds: bool = False  # Its result is a float that changes in steps.
    compares: bool = False  # Its result depends on comparing or counting values, and can jump.
    selects: bool = False  # It picks among its inputs by their size.
    kinked: bool = False  # It is continuous, but its derivative jumps.
    sums: bool = False
    averages: bool = False
    linear: bool = False  # Its backward is the same whatever its inputs are.
    multiplies: bool = False  # A product of matrices or vectors.
    symmetric: bool = False  # Reversing its inputs' elements only reverses its result's.
    contracts: bool = False  # It runs such products inside.
    convolves: bool = False  # On a GPU it goes to cuDNN, as recurrent layers do too.
    cancels: bool = False  # A small result can come from large inputs, and keeps their error.
    exponentiates: bool = False  # An input's absolute error becomes the result's relative error.
    logarithmic: bool = False
    is_loss: bool = False
    takes_masks: bool = False  # A hugely negative input means "leave this position out".
    solves: bool = False  # It solves, inverts or factors a matrix.
    free_signs: bool = False  # Each vector of its result is right with either sign.
    side_results: bool = False  # Its results after the first, such as a mean, serve its backward.
    has_workspace: bool = False  # It hands its backward a buffer that it wrote only in part.

    @property
    def random(self) -> bool:
        return self.samples or self.drops


@lru_cache(maxsize=4096)
def op_info(op: str, family: str) -> OpInfo:
    """The facts about the `op` of a record. `family` is the first word of the record's name."""
    if family in _NAMED_BY_USER:
        return OpInfo(op)
    name, in_place = spelling(op), is_in_place(op)
    traits = {trait: _lists(names, name) for trait, names in table.TRAITS.items()}
    traits["side_results"] &= "backward" not in name
    role = "fill" if in_place and _lists(table.FILLS, name) else _role(name)
    return OpInfo(name, role, in_place, op.startswith(_FUSED_OVER_LISTS), **traits)


def spelling(op: str) -> str:
    operator = _OPERATOR.fullmatch(op)
    name = operator[2] if operator and op != "__rsub__" else op.strip("_").lower()
    name = name.removeprefix("foreach_").removeprefix("native_").removesuffix("_forward")
    return table.SYNONYMS.get(name, name)


def is_in_place(op: str) -> bool:
    if operator := _OPERATOR.fullmatch(op):
        return operator[1] == "i"
    return op == "__setitem__" or op.endswith("_") and not op.endswith("__")


def _role(name: str) -> Role:
    listed = (role for role, names in table.ROLES.items() if _lists(names, name))
    return cast(Role, next(listed, "compute"))


def _lists(patterns: str, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
