"""One function in two forms, whose weights or calls differ by design, and faults in them."""

import torch
import torch.nn.functional as F
from torch import nn


def train(model, batches, words):
    optimizer = torch.optim.SGD(model.parameters(), 0.2 if "rate" in words else 0.1)
    for x in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in words):
            loss = F.mse_loss(model(x).float(), x)
        loss.backward()
        if "halved" in words:
            model[0].weight.grad /= 2
        optimizer.step()


@torch.no_grad()
def folded_norm(words):
    torch.manual_seed(0)
    conv, norm, x = nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8, eps=1e-3), torch.randn(4, 3, 9)
    model = nn.Sequential(conv, norm, nn.ReLU(), nn.Conv1d(8, 8, 3)).eval()
    norm.running_var.uniform_(0.01, 0.1)
    if "folded" in words:
        norm.eps = 1e-5 if "eps" in words else norm.eps
        model[0], model[1] = nn.utils.fuse_conv_bn_eval(conv, norm), nn.Identity()
    model(x)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(8, 16, bias=False), nn.Linear(8, 16, bias=False)

    def forward(self, x):
        return (self.query(x) @ self.key(x).mT).softmax(-1) @ x


def permuted_rows(words):
    """Attention is the same if the features of queries and keys are permuted alike."""
    torch.manual_seed(0)
    scores = Scores()
    model = nn.Sequential(scores, nn.SiLU() if "silu" in words else nn.GELU(), nn.Linear(8, 8))
    for name in words & {"query", "key"}:
        getattr(scores, name).weight.data = getattr(scores, name).weight.data.flip(0)
    train(model, torch.randn(1, 4, 6, 8), words)


def rebuilt(words):
    """The port builds a layer of its own, which draws other numbers, and loads the weights."""
    torch.manual_seed(0)
    reference = nn.Linear(8, 8)
    data, layer = torch.randn(1, 4, 8), nn.Linear(8, 8)
    if "port" in words:
        torch.rand(1)
        layer = nn.Linear(8, 8)
    nn.init.normal_(torch.empty(8, 8))
    layer.load_state_dict(reference.state_dict())
    train(nn.Sequential(layer, nn.GELU("tanh" if "tanh" in words else "none")), data, words)


def small_mlp(words):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.SiLU(), nn.Linear(16, 6, bias=False))
    if "compiled" in words:
        model = torch.compile(model, backend="eager")
    train(model, 4 * torch.randn(1, 8, 6), words)


def uneven_tokens(words):
    torch.manual_seed(0)
    model, x, labels = nn.Linear(8, 5), torch.randn(8, 8), torch.randint(5, (8,))
    optimizer, parts = torch.optim.SGD(model.parameters(), 0.1), 2 if "halves" in words else 1
    labels[:3] = -100
    for rows, wanted in zip(x.chunk(parts), labels.chunk(parts), strict=True):
        (F.cross_entropy(model(rows), wanted) / parts).backward()
    optimizer.step()


def no_modules(words):
    torch.manual_seed(0)
    weight = torch.randn(8, 3, requires_grad=True)
    for x in torch.randn(2, 16, 8):
        z = x @ weight
        if "logsumexp" in words:
            loss = z.logsumexp(0 if "axis" in words else 1).mean() - z[:, 0].mean()
        else:
            loss = -z.log_softmax(1)[:, 0].mean()
        loss.backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None
