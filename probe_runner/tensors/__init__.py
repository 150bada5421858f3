"""Turns a tensor into a summary: by one fused pass in numba or Triton, else by torch's ops."""

from typing import TYPE_CHECKING

from probe_runner.tensors.summary import Summary

if TYPE_CHECKING:
    import torch


def summarize(tensor: "torch.Tensor", fused: bool = True) -> Summary:
    """A tensor's statistics. A sparse one counts as its dense equal, a DTensor as its local shard.

    `fused=False` gives the same result without numba or Triton, which a few tensors do not repay.
    """
    from probe_runner.tensors.summarizing import summarize_now  # It loads torch.

    return summarize_now(tensor, fused)
