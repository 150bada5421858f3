"""Takes apart the names of stored records and slots. A live call has these as fields."""

import re
from functools import lru_cache
from typing import NamedTuple

# A module's name ends in `.forward.0`, and every other record's in `.0.forward`.
_DIRECTION = re.compile(r"(.*)\.(forward|backward)(\.\d+)?", re.DOTALL)


class RecordName(NamedTuple):
    """`family` is the first word, such as `Module`, `Tensor`, `Autograd` or `Aten`.

    `forward` and `backward` are the call's names in each direction. At L2 they are unrelated
    calls, since backward kernels are counted by themselves.
    """

    family: str
    is_backward: bool
    forward: str
    backward: str


class Slot(NamedTuple):
    """`input.0.1` has the role `input` and the key `0.1`.

    The other roles are `output`, `parameter` and `parameter_grad`.
    """

    role: str
    key: str

    @property
    def is_result(self) -> bool:
        return self.role in ("output", "parameter_grad")

    @property
    def position(self) -> int | None:
        """Which positional argument or result holds the tensor. None for one that has a name."""
        first = self.key.partition(".")[0]
        return int(first) if first.isdecimal() else None


@lru_cache(maxsize=65536)
def parse_record(name: str) -> RecordName:
    family, match = name.partition(".")[0], _DIRECTION.fullmatch(name)
    if match is None:
        return RecordName(family, False, name, name)
    head, direction, tail = match.groups("")
    is_backward = direction == "backward"
    return RecordName(family, is_backward, f"{head}.forward{tail}", f"{head}.backward{tail}")


@lru_cache(maxsize=4096)
def parse_slot(slot: str) -> Slot:
    role, _, key = slot.partition(".")
    return Slot(role, key)
