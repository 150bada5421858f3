"""Pairs of runs that are the same to their user, however they differ inside, and faults in them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


class Norm(nn.Module):
    def forward(self, x):
        x = x.float()
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Odd(nn.Module):
    """Each of these computations has a tensor in it that rounding changes completely."""

    def __init__(self, words):
        super().__init__()
        self.words = words
        self.embed, self.head, self.norm = nn.Embedding(96, 32), nn.Linear(32, 96), Norm()
        self.mix, self.qkv = nn.Linear(32, 32, bias=False), nn.Linear(32, 96)
        self.router, self.gather = nn.Linear(32, 256), nn.Linear(256, 32, bias=False)

    def forward(self, ids):
        (method,) = (getattr(self, word) for word in self.words if hasattr(self, word))
        return self.head(method(self.embed(ids), ids))

    def two_norms(self, x, ids):
        """The first scale's gradient is zero on paper."""
        return self.norm(self.mix(self.norm(x)))

    def uneven_rows(self, x, ids):
        """The input's norm sees the large rows, and that of the rsqrt the small ones."""
        return self.norm(x * (ids > 20)[..., None] + 0.002 * self.mix(x))

    def stabiliser(self, x, ids):
        """A softmax by hand, whose maximum is not detached: its gradient is zero on paper."""
        k, v, _ = self.qkv(x).chunk(3, -1)
        k, earlier = k.float(), k.float().roll(1, 1)
        top = torch.maximum(earlier, k)
        e1, e2 = torch.exp(earlier - top), torch.exp(k - top)
        return ((e1 * v.roll(1, 1) + e2 * v) / (e1 + e2)).to(v.dtype)

    def masked_rows(self, x, ids):
        """Attention by hand averages a fully masked row, and the fused one zeroes it."""
        q, k, v = self.qkv(x).chunk(3, -1)
        keep = torch.ones(12, 12).tril().bool() & (torch.arange(12) >= 3)
        if "fused" in self.words:
            return F.scaled_dot_product_attention(q, k, v, keep)
        return (q @ k.mT / 32**0.5).masked_fill(~keep, torch.finfo(q.dtype).min).softmax(-1) @ v

    def flipped_mask(self, x, ids):
        """In bfloat16 a few scores fall on the other side of a threshold."""
        scores = self.router(x)
        gates = scores.masked_fill(scores < 0.3, float("-inf"))
        sampled = (gates - torch.empty_like(gates).exponential_().log()).max(-1)[1]
        return self.gather(gates.softmax(-1)) + 0 * sampled[..., None]


def odd(words):
    torch.manual_seed(0)
    model, ids = Odd(words), torch.randint(96, (3, 12))
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autocast("cpu", enabled="bf16" in words):
        loss = F.cross_entropy(model(ids)[:, 3:].flatten(0, 1), ids[:, 3:].flatten())
    loss.backward()
    optimizer.step()


# Sizes under each name that some architecture has for them.
TINY = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "ffn_dim": 48,
    "moe_intermediate_size": 24, "shared_expert_intermediate_size": 24, "num_experts": 4,
    "num_local_experts": 4, "num_experts_per_tok": 2, "word_embed_proj_dim": 32, "rotary_dim": 4,
    "attention_hidden_size": 32, "state_size": 4, "time_step_rank": 4, "n_inner": 48,
    "max_position_embeddings": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "lru_width": 32, "block_types": ["recurrent", "attention"], "is_decoder": True,
}  # fmt: skip


def tiny(kind, words):
    from transformers import AutoConfig, AutoModelForCausalLM

    defaults = AutoConfig.for_model(kind)
    derived = {key for key in TINY if isinstance(getattr(type(defaults), key, None), property)}
    sizes = {key: TINY[key] for key in TINY if hasattr(defaults, key) and key not in derived}
    rates = {
        key: 0.0 for key in vars(defaults) if key.endswith(("dropout", "pdrop", "dropout_prob"))
    }
    config = AutoConfig.for_model(kind, **sizes, **rates)
    torch.manual_seed(next((int(word) for word in words if word.isdecimal()), 0))
    attention = "sdpa" if "fused" in words else "eager"
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def architecture(words):
    """A model of transformers, named by `kind=`."""
    (kind,) = (word[5:] for word in words if word.startswith("kind="))
    model = tiny(kind, words)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(5 if "longer" in words else 2):
        ids = torch.randint(3, 96, (3, 12), generator=torch.Generator().manual_seed(_))
        padding = torch.tensor([[0], [2], [5]]) * ("padded" in words)
        mask = torch.arange(12) >= padding
        # The last padded position predicts the first token, so that token is left out too.
        labels = ids.masked_fill(torch.arange(12) <= padding, -100)
        with torch.autocast("cpu", enabled="bf16" in words):
            output = model(ids * mask, attention_mask=mask.long(), labels=labels, use_cache=False)
        optimizer.zero_grad()
        output.loss.backward()
        optimizer.step()


class PortedAttention(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        if "split" in words:
            self.wq, self.wk, self.wv = (nn.Linear(32, 32) for _ in range(3))
        else:
            self.qkv = nn.Linear(32, 96)
        self.wo = nn.Linear(32, 32)

    def forward(self, x):
        split = "split" in self.words
        parts = (self.wq(x), self.wk(x), self.wv(x)) if split else self.qkv(x).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (4, 8)).transpose(1, 2) for each in parts)
        scores = q @ k.mT / (32 if "scale" in self.words else 8) ** 0.5
        future = torch.ones(12, 12, dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, float("-inf")).softmax(-1) @ v
        return self.wo(mixed.transpose(1, 2).flatten(2))


class PortedBlock(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.norm2, self.norm1 = nn.LayerNorm(32), nn.LayerNorm(32)
        self.attention = PortedAttention(words)
        self.up, self.down = nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        how = "none" if "gelu" in self.words else "tanh"
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate=how))


class Ported(nn.Module):
    """GPT-2 with other names, transposed weights and no module for its MLP. Layer 1 has the bug."""

    def __init__(self, reference, words):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, 96, bias=False)
        self.tok, self.pos = copy.deepcopy(reference.wte), copy.deepcopy(reference.wpe)
        self.head.weight = self.tok.weight
        self.layers = nn.Sequential(PortedBlock(words & {"split"}), PortedBlock(words))
        for ours, theirs in zip(self.layers, reference.h, strict=True):
            self.load(ours, theirs)

    def load(self, ours, theirs):
        attention, packed = ours.attention, theirs.attn.c_attn.weight.T
        sources = {ours.up: theirs.mlp.c_fc.weight.T, ours.down: theirs.mlp.c_proj.weight.T}
        out = theirs.attn.c_proj.weight
        sources[attention.wo] = out if "transpose" in ours.words else out.T
        if "split" in ours.words:
            sources |= zip((attention.wq, attention.wk, attention.wv), packed.chunk(3), strict=True)
        else:
            sources[attention.qkv] = packed
        if "unloaded" in ours.words:
            del sources[ours.up]
            nn.init.zeros_(ours.up.bias)
        for layer, weight in sources.items():
            layer.weight = nn.Parameter(
                weight.detach().clone(memory_format=torch.contiguous_format)
            )
            nn.init.zeros_(layer.bias)

    def forward(self, ids):
        return self.head(self.norm(self.layers(self.tok(ids) + self.pos(torch.arange(12)))))


def port(words):
    with torch.no_grad():
        model = tiny("gpt2", words)
        for weight in (each for each in model.parameters() if each.dim() > 1):
            weight *= 8  # As large as trained weights, so that the activation's shape matters.
        model = Ported(model.transformer, words) if "ported" in words else model
    optimizer = torch.optim.AdamW(model.parameters()) if "train" in words else None
    for step in range(2):
        ids = torch.randint(96, (3, 12), generator=torch.Generator().manual_seed(step))
        with (
            torch.set_grad_enabled("train" in words),
            torch.autocast("cpu", enabled="bf16" in words),
        ):
            output = model(ids)
        if optimizer:
            optimizer.zero_grad()
            logits = getattr(output, "logits", output).float()
            F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
            optimizer.step()


@torch.no_grad()
def decoding(words):
    """The same tokens in one forward, through a cache, or as a row of a padded batch."""
    model = tiny("llama", words).eval()
    ids = torch.randint(
        3, 96, (2, 11), generator=torch.Generator().manual_seed(int("other" in words))
    )
    if "cache" in words:
        cache = model(ids[:1, :6], use_cache=True).past_key_values
        for at in (6, 7):
            position = torch.tensor([[0 if "position" in words else at]])
            model(ids[:1, at : at + 1], past_key_values=cache, position_ids=position)
    elif "padded" in words:
        ids[0] = F.pad(ids[0, :8], (3, 0))
        mask = (ids != 0).long()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        model(ids, attention_mask=None if "unmasked" in words else mask, position_ids=positions)
    else:
        model(ids[:1, :8])


def loop(words):
    """A regression, trained in several ways. It keeps a moving average of a weight."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    inputs, targets = torch.randn(2, 120, 8, 8)
    if "dropout" in words:
        model.insert(1, nn.Dropout(0.1))
    if "other_masks" in words:
        torch.manual_seed(1)
    if "wrong_layer" in words:
        model[1] = nn.Softsign()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    half = torch.bfloat16 if "bf16_average" in words else torch.float32
    average = torch.ones(16, 8, dtype=half)
    for step in range(120 if "long" in words else 4):
        learn(model, optimizer, inputs[step], targets[step], words)
        if "average" in words:
            average.mul_(0.999).add_(model[0].weight.detach(), alpha=0.001)


def normalised(words):
    """Adam walks the bias before the norm at random, and the running mean follows that bias."""
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(16, momentum=0.2 if "momentum" in words else 0.1)
    model = nn.Sequential(nn.Linear(8, 16), norm, nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for x, y in torch.randn(4, 2, 32, 8):
        with torch.autocast("cpu", enabled="bf16" in words):
            hidden = model(x / 3 * 3 if "rounded" in words else x)
        F.mse_loss(hidden.float(), y[:, :4]).backward()
        optimizer.step()
        if "never_zeroed" not in words:
            optimizer.zero_grad()
    with torch.no_grad():
        model.eval()(x)


def learn(model, optimizer, x, y, words):
    parts = 2 if "accumulate" in words else 1
    optimizer.zero_grad()
    for index in range(parts):
        index = 0 if "same_half" in words else index
        loss = F.mse_loss(model(x.chunk(parts)[index]), y.chunk(parts)[index][:, :4])
        (loss if "summed" in words else loss / parts).backward()
    optimizer.step()
