"""Operators that are right unsharded. Their inputs have few axes, to keep the placements few."""

import torch
from torch.distributed.tensor import DTensor, Shard

from probe_op_check.suite import Suite, Tensor
from probe_op_check.suites.cumprod import scan_cumprod

VECTOR = {"x": Tensor("N")}


@torch.library.custom_op("test::half", mutates_args=())
def half(g: torch.Tensor) -> torch.Tensor:
    return g / 2


half.register_fake(lambda g: torch.empty_like(g))


class Half(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x / 2)
    backward = staticmethod(lambda ctx, g: half(g))


def relu_of_each_part(x):
    if not isinstance(x, DTensor):
        return x.relu()
    layout = {"shape": x.shape, "stride": x.stride()}
    return DTensor.from_local(x.to_local().relu(), x.device_mesh, x.placements, **layout)


def raises_on_one_rank(x):
    chosen = isinstance(x, DTensor) and x.placements == (Shard(0),) and len(x) == 4
    if chosen and torch.distributed.get_rank() == 1:
        raise ValueError("not here")
    return x.sum(0)


no_rule = Suite(candidate=Half, inputs=VECTOR)
local_relu = Suite(candidate=relu_of_each_part, inputs=VECTOR)
torch_cumprod = Suite(candidate=lambda x: x.cumprod(0), inputs=VECTOR)
bundled_cumprod = Suite(
    candidate=scan_cumprod,
    reference=torch.cumprod,
    inputs={"x": Tensor("B 2", including=[0.0]), "dim": -1},
)
one_rank = Suite(candidate=raises_on_one_rank, inputs=VECTOR)
