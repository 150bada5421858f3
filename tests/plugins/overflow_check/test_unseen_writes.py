"""Memory can change with no sign to torch, so an earlier reading must never replace a new one."""

import ctypes
import math

import pytest
import torch

from support import probed

SHAPE = (256, 256)


def fill_through_a_pointer(tensor, value):
    """Write as a Triton or C++ kernel does: with no torch op, and no change of version."""
    floats = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    floats[:] = [value] * tensor.numel()


def first_finding(compute):
    def work():
        weight = torch.ones((), requires_grad=True)
        (weight * compute().sum()).backward()

    first = probed("overflow_check", work).findings[0]
    return first.kind, first.op, first.phase


@pytest.mark.parametrize("multiply", [torch.mul, torch.Tensor.mul_])
def test_an_overflow_of_a_buffer_filled_through_a_pointer_is_blamed_on_its_op(multiply):
    def compute():
        buffer = torch.zeros(SHAPE)
        fill_through_a_pointer(buffer, 1e30)
        return multiply(buffer, buffer)

    assert first_finding(compute) == ("origin", "mul", "forward")


@pytest.mark.parametrize("shape", [(2,), SHAPE])
def test_a_nan_written_through_a_pointer_is_not_blamed_on_the_next_op_in_place(shape):
    def compute():
        buffer = torch.ones(shape)
        fill_through_a_pointer(buffer, math.nan)
        return buffer.mul_(2)

    assert first_finding(compute) == ("origin", "mul", "data")


def test_an_input_that_grew_through_a_pointer_is_no_jump():
    def work():
        buffer = torch.full(SHAPE, 1e-3)
        fill_through_a_pointer(buffer, 1e6)
        return buffer * 2

    assert probed("overflow_check", work).findings == []


POOL = (ctypes.c_float * 4)()


@torch.library.custom_op("overflow_tests::from_pool", mutates_args=())
def from_pool(like: torch.Tensor) -> torch.Tensor:
    """Stands for an allocator that gives a freed tensor's address to the next one."""
    return torch.frombuffer(POOL, dtype=torch.float32)


def test_a_dead_tensors_norm_is_not_used_for_a_new_one_at_its_address():
    def work():
        POOL[:] = [1e4] * 4
        address = from_pool(torch.ones(4)).data_ptr()
        POOL[:] = [1.0] * 4
        small = torch.frombuffer(POOL, dtype=torch.float32)
        assert small.data_ptr() == address
        return small * 1e6

    (jump,) = probed("overflow_check", work).findings
    assert (jump.kind, jump.op, jump.details["input_norm"]) == ("jump", "mul", 2)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x.data, lambda x: x.data[:1]])
def test_a_norm_is_forgotten_when_torch_writes_to_the_tensor(part):
    def work():
        values = torch.tensor([1e4, 1.0]) * 1
        part(values).fill_(1)
        return values * 1e6

    assert [each.kind for each in probed("overflow_check", work).findings] == ["jump"]
