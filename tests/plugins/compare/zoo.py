"""Small models to record twice. A variant is a set of words, each of which changes one thing."""

import torch
import torch.nn.functional as F
from torch import nn


def setting(words, key):
    """The value of a word like `key=value`."""
    return next((word.partition("=")[2] for word in words if word.startswith(f"{key}=")), None)


def rename_classes(model, words):
    """With the word `class=Name`, every module's class gets that name."""
    if name := setting(words, "class"):
        for module in model.modules():
            module.__class__ = type(name, (type(module),), {})


def train(model, batch, loss_of, words, optimizer=torch.optim.AdamW, steps=3, lr=1e-3):
    rename_classes(model, words)
    if "pure" in words:
        model.bfloat16()
    if "frozen" in words:
        next(model.parameters()).requires_grad_(False)
    settings = {"weight_decay": 0.0} if "no_decay" in words else {}
    settings |= {"foreach": True} if "foreach" in words else {}
    optimizer = optimizer(model.parameters(), lr=lr * (2 if "lr" in words else 1), **settings)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled="fp16" in words)
    half = torch.float16 if "fp16" in words else torch.bfloat16
    data = torch.Generator().manual_seed(1 if "data" in words else 0)
    for step in range(steps):
        model.step = step
        if step == 1 and "late_data" in words:
            data.manual_seed(7)
        x, y = batch(data)
        x = x.bfloat16() if "pure" in words and x.is_floating_point() else x
        with torch.autocast("cpu", half, enabled="bf16" in words or "fp16" in words):
            loss = loss_of(model(x), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01 if "clip" in words else 100.0)
        scaler.step(optimizer)
        scaler.update()


def seeded(words):
    torch.manual_seed(1 if "seed" in words else 0)


class Residual(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.conv = nn.Conv2d(
            8, 8, 3, padding=1, padding_mode="reflect" if "padding" in words else "zeros"
        )
        self.norm = nn.BatchNorm2d(8)
        self.act = nn.LeakyReLU(0.2) if "leaky" in words else nn.ReLU(inplace=True)
        self.mix = nn.Conv2d(8, 8, 1)

    def forward(self, x):
        branch = self.act(self.norm(self.conv(x.detach() if "detach" in self.words else x)))
        if "scale" in self.words:
            branch = branch * 1.5
        if "nan" in self.words:
            branch = (branch - 1).sqrt()
        return F.relu(x + self.mix(branch))


class ConvNet(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.Sequential(Residual(()), Residual(words), Residual(()))
        self.pool = nn.MaxPool2d(2, ceil_mode="shape" in words)
        self.drop = nn.Dropout(0.5 if "rate" in words else 0.1)
        self.head = nn.Linear(8, 10)

    def forward(self, x):
        x = self.pool(self.blocks(self.stem(x)))
        if "late" in self.words and self.step == 2:
            x = x * 2
        if "draw" in self.words:
            torch.rand(3)
        return self.head(self.drop(x).mean((2, 3)))


def cnn(words):
    def batch(data):
        return torch.randn(8, 3, 11, 11, generator=data), torch.randint(10, (8,), generator=data)

    def loss_of(logits, y):
        return F.cross_entropy(logits, y, label_smoothing=0.5 if "smoothing" in words else 0.0)

    seeded(words)
    sgd = "sgd" in words
    train(
        ConvNet(words),
        batch,
        loss_of,
        words,
        torch.optim.SGD if sgd else torch.optim.AdamW,
        lr=0.05 if sgd else 1e-3,
    )


class Transposed(nn.Module):
    """A linear layer that stores its weight the other way round."""

    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = nn.Parameter(linear.weight.detach().T.contiguous()), linear.bias

    def forward(self, x):
        return x @ self.weight + self.bias


class Attention(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        if "transposed" in words:
            self.q, self.v, self.out = map(Transposed, (self.q, self.v, self.out))

    def forward(self, x):
        q, k, v = (
            layer(x).unflatten(-1, (2, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        if "fused" in self.words:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = self.by_hand(q, k, v)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def by_hand(self, q, k, v):
        scale = 1.0 if "unscaled" in self.words else 0.25
        scores = (q * scale) @ k.mT if "prescaled" in self.words else q @ k.mT * scale
        future = torch.ones(12, 12, dtype=torch.bool).triu(2 if "peek" in self.words else 1)
        constant = -1e4 if "constant" in self.words else torch.finfo(scores.dtype).min
        return scores.masked_fill(future, constant).softmax(-1) @ v


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        rows = x.flatten(0, 1)
        weight, choice = self.router(rows).softmax(-1).max(-1)
        result = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            chosen = choice == number
            result[chosen] = (expert(rows[chosen]) * weight[chosen, None]).to(result.dtype)
        return result.view_as(x)


class Layer(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.norm, self.attn = nn.LayerNorm(32), Attention(words)
        self.mlp = (
            Experts()
            if "experts" in words
            else nn.Sequential(nn.Linear(32, 32), nn.GELU("tanh" if "tanh" in words else "none"))
        )

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        if "checkpoint" in self.words:
            return x + torch.utils.checkpoint.checkpoint(self.mlp, x, use_reentrant=False)
        if "extra" in self.words:
            x = (x + 1 - 1).clone()
        return self.mlp(x) + x if "swapped" in self.words else x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.position = nn.Parameter(torch.randn(12, 32) * 0.1)
        harmless = words - {"unscaled", "peek", "tanh"}
        self.path = "layers" if "renamed" in words else "blocks"
        self.add_module(self.path, nn.Sequential(Layer(harmless), Layer(words)))
        self.head = nn.Linear(32, 50)

    def forward(self, tokens):
        return self.head(getattr(self, self.path)(self.embed(tokens) + self.position))


def tokens(data):
    drawn = torch.randint(50, (16, 13), generator=data)
    return drawn[:, :-1], drawn[:, 1:]


def next_token_loss(output, y):
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), y.flatten())


def transformer(words):
    seeded(words)
    train(Transformer(words), tokens, next_token_loss, words, steps=25 if "long" in words else 3)


class Recurrent(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.lstm = nn.LSTM(16, 16, 2, batch_first="time_first" not in words)
        self.state = None

    def forward(self, tokens):
        x, state = self.lstm(self.embed(tokens), self.state)
        self.state = None if "forgetful" in self.words else [each.detach() for each in state]
        return self.head(x)


def lstm(words):
    seeded(words)
    with torch.backends.mkldnn.flags(enabled="native" not in words, allow_tf32=None):
        train(Recurrent(words), tokens, next_token_loss, words)


def gpt2(words):
    from transformers import GPT2Config, GPT2LMHeadModel

    seeded(words)
    config = GPT2Config(
        n_layer=2, n_embd=32, n_head=2, vocab_size=50, n_positions=12, bos_token_id=0,
        eos_token_id=0, attn_implementation="sdpa" if "fused" in words else "eager",
        activation_function="relu" if "relu" in words else "gelu_new",
    )  # fmt: skip
    train(GPT2LMHeadModel(config), tokens, next_token_loss, words)


def llama(words):
    from transformers import LlamaConfig, LlamaForCausalLM

    seeded(words)
    config = LlamaConfig(
        num_hidden_layers=2, hidden_size=32, intermediate_size=64, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=50, rms_norm_eps=1e-5 if "eps" in words else 1e-6,
        rope_theta=100.0 if "theta" in words else 10000.0,
        attn_implementation="sdpa" if "fused" in words else "eager",
    )  # fmt: skip
    train(LlamaForCausalLM(config), tokens, next_token_loss, words)


class Heads(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.embed = nn.Embedding(50, 16)
        self.head = nn.Sequential(nn.Linear(16, 50)) if "wrapped" in words else nn.Linear(16, 50)

    def forward(self, tokens):
        x = self.embed(tokens).unflatten(-1, (2, 8)).transpose(1, 2).tanh()
        x = x if "unmerged" in self.words else x.transpose(1, 2)
        return self.head(x.reshape(*tokens.shape, 16))


def heads(words):
    def batch(data):
        x, y = tokens(data)
        return (x.flip(0) if "flipped" in words else x), y

    seeded(words)
    train(Heads(words), batch, next_token_loss, words, steps=1)


def functional(words):
    """The only module is the loss."""
    seeded(words)
    weight, x = torch.randn(16, 16, requires_grad=True), torch.randn(32, 16)
    h = F.leaky_relu(x @ weight, 0.2 if "leaky" in words else 0.1)
    nn.MSELoss()(h, x).backward()


def layout(words):
    """One language model, batch first or time first."""
    seeded(words)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Tanh(), nn.Linear(16, 50))
    x, y = torch.randint(50, (2, 4, 12))
    x = x.t() if "time_first" in words else x
    y = y.t() if words & {"time_first", "targets"} else y
    F.cross_entropy(model(x).reshape(-1, 50), y.reshape(-1)).backward()


def by_hand(words):
    """No module and no optimizer."""
    seeded(words)
    weight = torch.randn(16, 16, requires_grad=True)
    for _ in range(3):
        x = torch.randn(32, 16)
        with torch.autocast("cpu", enabled="bf16" in words):
            h = x @ weight
            h = h / h.std(-1, keepdim=True, unbiased="biased" not in words)
        (h - x).square().mean().backward()
        with torch.no_grad():
            weight.sub_(weight.grad, alpha=2.0 if "lr" in words else 1.0)
        weight.grad = None


class Projection(nn.Linear):
    def __init__(self, words):
        super().__init__(32, 32)
        self.second = nn.Parameter(torch.eye(32)) if "two_matrices" in words else None
        self.gain = 1.3 if "wrong" in words else 1.0

    def forward(self, x):
        x = x if self.second is None else x @ self.second
        return super().forward(x) * self.gain


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(32, 2, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x, need_weights=False)[0]


class RawAttention(nn.Module):
    """Attention with weights of its own, and no child module."""

    def __init__(self):
        super().__init__()
        self.q, self.k = (nn.Parameter(torch.randn(32, 32) / 6) for _ in range(2))

    def forward(self, x):
        return ((x @ self.q) @ (x @ self.k).mT / 6).softmax(-1) @ x


class PackedAttention(nn.Module):
    def forward(self, packed):
        return F.scaled_dot_product_attention(*packed.chunk(3, -1))


class Loss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, x):
        if isinstance(self.loss, nn.MSELoss):
            return self.loss(x.float(), torch.ones(x.shape))
        return self.loss(x.flatten(0, 1), torch.arange(96) % 32)


def one_layer(words):
    """`layer=` names the layer. Its inputs have the size `scale=`, and the mean `shift=`."""
    layers = {
        "projection": lambda: Projection(words),
        "softmax": lambda: nn.Softmax(-1),
        "log_softmax": lambda: nn.LogSoftmax(-1),
        "sigmoid": nn.Sigmoid,
        "tanh": nn.Tanh,
        "layer_norm": lambda: nn.LayerNorm(32),
        "batch_norm": lambda: nn.BatchNorm1d(12, affine=False),
        "attention": SelfAttention,
        "raw_attention": RawAttention,
        "parent_attention": lambda: Attention(words),
        "packed_attention": lambda: nn.Sequential(nn.Linear(32, 96), PackedAttention()),
        "cross_entropy": lambda: Loss(nn.CrossEntropyLoss(reduction="none")),
        "mse": lambda: Loss(nn.MSELoss()),
    }
    seeded(words)
    model = nn.Sequential(nn.Linear(32, 32), layers[setting(words, "layer")]())
    with torch.no_grad():
        model[0].weight *= float(setting(words, "scale") or 1)
        model[0].bias += float(setting(words, "shift") or 0)

    def batch(data):
        return torch.randn(8, 12, 32, generator=data), None

    def loss_of(output, _):
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
        return (output.float() * weights).sum()

    train(model, batch, loss_of, words, steps=1)
