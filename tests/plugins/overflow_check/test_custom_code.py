"""Values born where no kernel of torch's is seen: in custom functions, optimizers and graphs."""

import ctypes
import math

import numpy as np
import pytest
import torch
from torch import nn

from support import probed


def spoil(tensor, value=math.nan):
    """Write the first element as a Triton or C++ kernel would."""
    ctypes.c_float.from_address(tensor.data_ptr()).value = value
    return tensor


def function(forward, backward=torch.clone):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient)

    return lambda x: Fused.apply(x)  # From torch 2.14, an alias from before the probe is not seen.


class RawSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {})

    def step(self):
        spoil(self.param_groups[0]["params"][0])


def origin(compute, optimizer=torch.optim.SGD, **settings):
    def work():
        layer = nn.Linear(4, 4)
        stepper = optimizer(layer.parameters(), lr=0.1)
        compute(layer(torch.ones(2, 4))).sum().backward()
        stepper.step()

    first = probed("overflow_check", work, **settings).findings[0]
    assert (first.severity, first.kind, first.file) == ("critical", "origin", __file__)
    return first.op, first.phase


def in_place(x):
    spoil(x)
    return torch.zeros_like(x)


def masked(x):
    return x.masked_fill(torch.eye(2, 4).bool(), -math.inf)


def from_numpy(x):
    batch = torch.empty(2, 4)
    batch.numpy()[:] = np.nan
    return x * batch


FUSED = function(lambda x: spoil(x.clone()))


@pytest.mark.parametrize("level", ["L0", "L1"])
@pytest.mark.parametrize(
    ("compute", "op", "phase"),
    [
        (FUSED, "Fused", "forward"),
        (function(lambda x: spoil(x.clone()) * 2), "Fused", "forward"),
        (function(torch.clone, lambda gradient: spoil(gradient.clone())), "Fused", "backward"),
        (lambda x: function(in_place)(x) + x, "Fused", "forward"),
        (lambda x: FUSED(masked(x)), "Fused", "forward"),
        (lambda x: function(lambda x: spoil(torch.zeros(4)))((x - 9).log()), "log", "forward"),
        (lambda x: (x - 9).log().numel() * spoil(torch.empty(1)) * x, "log", "forward"),
        (from_numpy, "mul", "data"),
    ],
)
def test_the_first_code_that_had_a_bad_value_is_blamed(compute, op, phase, level):
    assert origin(compute, level=level) == (op, phase)


@pytest.mark.parametrize(
    ("compute", "op", "phase"),
    [(torch.tanh, "RawSGD.step", "optimizer"), (lambda x: (x * 0).sqrt(), "sqrt", "backward")],
)
def test_an_optimizer_that_writes_through_an_address_is_seen_at_the_last_step(compute, op, phase):
    assert origin(compute, RawSGD) == (op, phase)


def opaque_backend(graph, _):
    """Stands for Inductor, whose kernels no mode sees."""

    def run(*args):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return graph.forward(*args)

    return run


def overflow(x):
    return (x.abs() + 100).exp()


@pytest.fixture
def compiled():
    yield lambda function: torch.compile(function, backend=opaque_backend)
    torch.compiler.reset()


def test_a_value_born_in_compiled_code_is_not_blamed_on_the_data(compiled):
    assert origin(compiled(overflow), compile="keep") == ("compiled", "forward")
    assert origin(lambda x: compiled(overflow)(from_numpy(x)), compile="keep") == ("mul", "data")


def test_a_compiled_models_output_is_a_sink_at_inference(compiled):
    run = probed("overflow_check", lambda: compiled(overflow)(torch.ones(2)), compile="keep")
    first = run.findings[0]
    assert (first.severity, first.details["sink"]) == ("critical", "the model's output")
    assert "compile=eager" in first.details["remedy"]
