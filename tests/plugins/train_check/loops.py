"""Small loops that a test varies, and the check of their verdict."""

import torch
import torch.nn.functional as F
from torch import nn

from support import probed


class Parts:
    """A small classifier with its optimizer and data."""

    def __init__(self, *middle, optimizer=torch.optim.SGD):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *middle, nn.Linear(8, 3))
        self.optimizer = optimizer(self.model.parameters(), lr=0.05)
        self.x, self.y = torch.randn(64, 6), torch.randint(3, (64,))

    def loss(self):
        rows = torch.randint(64, (10,))
        return F.cross_entropy(self.model(self.x[rows]), self.y[rows])

    def step(self, loss=None):
        loss = self.loss() if loss is None else loss
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def train(self, steps=4):
        for _ in range(steps):
            self.step()

    def clip(self, limit=0.1):
        return nn.utils.clip_grad_norm_(self.model.parameters(), limit)


def fit(model, loss, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def check(work, *expected, options=None, **settings):
    """Each of `expected` is a finding's severity and kind. Return the run."""
    torch.manual_seed(0)
    run = probed("train_check", work, options, **settings)
    assert run.status in ("clean", "findings"), run.report["error"]
    found = [f"{each.severity} {each.kind}" for each in run.findings]
    assert found == list(expected), [each.message for each in run.findings]
    return run


def verdict(run, kind):
    rows = run.table("rules")
    return rows.loc[rows["kind"] == kind, "verdict"].iloc[-1]
