"""The one guarded way to read a user's tensor without changing or crashing the run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import _functorch

_C: Any = torch._C
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_OPAQUE_DTYPES = frozenset(
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
    and str(dtype).removeprefix("torch.").startswith(("bits", "float4", "q"))
    or str(dtype) in [f"torch.{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)]
)


def readable(tensor: torch.Tensor) -> torch.Tensor | None:
    """A plain strided tensor with this one's values, or None if reading it is not safe.

    A DTensor gives its local shard, and a sparse or nested tensor its stored values. The result
    shares the user's memory: never write to it, and never call `.numpy()` on it, which would make
    its storage unresizable. Compute on it inside `unobserved()`.
    """
    if type(tensor) in _PLAIN_TYPES and _is_ordinary(tensor):
        return tensor
    if type(tensor) not in _PLAIN_TYPES and not _has_own_memory(tensor):
        inner = _wrapped(tensor)
        return None if inner is None else readable(inner)
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return readable(_functorch.get_unwrapped(tensor))
    if tensor.layout is not torch.strided or tensor.is_nested:
        return _stored_values(tensor)
    if tensor.is_meta or tensor.dtype in _OPAQUE_DTYPES or tensor._is_zerotensor():
        return None
    if not torch._C._has_storage(tensor):
        return None
    # FSDP frees a parameter's storage and keeps its shape.
    if tensor.untyped_storage().nbytes() == 0 and tensor.numel():
        return None
    return tensor


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """The usual case, in few calls: nearly every other kind of tensor lacks an address."""
    try:
        has_memory = tensor.data_ptr() > tensor.storage_offset() * 16  # The widest dtype.
    except RuntimeError:
        return False
    return has_memory and not tensor.is_nested and tensor.dtype not in _OPAQUE_DTYPES


def _has_own_memory(tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor):
        return False
    return type(tensor).__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl


def _wrapped(tensor: torch.Tensor) -> torch.Tensor | None:
    kind = type(tensor).__name__
    if kind == "DTensor":
        return tensor._local_tensor  # type: ignore[attr-defined]
    if kind == "NestedTensor":
        return tensor._values  # type: ignore[return-value]
    if kind == "AsyncCollectiveTensor" and tensor.completed:  # type: ignore[attr-defined]
        return tensor.elem  # type: ignore[attr-defined]
    return None


def _stored_values(tensor: torch.Tensor) -> torch.Tensor | None:
    if tensor.is_mkldnn:
        return None
    with unobserved():
        return readable(tensor._values() if tensor.is_sparse else tensor.detach().values())


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Compute out of sight of autograd, autocast, tracers, torch.func and everyone's modes."""
    tracing = torch._C._get_tracing_state()
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        if tracing is None:
            yield
            return
        _C._set_tracing_state(None)
        try:
            yield
        finally:
            _C._set_tracing_state(tracing)


def write_count(tensor: torch.Tensor) -> int | None:
    """A number that changes when torch writes to the tensor. Inference tensors have none.

    Writes through `.data`, NumPy or a collective do not change it.
    """
    return None if tensor.is_inference() else tensor._version
