"""What a task needs to run the user's operations a second time and leave no trace."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from probe_runner.capture.events import written_slots
from probe_runner.capture.modes import DispatchMode
from probe_runner.ops.schemas import written_arguments
from probe_runner.replay.rng import RandomState, devices_of_kernel, generators_among
from probe_runner.tensors.nested import tensors_in

_set_tracing_state = torch._C._set_tracing_state  # type: ignore[attr-defined]

_IGNORE_ALL = ("ignore", None, Warning, None, 0)


@contextlib.contextmanager
def isolated(autocast: Mapping[str, torch.dtype | None]) -> Iterator[None]:
    """Compute with autograd, out of sight of modes, tracers, saved-tensor hooks and warnings.

    `autocast` gives each device type's dtype, or None to switch it off there. Autocast's cache of
    weights is neither read nor filled. Tensors are saved for backward unchecked and as they are.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableFuncTorch())
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
            stack.enter_context(hooks)
        if (tracing := torch._C._get_tracing_state()) is not None:
            _set_tracing_state(None)
            stack.callback(_set_tracing_state, tracing)
        _set_autocast(stack, autocast)
        # catch_warnings would make Python forget which of the user's warnings it has shown.
        filters: Any = warnings.filters
        filters.insert(0, _IGNORE_ALL)
        stack.callback(_remove_filter, filters)
        yield


def _remove_filter(filters: list[Any]) -> None:
    if _IGNORE_ALL in filters:
        filters.remove(_IGNORE_ALL)


def _set_autocast(stack: contextlib.ExitStack, wanted: Mapping[str, torch.dtype | None]) -> None:
    for device, dtype in wanted.items():
        enabled = torch.is_autocast_enabled(device)
        if enabled or dtype is not None:
            stack.callback(torch.set_autocast_enabled, device, enabled)
            torch.set_autocast_enabled(device, dtype is not None)
        if dtype is not None:
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_dtype(device, dtype)
            torch.set_autocast_cache_enabled(False)


def _may_communicate(kernel: Any) -> bool:
    """Whether a kernel is a collective, or a custom kernel that may hide one."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return distributed and getattr(kernel, "namespace", None) not in ("aten", "prim", "profiler")


def written_tensors(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return [each for _, each in written_slots(written_arguments(kernel), args, kwargs)]


class Guard(DispatchMode):
    """For rerunning code that the user wrote: stops it before a kernel has a side effect.

    `own` are the tensors that may be written, beside those made under the guard. Generators are
    put back on leaving. `refusal` says why it raised, `dtypes` holds those of every result, and
    `drew` tells whether a kernel was random.
    """

    def __init__(self, own: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.refusal: str | None = None
        self.drew = False
        self.dtypes: set[torch.dtype] = set()
        self._own = {memory_of(tensor) for tensor in own}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _may_communicate(func):
            self._refuse("it may communicate")
        written = written_tensors(func, args, kwargs)
        if any(memory_of(tensor) not in self._own for tensor in written):
            self._refuse("it writes to a tensor that is not an argument")
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.drew = True
            self._random.add(devices_of_kernel(args, kwargs), ())
        self._random.add((), generators_among((*args, *kwargs.values())))
        result = func(*args, **kwargs)
        given = {memory_of(tensor) for tensor in tensors_in(args)}
        for tensor in tensors_in(result):
            self.dtypes.add(tensor.dtype)
            if memory_of(tensor) not in given or func is torch.ops.aten.lift_fresh.default:
                self._own.add(memory_of(tensor))
        return result

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        raise RuntimeError(f"The rerun was stopped: {reason}.")

    def __enter__(self) -> "Guard":
        self._random = RandomState()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._random.restore()


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)
