"""Chooses the path that summarizes a tensor."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import xxhash

from probe_runner.errors import UsageError
from probe_runner.tensors import device, recent
from probe_runner.tensors.access import readable, unobserved
from probe_runner.tensors.cpu import summarize_fused
from probe_runner.tensors.device import PendingSummary
from probe_runner.tensors.summary import Summary


def summarize_now(tensor: torch.Tensor, fused: bool) -> Summary:
    if not isinstance(tensor, torch.Tensor):
        raise UsageError(f"summarize takes a torch.Tensor, not a {type(tensor).__name__}.")
    with unobserved():
        begun = begin_summary(tensor, fused)
        if begun is None:
            raise UsageError(
                f"The values of this {type(tensor).__name__} ({tensor.dtype}, on {tensor.device}) "
                "cannot be read. Convert it to a plain tensor first."
            )
    return finish_summaries([begun])[0]


def begin_summary(tensor: torch.Tensor, fused: bool = True) -> Summary | PendingSummary | None:
    """Read a tensor now, without waiting for its device. None if it cannot be read.

    What is returned holds under a kilobyte for each 4 million values, and not the tensor.
    """
    values = readable(tensor)
    if values is None:
        return None
    if values is not tensor and _is_sparse(tensor):
        values = tensor
    elif fused and (summary := summarize_fused(values)) is not None:
        return summary
    with unobserved():
        return _reduce_on_cpu(values) if values.is_cpu else device.begin(values)


def finish_summaries(begun: Sequence[Summary | PendingSummary]) -> list[Summary]:
    """Complete what `begin_summary` returned, with one copy from each device."""
    pending = [each for each in begun if isinstance(each, PendingSummary) and each.result is None]
    if pending := list(dict.fromkeys(pending)):
        with unobserved():
            for each, summary in zip(pending, device.finish(pending), strict=True):
                each.result, each.rows = summary, []
    return [cast(Summary, getattr(each, "result", each)) for each in begun]


def _reduce_on_cpu(tensor: torch.Tensor) -> Summary:
    if _is_sparse(tensor):
        return device.finish([device.begin(tensor)])[0]
    digest = xxhash.xxh3_128()
    for piece in device.pieces(tensor, device.CPU_PIECE):
        digest.update(np.from_dlpack(piece.view(torch.uint8).detach()).data)
    key = tensor.dtype, digest.digest()
    if known := recent.find(key):
        return recent.reshaped(known[0], tuple(tensor.shape))
    summary = device.finish([device.begin(tensor)])[0]
    recent.keep(key, summary)
    return summary


def _is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided and not tensor.is_nested
