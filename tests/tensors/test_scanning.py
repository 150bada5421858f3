import math

import pytest
import torch

from probe_runner.tensors.scanning import extremes, float64_norm, quick_norm

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e5m2]
# Between them, these take every path of `quick_norm`.
LAYOUTS = {
    "one value": lambda x: x[0, 0],
    "small": lambda x: x[:4],
    "large": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[:, ::2],
    "expanded": lambda x: x[0].expand(200, -1),
}


def sample():
    return torch.randn(256, 256, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64, torch.int32, torch.bool], ids=str)
def test_the_norm_is_that_of_the_values(dtype, layout):
    values = LAYOUTS[layout]((sample() * 3).to(dtype))
    expected = values.to(torch.complex128).abs().square().sum().sqrt().item()
    assert quick_norm(values) == pytest.approx(expected, rel=1e-2)
    assert float64_norm(values) == pytest.approx(expected)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.complex64], ids=str)
def test_one_bad_value_shows_in_the_norm_of_any_layout(dtype, bad):
    values = sample()
    values[0, 0] = bad
    for layout in LAYOUTS.values():
        assert not math.isfinite(quick_norm(layout(values.to(dtype))))


def test_a_norm_beyond_the_range_of_float16_is_still_finite():
    assert quick_norm(torch.full((4,), 6e4, dtype=torch.float16)) == 1.2e5


def test_extremes():
    assert extremes(torch.tensor([2, -math.inf, 3])) == (-math.inf, 3)
    assert extremes(torch.tensor([1 + 5j, -2j]).conj()) == (-5, 2)
    assert all(map(math.isnan, extremes(torch.tensor([math.inf, math.nan, 0]))))


def test_an_empty_tensor_has_no_norm_and_no_extremes():
    assert quick_norm(torch.zeros(0, 3)) == 0
    assert extremes(torch.zeros(0, 3)) == (math.inf, -math.inf)
