"""Sharded models. Only a shard's owner sees a bad gradient, and only all ranks can replay."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from probe_runner.observing import readable


def is_sharded(weights: Iterable[torch.Tensor]) -> bool:
    return dist.is_available() and dist.is_initialized() and _first_shard(weights) is not None


def any_rank(flags: list[bool], weights: list[torch.Tensor]) -> list[bool]:
    """Whether each flag is true on any rank that shares these weights. All of them must ask."""
    shard = _first_shard(weights)
    mesh = getattr(shard, "device_mesh", None)
    local = readable(shard)
    total = torch.tensor(
        list(map(float, flags)), device=shard.device if local is None else local.device
    )
    for group in mesh.get_all_groups() if mesh is not None else [None]:
        dist.all_reduce(total, group=group)
    return list(map(bool, total.tolist()))


def _first_shard(weights: Iterable[torch.Tensor]) -> Any:
    """FSDP2 and tensor parallelism use DTensors. The first FSDP marks what it flattens."""
    for weight in weights:
        is_flat = getattr(weight, "_fsdp_flattened", False) or hasattr(weight, "_is_flat_param")
        if is_flat or type(weight).__name__ == "DTensor":
            return weight
    return None
