"""This process's rank, and the settings of torch that decide its numbers."""

import os
from typing import Any

import torch
import torch.distributed as dist

from probe_runner.ops.dtypes import dtype_info


class World:
    """Asks torch.distributed, because `mp.spawn` sets no RANK, and remembers the answer."""

    def __init__(self) -> None:
        rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
        launched = rank.isdecimal() and size.isdecimal() and "LOCAL_RANK" in os.environ
        self.rank, self.size = (int(rank), int(size)) if launched else (0, 1)
        self.distributed = False

    def refreshed(self) -> "World":
        if not self.distributed and dist.is_available() and dist.is_initialized():
            self.rank, self.size, self.distributed = dist.get_rank(), dist.get_world_size(), True
        return self


def describe_runtime(devices: set[torch.device]) -> dict[str, Any]:
    return {
        "torch": str(torch.__version__),
        "device": _device_name(devices),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "default_dtype": dtype_info(torch.get_default_dtype()).name,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "matmul_precision": _matmul_precision(),
    }


def _device_name(devices: set[torch.device]) -> str:
    # Asking for a GPU's name would start CUDA in a process that has not.
    if torch.cuda.is_initialized():
        return torch.cuda.get_device_name()
    return min({each.type for each in devices} - {"cpu", "meta"}, default="cpu")


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The script used the per-backend flags, which have no single answer.
        return "set per backend"
