"""One global batch, in one process or over ranks. `--divide` averages over the ranks twice."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--parallel", choices=["ddp", "fsdp", "tensor"])
parser.add_argument("--divide", action="store_true")
args, _ = parser.parse_known_args()
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
if ranks > 1:
    dist.init_process_group("gloo")
    mesh = dist.device_mesh.init_device_mesh("cpu", (ranks,))

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
inputs, targets = torch.randn(1000, 8, 8), torch.randn(1000, 8, 4)
if args.parallel == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
if args.parallel == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=mesh)
if args.parallel == "tensor":
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
else:
    inputs, targets = inputs.chunk(ranks, 1)[rank], targets.chunk(ranks, 1)[rank]

optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for x, y in zip(inputs, targets):
    loss = (model(x) - y).square().mean() / (ranks if args.divide else 1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
if ranks > 1:
    dist.destroy_process_group()
