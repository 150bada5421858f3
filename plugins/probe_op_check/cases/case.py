"""One call of an operator, described by a line of text from which it can be made again."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from probe_op_check.cases.shapes import LEADING, MAX_ELEMENTS
from probe_runner.plugin import UsageError

DTYPES = ("float32", "float16", "bfloat16", "float64")
LAYOUTS = ("transposed", "strided", "offset")
MESHES = ("1", "2", "2x2")

# How a case may differ from the plain one. Those that start with a dot follow an argument's name.
_TRAITS = {
    "values": "positive",
    "mesh": "|".join(MESHES),
    "rejected": r"[0-9]{1,4}",  # Which of the suite's rejected inputs.
    ".choice": r"[0-9]{1,4}",  # Which of the argument's alternatives.
    ".layout": "|".join(LAYOUTS),
    ".broadcast": r"axis[0-9]|ones|dropped",
    ".grad": "off",
    ".placement": r"(R|P|S[0-9])(,(R|P|S[0-9]))?",
}


@dataclass(frozen=True)
class Case:
    """Written as `float32 B=3 D=5 x.layout:transposed`."""

    dtype: str
    sizes: Mapping[str, int]
    traits: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        traits = [f"{key}:{value}" for key, value in sorted(self.traits.items())]
        return " ".join([self.dtype, *filter(None, [sizes_text(self.sizes)]), *traits])

    @classmethod
    def parse(cls, text: str) -> "Case":
        dtype, *words = text.split() or [""]
        traits = dict(word.split(":", 1) for word in words if ":" in word)
        if dtype not in DTYPES or not all(map(_is_trait, traits, traits.values())):
            raise UsageError(
                f"task.case: {text!r} is malformed. Copy it from a finding's command, "
                'or give a dtype and sizes, as in "float32 B=3 D=5".'
            )
        sizes = parse_sizes(" ".join(word for word in words if ":" not in word), "task.case")
        return cls(dtype, sizes, traits)

    @property
    def mesh(self) -> tuple[int, ...]:
        """The shape of the device mesh, which is empty for an unsharded case."""
        return tuple(map(int, self.traits["mesh"].split("x"))) if "mesh" in self.traits else ()

    @property
    def ranks(self) -> int:
        """How many ranks run it, or 0 for one process with no process group."""
        return math.prod(self.mesh) if self.mesh else 0

    @property
    def is_empty(self) -> bool:
        return 0 in self.sizes.values()

    @property
    def weight(self) -> tuple[int, ...]:
        """Orders cases from the easiest to debug. A 0 would look like the cause, so it is last."""
        volume = math.prod(size or 1 for size in self.sizes.values())
        return self.ranks, list(self.sizes.values()).count(0), volume, len(self.traits)

    def of(self, argument: str, trait: str) -> str | None:
        return self.traits.get(f"{argument}.{trait}")

    def has(self, trait: str) -> bool:
        return any(key.endswith(trait) for key in self.traits)

    def plus(self, traits: Mapping[str, str]) -> "Case":
        return replace(self, traits={**self.traits, **traits})

    def without(self, trait: str) -> "Case":
        return replace(self, traits={k: v for k, v in self.traits.items() if not k.endswith(trait)})

    def resized(self, sizes: Mapping[str, int]) -> "Case":
        return replace(self, sizes={**self.sizes, **sizes})

    def simpler(self) -> Iterator["Case"]:
        """The cases one step simpler than this. No size becomes 0: that could fail another way."""
        for key in self.traits:
            if key not in ("mesh", "rejected"):
                yield replace(self, traits={k: v for k, v in self.traits.items() if k != key})
        leading = [name for name in LEADING if name in self.sizes]
        if leading and not self.mesh:
            yield replace(self, sizes={k: v for k, v in self.sizes.items() if k != leading[-1]})
        for name, size in self.sizes.items():
            step = max(size // 32, 1)
            for smaller in sorted({1, 2, size // 2, size * 3 // 4, size - step}):
                if 0 < smaller < size:
                    yield self.resized({name: smaller})


def parse_sizes(text: str, key: str = "task.sizes") -> dict[str, int]:
    matches = [re.fullmatch(r"(\w+)=([0-9]{1,10})", word) for word in text.split()]
    sizes = {match[1]: int(match[2]) for match in matches if match}
    if len(sizes) < len(matches) or any(size > MAX_ELEMENTS for size in sizes.values()):
        raise UsageError(f'{key}: {text!r} is malformed. Write sizes as in "B=8 D=512".')
    return sizes


def sizes_text(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def _is_trait(key: str, value: str) -> bool:
    pattern = _TRAITS.get(key[max(key.rfind("."), 0) :])
    return pattern is not None and re.fullmatch(pattern, value) is not None
