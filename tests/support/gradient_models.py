"""Small models and a training loop for grad_probe's tests."""

import torch
import torch.nn.functional as F
from torch import nn

from probe_runner.job import planning, verdict
from support import probed


def mlp(depth=3, activation=nn.Tanh, width=16, seed=0):
    torch.manual_seed(seed)
    hidden = [each for _ in range(depth - 1) for each in (nn.Linear(width, width), activation())]
    return nn.Sequential(*hidden, nn.Linear(width, 4))


def regression_loss(model, step):
    dtype = next(model.parameters()).dtype
    return F.mse_loss(model(torch.randn(32, 16, dtype=dtype)), torch.randn(32, 4, dtype=dtype))


def train(model, steps=6, loss=regression_loss, optimizer=None, before_step=None, autocast=False):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            value = loss(model, step)
        value.backward()
        if before_step is not None:
            before_step(model, step)
        optimizer.step()


def watch(work, options=None, **settings):
    run = probed("grad_probe", work, options, **settings)
    assert run.status in ("clean", "findings"), run.report["error"]
    return run


def verdicts(run):
    """Each finding above `info`, as (severity, kind, module, step)."""
    found = [each for each in run.findings if each.reaches("medium")]
    return [(each.severity, each.kind, each.module, each.step) for each in found]


def language_loss(model, step):
    tokens = torch.randint(0, 64, (4, 16))
    return model(tokens, labels=tokens).loss


def gpt2(**config):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 64, "n_positions": 32}
    config = GPT2Config(**sizes | config, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config), language_loss


def llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
    config = LlamaConfig(**sizes | config, num_attention_heads=2, attention_bias=True)
    return LlamaForCausalLM(config), language_loss


class Block(nn.Module):
    """With a bias before each batch norm, and a last scale that may start at zero."""

    def __init__(self, gamma):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        nn.init.constant_(self.bn2.weight, gamma)

    def forward(self, x):
        return (x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


def resnet(gamma=0.0, blocks=2):
    torch.manual_seed(0)
    body = [nn.Conv2d(3, 8, 3), *(Block(gamma) for _ in range(blocks))]
    model = nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))

    def loss(model, step):
        return F.cross_entropy(model(torch.randn(8, 3, 8, 8)), torch.randint(0, 4, (8,)))

    return model, loss


class Experts(nn.Module):
    def __init__(self, count=8):
        super().__init__()
        self.router = nn.Linear(16, count)
        self.experts = nn.ModuleList(nn.Linear(16, 4) for _ in range(count))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        out = x.new_zeros(len(x), 4)
        for number in chosen.unique():
            rows = chosen == number
            out[rows] = (self.experts[number](x[rows]) * weights[rows, None]).to(out.dtype)
        return out


def experts():
    torch.manual_seed(0)
    return Experts(), lambda model, step: F.mse_loss(model(torch.randn(4, 16)), torch.randn(4, 4))


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 4).requires_grad_(False)
        self.a, self.b = nn.Linear(16, 2, bias=False), nn.Linear(2, 4, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def lora():
    torch.manual_seed(0)
    return LoRA(), regression_loss


def compared(baseline, candidate, **options):
    options |= {"baseline": str(baseline.path), "candidate": str(candidate.path)}
    folder = planning.create_folder(planning.plan("compare", {}, options), [])
    return verdict.conclude(folder, verdict.Ending())[0]
