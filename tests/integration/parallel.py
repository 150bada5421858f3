"""Trains one small model under DDP, FSDP2 and tensor parallelism, and writes a digest per rank."""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Gate(nn.Module):
    power = 1.0

    def forward(self, x):
        return x.relu().pow(self.power)


def parallel_model(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), Gate(), nn.Linear(16, 4))
    gate, mesh = model[2], init_device_mesh("cpu", (2,))
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model), gate
    if kind == "fsdp":
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh), gate
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()}), gate


def train(kind, fault, digest):
    model, gate = parallel_model(kind)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(0 if kind == "tp" else dist.get_rank())
    for step in range(3):
        gate.power = -1.0 if fault and (dist.get_rank(), step) == (1, 1) else 1.0
        loss = model(torch.randn(16, 8)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    for tensor in [loss, *model.parameters(), torch.get_rng_state()]:
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        digest.update(repr(local.tolist()).encode())


def main(rank, args):
    torch.ones(1)  # Before the process knows its rank.
    if rank is None:
        dist.init_process_group("gloo")
    else:
        store = f"file://{Path(f'store-{os.getppid()}').absolute()}"
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
    digest = hashlib.sha256()
    for kind in args.kinds:
        train(kind, args.fault, digest)
    Path(f"digest{dist.get_rank()}").write_text(digest.hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kinds", nargs="+", default=["ddp", "fsdp", "tp"])
    parser.add_argument("--start", choices=["spawn", "fork"])
    parser.add_argument("--fault", action="store_true")
    arguments = parser.parse_args()
    if arguments.start:
        torch.ones(1)  # The launching process uses torch too, and is no rank.
        torch.multiprocessing.start_processes(main, (arguments,), 2, start_method=arguments.start)
    else:
        main(None, arguments)
