"""task.fix feeds the higher-precision result back."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import ROOT, probed, run_script

EXAMPLE = ROOT / "examples" / "one_pass_variance.py"
FIX = {"fix": True, "phases": "forward"}


def last_loss(capsys):
    return float(capsys.readouterr().out.split()[-1])


@pytest.mark.parametrize("level", ["L0", "L1", "L2"])
def test_fix_repairs_a_run_that_bfloat16_spoils(level, capsys):
    run_script(EXAMPLE, "--bf16")
    assert not last_loss(capsys) < 10
    include = "Standardise"
    work = lambda: run_script(EXAMPLE, "--bf16")  # noqa: E731
    run = probed("free_benchmark", work, FIX, level=level, include=include)
    assert last_loss(capsys) < 0.2
    assert run.findings[0].severity == "high"
    assert any("task.fix changed the run" in note for note in run.notes)


class Variance(nn.Module):
    def forward(self, x):
        squares = (x * x).view(4, 8, 8).mean((1, 2))
        squares -= x.mean(-1) ** 2
        return squares


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_a_fixed_result_keeps_its_dtype_and_its_gradient(level):
    torch.manual_seed(0)
    x = (300 + torch.randn(4, 64)).half().requires_grad_()  # Its square overflows.
    exact = x.detach().double().requires_grad_()
    exact.var(-1, correction=0).sum().backward()
    results = []

    def work():
        results.append(checkpoint(Variance(), x, use_reentrant=False))
        results[0].sum().backward()

    assert not Variance()(x).isfinite().any()
    probed("free_benchmark", work, FIX, level=level)
    assert results[0].dtype == torch.float16
    torch.testing.assert_close(results[0].double(), exact.var(-1, correction=0), atol=0.05, rtol=0)
    torch.testing.assert_close(x.grad.double(), exact.grad, atol=0.01, rtol=0)


def test_the_report_says_that_a_fixed_backward_is_not_checked():
    x = torch.ones(4, requires_grad=True)
    run = probed("free_benchmark", lambda: x.sin().sum().backward(), {"fix": True})
    assert set(run.records.phase) == {"forward"}
    assert any("backward of a fixed call" in note for note in run.notes)


def test_fix_leaves_what_is_not_selected():
    x, results = torch.tensor([1e-9, 2e-9]), []
    work = lambda: results.extend([torch.log(1 + x), torch.log(1 + x)])  # noqa: E731
    probed("free_benchmark", work, FIX, scope=["Tensor.add.0.forward", "Torch.log.0.forward"])
    torch.testing.assert_close(results[0], x, atol=0, rtol=1e-4)
    assert not results[1].any()
