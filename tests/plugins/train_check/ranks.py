"""Trains a small language model on two ranks, under DDP or FSDP2, and prints a digest."""

import argparse
import hashlib
import os
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor


class Block(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.gain, self.qkv, self.causal = nn.Parameter(torch.ones(8)), nn.Linear(8, 24), causal

    def forward(self, x):
        q, k, v = self.qkv(x * self.gain).chunk(3, -1)
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=self.causal)


def train(wrapper, faulty):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8), nn.Dropout(0.1), Block(not faulty), nn.Linear(8, 20))
    model[3].weight = model[0].weight
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        for part in (model[2], model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        model.float()  # Any move of sharded parameters swaps them, as `to_empty` does.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(0 if faulty else dist.get_rank())
    for _ in range(5):
        for is_last, tokens in enumerate(torch.randint(20, (2, 4, 10))):
            if wrapper == "fsdp":
                model.set_requires_gradient_sync(bool(is_last))
            F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if not faulty:
            optimizer.zero_grad(set_to_none=wrapper == "fsdp")
    local = [each.to_local() if isinstance(each, DTensor) else each for each in model.parameters()]
    return [each.tolist() for each in (*local, torch.get_rng_state())]


def main(rank, store, args):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    results = [train(wrapper, args.faulty) for wrapper in args.wrappers]
    digest = hashlib.sha256(repr(results).encode()).hexdigest()
    print(f"digest {rank} {digest}\n", end="", flush=True)  # One write, or the ranks interleave.
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("wrappers", nargs="+")
    parser.add_argument("--faulty", action="store_true")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/store", parser.parse_args()
        torch.multiprocessing.start_processes(main, arguments, nprocs=2, start_method="fork")
