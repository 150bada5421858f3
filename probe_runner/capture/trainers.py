"""What is known of the trainers that own the step: DeepSpeed and Megatron-LM.

They call torch's optimizer several times in one step, or not at all after an overflow. It holds
float32 master copies and not the model's parameters. Neither package is imported here.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from probe_runner.capture.events import MasterCopy


@dataclass(frozen=True)
class Trainer:
    """One call of `method`, on any of the `classes` in `module`, is one step.

    `copies` is given the object on which it is called. A class's `set_up` method may step the
    optimizer on zeros, only to make its state.
    """

    module: str
    classes: tuple[str, ...]
    method: str
    copies: Callable[[Any], Iterator[MasterCopy]]
    set_up: str = ""


def inner_optimizer(owner: Any) -> Optimizer | None:
    """Both trainers keep torch's optimizer inside wrappers. Of several, the first is returned."""
    if owner is None or isinstance(owner, Optimizer):
        return owner
    chained = getattr(owner, "chained_optimizers", None)
    inside = [getattr(owner, "optimizer", None)] if chained is None else chained
    return next(filter(None, map(inner_optimizer, inside)), None)


def _deepspeed_copies(engine: Any) -> Iterator[MasterCopy]:
    wrapper = vars(engine.optimizer)
    if "fp32_partitioned_groups_flat" in wrapper:
        yield from _zero3(wrapper["fp16_groups"], wrapper["fp32_partitioned_groups_flat"])
    elif "single_partition_of_fp32_groups" in wrapper:
        yield from _zero1_or_2(wrapper["bit16_groups"], wrapper["single_partition_of_fp32_groups"])
    elif "fp32_groups_flat_partition" in wrapper:  # bf16 with gradients summed in float32.
        yield from _zero1_or_2(wrapper["bf16_groups"], wrapper["fp32_groups_flat_partition"])
    elif "fp32_groups_flat" in wrapper:  # Half precision without ZeRO, for a fused optimizer.
        yield from _joined(wrapper["fp16_groups"], wrapper["fp32_groups_flat"])
    elif "fp32_groups" in wrapper:
        yield from _one_to_one(wrapper["fp16_groups"], wrapper["fp32_groups"])


def _zero1_or_2(groups: Any, masters: Any) -> Iterator[MasterCopy]:
    """A group's parameters are joined, and then cut into one partition for each rank."""
    for group, master in zip(groups, masters, strict=True):
        for parameter in group:
            if (mapping := parameter._hp_mapping) is None:
                yield MasterCopy(parameter, master, 0, 0, parameter.shape)
                continue
            start, numel = mapping.hp_fragment_address.start, mapping.hp_fragment_address.numel
            before = mapping.lp_fragment_address.start
            after = parameter.numel() - before - numel
            shards = 1 + _pieces(before, len(master)) + _pieces(after, len(master))
            home = _first_rank(parameter._dp_group)
            yield MasterCopy(parameter, master, start, numel, parameter.shape, shards, home)


def _zero3(groups: Any, masters: Any) -> Iterator[MasterCopy]:
    """Each parameter is padded and cut into equal pieces, and a rank's pieces are joined."""
    for group, master in zip(groups, masters, strict=True):
        start = 0
        for parameter in group:
            size, ranks = parameter.partition_numel(), parameter.ds_process_group
            numel = max(0, min(size, parameter.ds_numel - size * dist.get_rank(ranks)))
            shards, home = _pieces(parameter.ds_numel, size), _first_rank(ranks)
            yield MasterCopy(parameter, master, start, numel, parameter.ds_shape, shards, home)
            start += size


def _joined(groups: Any, masters: Any) -> Iterator[MasterCopy]:
    for group, master in zip(groups, masters, strict=True):
        start = 0
        for parameter in group:
            yield MasterCopy(parameter, master, start, parameter.numel(), parameter.shape)
            start += parameter.numel()


def _one_to_one(groups: Any, master_groups: Any) -> Iterator[MasterCopy]:
    for group, masters in zip(groups, master_groups, strict=True):
        for parameter, master in zip(group, masters, strict=True):
            yield MasterCopy(parameter, master, 0, master.numel(), parameter.shape)


def _megatron_copies(optimizer: Any) -> Iterator[MasterCopy]:
    for each in getattr(optimizer, "chained_optimizers", [optimizer]):
        if hasattr(each, "fp32_from_float16_groups"):
            yield from _one_to_one(each.float16_groups, each.fp32_from_float16_groups)


def _pieces(numel: int, size: int) -> int:
    return -(-numel // max(size, 1))


def _first_rank(group: Any) -> int:
    return 0 if group is None else min(dist.get_process_group_ranks(group))


TRAINERS = (
    Trainer(
        "deepspeed.runtime.engine",
        ("DeepSpeedEngine",),
        "_take_model_step",
        _deepspeed_copies,
        set_up="_configure_optimizer",
    ),
    Trainer(
        "megatron.core.optimizer.optimizer",
        ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"),
        "step",
        _megatron_copies,
    ),
)
