import pytest
import torch
from torch import nn

from gpu.helpers import transformer_step
from support import probed


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_ordinary_step_waits_at_most_twice(device, stand_in, set_to_none):
    def work():
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 3)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        x, y = torch.randn(6, 8).to(device), torch.randint(3, (6,)).to(device)
        for _ in range(12):
            with stand_in.counting() as counts:
                optimizer.zero_grad(set_to_none)
                for _ in range(2):
                    nn.functional.cross_entropy(model(x), y).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            waits.append(counts.waits)

    waits = []
    work()
    assert probed("train_check", work).status == "clean"
    assert max(waits[-4:]) <= waits[11] + (not set_to_none)


def test_the_experiments_run_on_the_device_and_change_no_bit(device):
    def work():
        model, step = transformer_step(device)
        for _ in range(4):
            step()
        weights.append([each.cpu().tolist() for each in model.parameters()])

    weights = []
    work()
    run = probed("train_check", work)
    assert (run.status, run.notes, weights[0]) == ("clean", [], weights[1])
    assert run.table("rules").groupby("kind")["verdict"].last()["batch_leak"] == "passed"
