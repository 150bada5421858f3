"""Trains several models side by side on two ranks, so that one launch covers many cases.

Each model's parameters start with its case's name. Arguments choose the cases.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def build(case, rank, mesh):
    torch.manual_seed(1 + rank if case == "own" else 0)
    layers = nn.Sequential(
        nn.Linear(4, 6), nn.LayerNorm(6) if case != "tp" else nn.Tanh(), nn.Linear(6, 1)
    )
    model = nn.Sequential()
    model.add_module(case, layers)
    if case == "fsdp":
        fully_shard(layers[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)
    if case == "tp":
        parallelize_module(layers, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if case == "ignoring":
        model._ddp_params_and_buffers_to_ignore = ["ignoring.2.weight"]
    if case in ("ddp", "ignoring", "tampered", "nudged"):
        return DistributedDataParallel(model)
    return model


def main(rank, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    models = {case: build(case, rank, mesh) for case in cases}
    optimizers = [
        torch.optim.SGD(each.parameters(), 0.1, foreach=False) for each in models.values()
    ]
    norms = {}
    for step in range(3):
        for case, model in models.items():
            torch.manual_seed(step + (0 if case == "tp" else 100 * rank))
            model.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            for name, parameter in model.named_parameters():
                gradient = parameter.grad
                if case == "by_hand":
                    dist.all_reduce(gradient)
                if isinstance(gradient, DTensor):
                    norms[name] = gradient.full_tensor().norm().item()
                if (step, rank) == (1, 1) and name.endswith("tampered.2.weight"):
                    gradient.neg_()
                if (step, rank) == (1, 1) and name.endswith("nudged.0.bias"):
                    parameter.data[0] += 1e-6
        for optimizer in optimizers:
            optimizer.step()
        if "local_sgd" in models and step == 1:
            for parameter in models["local_sgd"].parameters():
                dist.all_reduce(parameter.data.div_(2))
    if rank == 0:
        with open("norms.json", "w") as file:
            json.dump(norms, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share the import of torch, and of what its first optimizer loads.
    torch.optim.SGD([torch.zeros(1)])
    torch.multiprocessing.start_processes(main, (sys.argv[1:],), nprocs=2, start_method="fork")
