"""Which kernel last wrote each tensor, and from which earlier results. It holds no tensor.

This is kept for every kernel, so it does as little as it can. `upstream.py` walks it once a value
has gone wrong.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from probe_runner.observing import Call, StorageMap, readable

# Older results forget their parents, or a weight's would reach back to the first step.
_RECENT = 4096
_WALKED = 256
# These take a table first, and then indices into it.
_LOOKUPS = ("index", "index_select", "gather")


class Result:
    """One output of a kernel. `norm` is 0 for integers.

    at_set_up  it was made before any model was called
    forgot     its parents were dropped, since it is old
    remark     what was wrong with it while it was still finite, as a sentence
    ignores    it tells real labels from ignored ones, as `labels != -100` does
    """

    __slots__ = (
        "call", "norm", "numel", "dtype", "parents", "at_set_up", "forgot", "remark", "ignores"
    )  # fmt: skip

    def __init__(
        self, call: Call, values: torch.Tensor, norm: float, parents: Sequence["Result"]
    ) -> None:
        self.call = call
        self.norm = norm
        self.numel = values.numel()
        self.dtype = values.dtype
        self.parents = parents
        self.at_set_up = self.forgot = self.ignores = False
        self.remark: str | None = None

    def describes(self, tensor: torch.Tensor) -> bool:
        """Whether `norm` is that of this view. Imported memory is often refilled outside torch."""
        info = self.call.info
        if info.in_place or info.role in ("allocate", "import") or type(tensor) is not torch.Tensor:
            return False
        if self.numel != tensor.numel() or self.dtype is not tensor.dtype:
            return False
        try:  # An expanded view can have as many elements as its base, and another norm.
            return 0 not in tensor.stride()
        except RuntimeError:  # A nested tensor has no strides.
            return False

    @property
    def is_discrete(self) -> bool:
        return not (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def rms(self) -> float:
        return float(self.norm / max(self.numel, 1) ** 0.5)


class Lineage:
    def __init__(self) -> None:
        self._results: StorageMap[Result] = StorageMap()
        self._recent: deque[Result] = deque()
        self._first: dict[tuple[str | None, int | None, str], tuple[int, float]] = {}
        self._set_up_room = _RECENT
        self.last_allocation = -1  # The step in which memory was last allocated and not filled.

    def of(self, tensor: torch.Tensor) -> Result | None:
        if type(tensor) is torch.Tensor:
            try:  # This is quicker than `readable`, and reads no value.
                return self._results.get(tensor)
            except RuntimeError:  # It has no storage of its own, as a sparse tensor has none.
                pass
        values = readable(tensor)
        return None if values is None else self._results.get(values)

    def parents(self, args: Sequence[Any]) -> list[Result]:
        return self.parents_and_norm(args)[0]

    def parents_and_norm(self, args: Sequence[Any]) -> tuple[list[Result], float]:
        """Also the largest norm that a kernel gave one of these tensors as a whole, or 0."""
        parents, largest = [], 0.0
        for argument in args:
            if isinstance(argument, torch.Tensor):
                if (result := self.of(argument)) is not None:
                    parents.append(result)
                    if result.norm > largest and result.describes(argument):
                        largest = result.norm
            elif type(argument) is list and argument and not isinstance(argument[0], int):
                parents += self.parents(argument)
        return parents, largest

    def item_parents(self, call: Call, index: int) -> list[Result]:
        """The parents of one output of a foreach kernel."""
        lists = [each for each in call.args if isinstance(each, list) and each]
        return self.parents([each[index % len(each)] for each in lists])

    def add(self, call: Call, values: torch.Tensor, norm: float, parents: list[Result]) -> Result:
        result = self._results[values] = Result(call, values, norm, parents)
        if call.info.role == "allocate":
            self.last_allocation = call.step
        key = call.site.file, call.site.line, call.op
        first = self._first.get(key)
        if first is None or first[0] == call.step and first[1] < norm:
            self._first[key] = call.step, norm
        if self._set_up_room and self._is_set_up(call):
            result.at_set_up = True
            if parents:  # These keep their parents, to show how a table was made.
                self._set_up_room -= 1
                return result
        self._recent.append(result)
        if len(self._recent) > _RECENT:
            oldest = self._recent.popleft()
            oldest.parents, oldest.forgot = (), True
        return result

    def _is_set_up(self, call: Call) -> bool:
        if call.module is not None or call.phase != "forward":
            self._set_up_room = 0
        return self._set_up_room > 0

    def forget(self, values: torch.Tensor) -> None:
        self._results.pop(values)

    def first_at_site(self, result: Result) -> tuple[int, float]:
        """The first step in which this result's line ran, and the largest norm that it gave."""
        call = result.call
        return self._first[call.site.file, call.site.line, call.op]


def ancestors(start: Sequence[Result], enters: Callable[[Result], bool]) -> Iterator[Result]:
    """`start` and what it was made from, nearest first, through the results that `enters`."""
    pending, seen = deque(start), set(start)
    for _ in range(_WALKED):
        if not pending:
            return
        yield (result := pending.popleft())
        new = [each for each in result.parents if each not in seen] if enters(result) else []
        seen.update(new)
        pending.extend(new)


def value_ancestors(start: Sequence[Result], enters: Callable[[Result], bool]) -> Iterator[Result]:
    """As `ancestors`, without the integers that only chose among floats, as indices do."""
    indices: set[Result] = set()
    for result in ancestors(start, lambda each: each not in indices and enters(each)):
        if result not in indices:
            yield result
            if not result.is_discrete and result.call.info.role == "move":
                indices.update(each for each in result.parents if each.is_discrete)
            elif result.call.info.name in _LOOKUPS:
                indices.update(result.parents[1:])
