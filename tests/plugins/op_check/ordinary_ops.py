"""Ordinary torch functions, each with its shapes and an independent reference. All are right."""

import torch
import torch.nn.functional as F

ROWS = ["B D"]


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias


def attention(q, k, v):
    return (q @ k.mT / max(q.shape[-1], 1) ** 0.5).softmax(-1) @ v


ORDINARY = {
    "softmax": (ROWS, lambda x: x.softmax(0), lambda x: x.exp() / x.exp().sum(0)),
    "log_softmax": (ROWS, lambda x: x.log_softmax(-1), lambda x: x - x.logsumexp(-1, True)),
    "layer_norm": (["B D", "D", "D"], lambda x, w, b: F.layer_norm(x, w.shape, w, b), layer_norm),
    "matmul": (["M K", "K N"], torch.matmul, lambda a, b: (a[:, :, None] * b).sum(1)),
    "attention": (["2 T D", "2 4 D", "2 4 D"], F.scaled_dot_product_attention, attention),
    "sort": (ROWS, torch.sort, lambda x: torch.sort(x, stable=True)),
    "max_with_ties": (ROWS, lambda x: x.max(-1).values, lambda x: x.amax(-1)),
    "argmax": (ROWS, lambda x: x.argmax(-1), lambda x: x.max(-1).indices),
    "logsumexp": (ROWS, lambda x: x.logsumexp(-1), lambda x: x.exp().sum(-1).log()),
    "cumsum": (ROWS, lambda x: x.cumsum(-1), lambda x: x.double().cumsum(-1).to(x.dtype)),
    "log": (ROWS, torch.log, lambda x: 2 * x.sqrt().log()),
    "sqrt": (ROWS, torch.sqrt, lambda x: x**0.5),
    "div": (["B D", "D"], torch.div, lambda a, b: a * b.reciprocal()),
    "gelu": (ROWS, F.gelu, lambda x: x / 2 * (1 + torch.erf(x / 2**0.5))),
    "relu": (ROWS, F.relu, lambda x: x.clamp(min=0)),
    "floor": (ROWS, torch.floor, lambda x: -torch.ceil(-x)),
    "greater": (ROWS, lambda x: x > 0.5, lambda x: ~(x <= 0.5)),
    "std": (ROWS, lambda x: x.std(-1), lambda x: x.var(-1).sqrt()),
    "normalize": (ROWS, F.normalize, lambda x: x / x.square().sum(1, True).sqrt()),
    "mse_loss": (ROWS * 2, F.mse_loss, lambda a, b: (a - b).square().mean()),
    "inverse": (
        ["N N"],
        torch.linalg.inv,
        lambda a: torch.linalg.solve(a, torch.eye(len(a)).to(a)),
    ),
    "fft": (ROWS, torch.fft.fft, lambda x: torch.fft.ifft(x, norm="forward").conj()),
    "dropout": (ROWS, F.dropout, lambda x: x * F.dropout(torch.ones_like(x))),
}
