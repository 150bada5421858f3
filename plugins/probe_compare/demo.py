"""The demo of compare: torch's encoder layer, and with `--port` a hand-written port of it.

The port has other names and splits the fused projection of queries, keys and values. It scales the
attention scores by the model's width, where torch uses that of one head. `--healthy` mends that.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, LENGTH, BATCH, STEPS = 32, 4, 12, 8, 3


class Attention(nn.Module):
    def __init__(self, reference: nn.MultiheadAttention, scale: float) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.out, self.scale = reference.out_proj, scale
        weights = reference.in_proj_weight.chunk(3)
        for linear, weight in zip((self.query, self.key, self.value), weights, strict=True):
            linear.load_state_dict({"weight": weight})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projections = self.query(x), self.key(x), self.value(x)
        q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in projections)
        mixed = F.scaled_dot_product_attention(q, k, v, scale=self.scale)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Port(nn.Module):
    def __init__(self, reference: nn.TransformerEncoderLayer, healthy: bool) -> None:
        super().__init__()
        scale = (WIDTH // HEADS if healthy else WIDTH) ** -0.5
        self.attention = Attention(reference.self_attn, scale)
        self.mlp = nn.Sequential(reference.linear1, nn.ReLU(), reference.linear2)
        self.after_attention, self.after_mlp = reference.norm1, reference.norm2

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.after_attention(x + self.attention(x))
        return self.after_mlp(x + self.mlp(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", action="store_true")
    parser.add_argument("--healthy", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    batches = torch.randn(STEPS, BATCH, LENGTH, WIDTH)
    reference = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, 0.0, batch_first=True, bias=False)
    model = Port(reference, args.healthy) if args.port else reference
    optimizer = torch.optim.AdamW(model.parameters())
    for step, x in enumerate(batches):
        loss = F.mse_loss(model(x), x.roll(1, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
