"""Summarizes a GPU's tensor with the Triton kernel, where there is a Triton that works."""

import importlib.util
import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from probe_runner.tensors.torch_kernel import reduce_piece
from probe_runner.tensors.totals import SLOTS, merge_rows

# The devices that Triton compiles for. ROCm's are called "cuda" too.
DEVICE_TYPES = ("cuda", "xpu")
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class FusedKernel:
    """The kernel on one device. Once `failure` is set, it must be left alone."""

    def __init__(self, device: torch.device) -> None:
        self.failure: str | None = None
        self._device = device
        self._checked: set[torch.dtype] = set()

    def reduce(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The row of sums of a strided tensor, or None if torch's ops must compute it."""
        if tensor.dtype not in DTYPES or tensor.is_neg() or not tensor.numel():
            return None
        try:
            from probe_runner.tensors.triton_kernel import reduce

            with torch.accelerator.device_index(self._device.index):
                if tensor.dtype not in self._checked:
                    _check(reduce, tensor.dtype, self._device)
                    self._checked.add(tensor.dtype)
                return reduce(tensor)
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise  # torch's ops would fare no better.
        except Exception as error:
            # Triton has an error of its own for a failed device. This raises torch's.
            torch.accelerator.synchronize(self._device)
            reason = str(error).strip().rpartition("\n")[2]
            self.failure = (
                f"The Triton kernel for summaries failed on {self._device} "
                f"({type(error).__name__}: {reason}). torch's own ops took its place, "
                "which give the same results more slowly."
            )
            return None


@cache
def fused_kernel(device: torch.device) -> FusedKernel | None:
    """None without Triton. It is imported only when a tensor needs it."""
    usable = device.type in DEVICE_TYPES and importlib.util.find_spec("triton") is not None
    return FusedKernel(device) if usable else None


def _check(
    kernel: Callable[[torch.Tensor], torch.Tensor], dtype: torch.dtype, device: torch.device
) -> None:
    """Hold the kernel against torch's ops on the CPU, on a few blocks with every kind of value."""
    values = torch.linspace(-3, 5, 3 * SLOTS - 16, dtype=torch.float32, device="cpu")
    specials = [math.nan, math.inf, -math.inf, -0.0, torch.finfo(dtype).tiny / 2]
    values[: len(specials)] = values.new_tensor(specials)
    values = values.to(dtype)
    rows = kernel(values.to(device)).cpu(), reduce_piece(values, 0)
    (ours, our_sketch), (expected, sketch) = (
        merge_rows(list(each.numpy()), len(values), False) for each in rows
    )
    same_hash = (ours[-1] - expected[-1]) % 2**64 == 0
    apart = np.frombuffer(our_sketch, np.float32) - np.frombuffer(sketch, np.float32)
    if not (same_hash and np.allclose(ours[:-1], expected[:-1]) and abs(apart).max() < 1e-6):
        raise ArithmeticError("its results for a test tensor differ from the CPU's")
