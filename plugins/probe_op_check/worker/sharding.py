"""Runs a case on DTensors, against the same operator's unsharded result."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)

from probe_op_check.outcome import Outcome, skipped
from probe_op_check.worker.evaluate import Placer, Result, error_text, evaluate
from probe_op_check.worker.inputs import Inputs, placement_codes
from probe_op_check.worker.judge import Evidence, decide

_NO_RULE = re.compile(
    "does not have a sharding strategy|Sharding propagation failed|mixed torch.Tensor and DTensor"
)


def check(inputs: Inputs) -> Outcome:
    candidate = inputs.subject.candidate

    @functools.cache
    def unsharded(draw: int) -> Result:
        return evaluate(candidate, inputs.nudged(draw), "reference")

    truth = unsharded(0)
    if truth.raised_in("forward") or truth.modified:
        reason = "modifies an input" if truth.modified else f"raises {error_text(truth.error)}"
        return skipped(f"unsharded, the candidate {reason}")
    slots = truth.differentiable if truth.error is None else []
    actual = evaluate(candidate, inputs, "candidate", slots, Sharder)
    outcome = decide(Evidence(inputs, actual, truth, truth, unsharded))
    if outcome.kind == "error" and _NO_RULE.search(str(actual.error)):
        message = f"has no sharding rule, and {outcome.message}"
        return replace(outcome, kind="missing_sharding_rule", message=message)
    return outcome


class Sharder(Placer):
    """Every rank makes the same whole tensors from the seed, and keeps its own part."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__(inputs)
        self.mesh = _mesh(inputs.case.mesh)

    def module(self, module: nn.Module) -> nn.Module:
        return distribute_module(super().module(module), self.mesh)

    def leaf(self, name: str) -> torch.Tensor:
        whole = self.inputs.tensor(name)
        placements = [_placement(code) for code in placement_codes(self.inputs.case, name)]
        for axis, placement in enumerate(placements):
            if placement.is_partial() and self.mesh.size(axis) > 1:
                whole = whole * self._share(name, whole, axis)
        local = self._distribute(whole, placements).to_local()
        return DTensor.from_local(
            local, self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )

    def argument(self, name: str, leaf: torch.Tensor) -> torch.Tensor:
        return leaf

    def upstream(self, slot: str, output: torch.Tensor) -> torch.Tensor:
        whole = self.inputs.upstream(slot, output)
        return self._distribute(whole, output.placements) if isinstance(output, DTensor) else whole

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach()
        return super().whole(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor)

    def _distribute(self, whole: torch.Tensor, placements: Sequence[Placement]) -> DTensor:
        kept = [each if each.is_shard() else Replicate() for each in placements]
        return distribute_tensor(whole, self.mesh, kept, src_data_rank=None)

    def _share(self, name: str, whole: torch.Tensor, axis: int) -> torch.Tensor:
        """Two ranks hold 2x and -x. Their sum is exact, and a nonlinear op on each goes wrong."""
        first = self.inputs.normal(f"{name} share {axis}", whole.shape) > 0
        return torch.where(first ^ bool(self.mesh.get_local_rank(axis)), 2, -1).to(whole.dtype)


@functools.cache
def _mesh(shape: tuple[int, ...]) -> DeviceMesh:
    return init_device_mesh("cpu", shape)


def _placement(code: str) -> Placement:
    return Replicate() if code == "R" else Partial() if code == "P" else Shard(int(code[1:]))
