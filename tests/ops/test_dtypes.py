import pytest
import torch

from probe_runner.plugin import dtype_info, is_mask_constant

FLOATS = "float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64 complex64 complex128"


@pytest.mark.parametrize("name", FLOATS.split())
def test_the_numbers_are_torchs(name):
    dtype = getattr(torch, name)
    info, theirs = dtype_info(dtype), torch.finfo(dtype)
    assert (info.eps, info.largest, info.smallest_normal) == (theirs.eps, theirs.max, theirs.tiny)
    assert info == dtype_info(name) == dtype_info(f"torch.{name}")


def test_exact_complex_and_subnormal():
    assert (dtype_info(torch.int64).eps, dtype_info("bool").precision) == (0, None)
    assert (dtype_info("complex64").precision, dtype_info("complex64").wider) == (
        "float32",
        "float64",
    )
    assert dtype_info("float16").smallest == 2.0**-24


def test_a_mask_constant_is_one_after_rounding_too():
    values = torch.tensor([-1e4, -1e9, -torch.inf, -100, 1e9], dtype=torch.bfloat16)
    assert is_mask_constant(values).tolist() == [True, True, True, False, False]
