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
from probe_runner.tensors.device import DeviceReader, PendingSummary
from probe_runner.tensors.pieces import pieces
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


def begin_summary(
    tensor: torch.Tensor, fused: bool = True, reader: DeviceReader | None = None
) -> Summary | PendingSummary | None:
    """Read a tensor now, without waiting for its device. None if it cannot be read.

    What is returned does not hold the tensor. Tensors that are given the same `reader` share
    their launches.
    """
    values = readable(tensor)
    if values is None:
        return None
    if values is not tensor and _is_sparse(tensor):
        values = tensor
    elif fused and (summary := summarize_fused(values)) is not None:
        return summary
    with unobserved():
        if values.is_cpu:
            return _reduce_on_cpu(values)
        return _begin_alone(values, fused) if reader is None else reader.begin(values, fused)


def finish_summaries(begun: Sequence[Summary | PendingSummary]) -> list[Summary]:
    """Complete what `begin_summary` returned, with one copy from each device."""
    pending = [each for each in begun if isinstance(each, PendingSummary) and each.result is None]
    if pending := list(dict.fromkeys(pending)):
        with unobserved():
            for each, summary in zip(pending, device.finish(pending), strict=True):
                each.result = summary
    return [cast(Summary, getattr(each, "result", each)) for each in begun]


def _begin_alone(tensor: torch.Tensor, fused: bool = False) -> PendingSummary:
    reader = DeviceReader()
    pending = reader.begin(tensor, fused)
    reader.close_batches()
    return pending


def _reduce_on_cpu(tensor: torch.Tensor) -> Summary:
    if _is_sparse(tensor):
        return device.finish([_begin_alone(tensor)])[0]
    digest = xxhash.xxh3_128()
    for piece in pieces(tensor):
        digest.update(np.from_dlpack(piece.view(torch.uint8).detach()).data)
    key = tensor.dtype, digest.digest()
    if known := recent.find(key):
        return recent.reshaped(known[0], tuple(tensor.shape))
    summary = device.finish([_begin_alone(tensor)])[0]
    recent.keep(key, summary)
    return summary


def _is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout is not torch.strided and not tensor.is_nested
