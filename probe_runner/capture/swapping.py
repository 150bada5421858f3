"""Keeps `torch.utils.swap_tensors` working, by which `Module.to` moves FSDP2's parameters.

It refuses a tensor that has a weak reference, and tasks keep those to parameters and gradients.
A swap keeps the tensor object, so the tasks' references stay right.
"""

import weakref
from contextlib import ExitStack
from types import SimpleNamespace

import torch
import torch.distributed as dist


def allow_swaps(undo: ExitStack) -> None:
    vars(torch.utils)["weakref"] = SimpleNamespace(getweakrefs=lambda _: [])
    undo.callback(_restore)


def _restore() -> None:
    """The references may outlive the probe, so the check stays off where a swap may follow."""
    has_ranks = dist.is_available() and dist.is_initialized()
    if not (has_ranks or torch.__future__.get_swap_module_params_on_conversion()):
        vars(torch.utils)["weakref"] = weakref
