"""Trains with DeepSpeed on the CPU, and writes down DeepSpeed's own view of each step.

Arguments: the ZeRO stage, and the iterations whose gradients overflow on rank 0.
"""

import json
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from torch import nn

# This spares compiling an extension, and lets any CPU train in float16.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.get_accelerator().is_fp16_supported = lambda: True

stage, *bad_iterations = map(int, sys.argv[1:])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 15), nn.Tanh(), nn.Linear(15, 9), nn.Tanh(), nn.Linear(9, 1))
groups = [[each.weight for each in model[::2]], [each.bias for each in model[::2]]]
optimizer = torch.optim.AdamW([{"params": each} for each in groups], lr=1e-2)
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0,
    "fp16": {"enabled": True, "initial_scale_power": 4},
    "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "sub_group_size": 100},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
torch.manual_seed(engine.global_rank)
norms = []
for iteration in range(5):
    for _ in range(2):
        loss = engine(torch.randn(4, 8).half()).float().square().mean()
        bad = iteration in bad_iterations and engine.global_rank == 0
        engine.backward(loss * 1e30 if bad else loss)
        if stage and engine.is_gradient_accumulation_boundary():
            scale = engine.optimizer.loss_scale
            gradients = {name: safe_get_full_grad(each) for name, each in model.named_parameters()}
            norms.append({name: each.norm().item() / scale for name, each in gradients.items()})
        engine.step()
weights = [safe_get_full_fp32_param(each).tolist() for each in model.parameters() if stage]
if engine.global_rank == 0:
    told = {"skipped": engine.skipped_steps, "norms": norms, "weights": weights}
    Path("told.json").write_text(json.dumps(told))
