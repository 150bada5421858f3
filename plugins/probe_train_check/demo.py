"""The demo of train_check: a small language model whose loss falls faster than it should.

Its causal mask is a float tensor of ones and zeros. Attention adds such a mask to its scores, so it
hides nothing, and each position can read its own label. `--healthy` makes it a bool mask.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, LENGTH, VOCABULARY, BATCH, STEPS = 32, 12, 40, 16, 8


class Attention(nn.Module):
    def __init__(self, mask: torch.Tensor) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mask = mask

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=self.mask)


class LanguageModel(nn.Module):
    def __init__(self, mask: torch.Tensor) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.attention = Attention(mask)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(LENGTH))
        return self.head(x + self.attention(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--healthy", action="store_true")
    mask = torch.ones(LENGTH, LENGTH).tril()
    torch.manual_seed(0)
    model = LanguageModel(mask.bool() if parser.parse_args().healthy else mask)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(STEPS):
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
