"""The ops for which torch uses another formula under any dispatch mode, as the manual lists."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Change(NamedTuple):
    """`applies` takes the kernel's arguments."""

    what: str
    applies: Callable[[Sequence[Any]], bool]


def _needs_gradient(value: Any) -> bool:
    return torch.is_grad_enabled() and getattr(value, "requires_grad", False)


def _without_gradient(args: Sequence[Any]) -> bool:
    return not _needs_gradient(args[0])


def _of_whole_tensor(op: str) -> Change:
    what = f"the gradient of {op} over a whole tensor, where 0.0 can become -0.0"
    return Change(what, lambda args: len(args) == 1 and _needs_gradient(args[0]))


_FILL_VALUE = Change("the gradient of masked_fill's value", lambda args: _needs_gradient(args[2]))

CHANGED_BITS = {
    "prod": Change("the gradient of prod", lambda args: _needs_gradient(args[0])),
    "_linalg_svd": Change("svdvals, and norms built on it, without gradients", _without_gradient),
    "_linalg_eigh": Change("eigvalsh without gradients", _without_gradient),
    "linalg_eig": Change("eigvals without gradients", _without_gradient),
    "masked_fill": _FILL_VALUE,
    "masked_fill_": _FILL_VALUE,
    **{op: _of_whole_tensor(op) for op in ("min", "max", "median", "nanmedian")},
}
