"""Every task on a device that lacks what Apple's GPUs lack."""

import pytest
import torch

from support import probed


def missing(*arguments):
    raise NotImplementedError("This operator is not implemented for the device.")


@pytest.mark.parametrize("task", ["tensor_check", "checkup"])
def test_a_healthy_run_is_clean_and_names_its_device(device, stand_in, stand_in_kernel, task):
    for name in ("take", "segment_reduce"):
        stand_in_kernel(name, missing)

    def train():
        torch.manual_seed(0)
        model = torch.nn.Linear(40, 30).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(8, 40).to(device)).square().mean().backward()
            optimizer.step()

    with stand_in.switched(no_float64=True):
        run = probed(task, train)
    assert (run.status, run.findings, run.environment["device"]) == ("clean", [], device.type)
