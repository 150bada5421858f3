"""The tasks that run the user's code a second time leave the device's generator as it was."""

import pytest
import torch
from torch import nn

from support import probed


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.drop(self.first(x)) + torch.randn(x.shape, device=x.device))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.drop = nn.RNN(8, 8, 2, dropout=0.5, batch_first=True), nn.Dropout()
        self.last = nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.drop(self.rnn(x)[0]))


def train(kind, device, loss_of=lambda result, step: result.square().mean()):
    torch.manual_seed(0)
    model = kind().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        loss_of(model(torch.randn(6, 3, 8).to(device)), step).backward()
        optimizer.step()
    return [each.tolist() for each in model.parameters()]


@pytest.mark.parametrize(
    ("task", "level"), [("train_check", "L1"), ("free_benchmark", "L0"), ("free_benchmark", "L1")]
)
class TestReruns:
    def test_noise_that_is_made_on_the_device_keeps_its_bits(self, device, task, level):
        weights = []
        probed(task, lambda: weights.extend(train(Noisy, device)), level=level)
        assert weights == train(Noisy, device)

    def test_the_generator_is_never_set_beside_a_recurrent_layers_dropout(
        self, device, monkeypatch, task, level
    ):
        """Setting it would make cuDNN seed that dropout anew."""
        states = []
        module = torch.get_device_module(device)
        monkeypatch.setattr(module, "set_rng_state", lambda state, *_, **__: states.append(state))
        run = probed(task, lambda: train(Recurrent, device), level=level)
        assert (run.status, states) == ("clean", [])


def test_the_guard_replays_a_step_with_the_devices_random_numbers(device):
    def loss_of(result, step):
        return result.square().mean() + (result.abs() * (step != 2)).sum().sqrt()

    first = probed("guard", lambda: train(Noisy, device, loss_of)).findings[0]
    assert (first.kind, first.op, first.step, first.phase) == ("origin", "sqrt", 2, "backward")
    assert first.details["same_loss"]


@pytest.mark.parametrize("spelt", [str, lambda device: device.index], ids=["name", "number"])
def test_a_capsule_is_replayed_on_the_device_that_the_script_now_uses(device, stand_in, spelt):
    def script(where):
        def work():
            layer = nn.Linear(2, 2).to(where)
            optimizer = torch.optim.SGD(layer.parameters())
            for step in range(3):
                x = torch.ones(2).to(spelt(where)) * torch.ones(2, device=spelt(where))
                (layer(x).abs() * (1 - step)).sum().log1p().sqrt().backward()
                optimizer.step()

        return work

    run = probed("guard", script(device))
    again = probed("overflow_check", script(torch.device(device.type, 0)), replay=run.path)
    assert [(each.op, each.step) for each in again.findings[:1]] == [("sqrt", 1)]
