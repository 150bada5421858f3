"""Healthy code raises no alarm, and ends with the same bits as without the probe."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import probed

EVERY = ["add_noise", "bit_noise", "improve_precision", "change_value", "no_change", "to_cpu"]


def language_model(model):
    def loss():
        tokens, mask = torch.randint(0, 64, (2, 8)), torch.ones(2, 8, dtype=torch.long)
        mask[0, :3] = 0
        return model(tokens, labels=tokens, attention_mask=mask).loss

    return model, loss


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 64, "n_positions": 8}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager")
    return language_model(GPT2LMHeadModel(config))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 64}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return language_model(LlamaForCausalLM(config))


class Block(nn.Module):
    """The bias before the batch norm has a gradient of zero."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))

    def forward(self, x):
        y = self.body(x)
        y += x
        return y.relu_()


def resnet():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), Block(), Block(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(4, 5),
    )  # fmt: skip
    return model, lambda: F.cross_entropy(model(torch.randn(4, 3, 10, 10)), torch.arange(4))


def train(build, autocast):
    torch.manual_seed(0)
    model, compute_loss = build()
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = compute_loss()
    loss.backward()
    optimizer.step()
    return [*model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize(
    ("build", "autocast", "level"),
    [
        (gpt2, False, "L2"),
        (gpt2, True, "mix"),
        (llama, False, "L1"),
        (llama, True, "L1"),
        (llama, True, "L2"),
        (resnet, False, "mix"),
        (resnet, True, "mix"),
        (resnet, True, "L2"),
    ],
)
def test_healthy_models_are_clean_and_unchanged(build, autocast, level):
    bare, state = train(build, autocast), []
    work = lambda: state.extend(train(build, autocast))  # noqa: E731
    run = probed("free_benchmark", work, {"perturb": EVERY}, level=level)
    assert run.status == "clean", run.findings or run.report["error"]
    assert len(state) == len(bare) and all(map(torch.equal, bare, state))
    assert set(run.records.perturbation) == set(EVERY)
    assert set(run.records.phase) == {"forward", "backward"}
    assert not run.table("skips").reason.str.contains("raised").any()


class Innocent(nn.Module):
    """Every line has a result that a careless check would call unstable."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(64, 64)

    def forward(self, x):
        x = self.fc(x)
        normal = F.layer_norm(x, (64,))
        normal = normal - normal.mean(-1, keepdim=True)
        keep = torch.ones(64, 64)
        keep[0] = 0
        masked = (x + (1 - keep) * -1e9).softmax(-1) * (2 - torch.ones(64))
        ties = (x * 0.0 + 0.5).round() + F.max_pool1d(x * 0.0 + 0.3, 3, 1, 1) + x.argmax(-1)
        nothing = (x - x.detach()) + (1 - torch.ones(64)) + torch.ones(64).log()
        return normal.square().mean() + masked.sum() + (ties + nothing + x.floor()).mean()


@pytest.mark.parametrize("level", ["mix", "L2"])
def test_zeros_masks_ties_and_steps_are_no_alarm(level):
    torch.manual_seed(0)
    work = lambda: Innocent()(torch.randn(64, 64)).backward()  # noqa: E731
    run = probed("free_benchmark", work, {"perturb": EVERY[:2]}, level=level)
    assert run.findings == [] and run.status == "clean"
    assert run.records.set_aside.notna().any()


def test_a_module_keeps_the_side_of_each_relu():
    class OnTheKink(nn.Module):
        def forward(self, x, shift):
            return (x - shift).relu() + x

    x = torch.rand(256, generator=torch.Generator().manual_seed(0)).requires_grad_()
    work = lambda: OnTheKink()(x, x.detach() * (1 + 1e-7)).sum().backward()  # noqa: E731
    run = probed("free_benchmark", work, level="L0")
    assert run.findings == [] and "backward" in set(run.records.phase)


def test_a_scalar_that_cancels_by_chance_is_no_alarm():
    def work():
        torch.manual_seed(0)
        for a, b in torch.randn(400, 2, dtype=torch.bfloat16):
            a - b

    run = probed("free_benchmark", work)
    assert run.records.bits_lost.max() > 6 and run.findings == []


def test_a_residual_that_converges_is_no_alarm():
    def work():
        torch.manual_seed(0)
        target, guess = torch.randn(16), torch.zeros(16, requires_grad=True)
        optimizer = torch.optim.SGD([guess], lr=0.4)
        for _ in range(9):
            optimizer.zero_grad()
            (guess - target).square().sum().backward()
            optimizer.step()

    run = probed("free_benchmark", work)
    assert run.records.bits_lost.max() > 12 and run.findings == []
