"""The stand-in behaves like a GPU in the ways that the other tests rely on."""

import threading

import pytest
import torch

from gpu.helpers import read_unseen, step_cost, write_unseen


def test_a_bare_step_launches_kernels_and_never_waits(stand_in):
    cost = step_cost(None)
    assert (cost.waits, cost.races, len(cost.weights)) == (0, 0, 27)
    assert 300 < cost.launches < 400


def test_backward_runs_on_another_thread_and_matches_the_cpu(device):
    threads, layer, x = [], torch.nn.Conv1d(2, 3, 2), torch.randn(1, 2, 5)
    (expected,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    layer.to(device).weight.register_hook(lambda _: threads.append(threading.get_ident()))
    layer(x.to(device)).sum().backward()
    assert threads != [threading.get_ident()]
    torch.testing.assert_close(layer.weight.grad.cpu(), expected, atol=1e-2, rtol=1e-2)


def test_the_device_has_generators_of_its_own(device):
    torch.manual_seed(1)
    on_cpu, first = torch.get_rng_state(), torch.rand(4, device=device)
    assert torch.equal(on_cpu, torch.get_rng_state())
    assert not torch.equal(first, torch.rand(4, device=device))
    generator = torch.Generator(device).manual_seed(1)
    assert torch.equal(first, torch.rand(4, device=device, generator=generator))


def test_autocast_lowers_a_linear_layer(device):
    with torch.autocast(device.type, torch.float16):
        assert torch.nn.Linear(2, 2).to(device)(torch.ones(2, device=device)).dtype is torch.float16


def test_a_write_through_an_address_leaves_the_version(device):
    tensor = torch.zeros(2, 2, device=device)
    version = tensor._version
    write_unseen(tensor[:, 1], 3.0)
    assert (read_unseen(tensor).tolist(), tensor._version) == ([[0, 3], [0, 3]], version)


def test_the_switches_refuse_waits_and_float64(device, stand_in):
    one = torch.ones((), device=device)
    with stand_in.switched(capturing=True), pytest.raises(RuntimeError, match="capturing"):
        one.item()
    with stand_in.switched(failed=True), pytest.raises(torch.AcceleratorError, match="assert"):
        (one + 1).cpu()
    with stand_in.switched(no_float64=True), pytest.raises(TypeError, match="float64"):
        one.double()
    assert one.double().item() == 1


def test_freed_memory_comes_back_with_its_values(device, stand_in):
    torch.full((8,), 7.0, device=device)
    assert torch.empty(8, device=device).tolist() == [7] * 8


def test_a_non_blocking_copy_arrives_with_the_next_wait(device, stand_in):
    copied = torch.ones(2, device=device).to("cpu", non_blocking=True)
    assert copied.isnan().all()
    torch.accelerator.current_stream(device).synchronize()
    assert copied.tolist() == [1, 1]


@pytest.mark.parametrize("ordered", [False, True])
def test_reading_another_streams_result_is_a_race_without_an_event(device, stand_in, ordered):
    with stand_in.counting() as counts:
        with torch.Stream(device) as side:
            made = torch.ones(2, device=device)
        if ordered:
            torch.accelerator.current_stream(device).wait_stream(side)
        made.sum()
    assert counts.races == (not ordered)


def test_a_kernel_can_be_imitated(device, stand_in_kernel):
    stand_in_kernel("tanh", torch.zeros_like)
    assert torch.ones(1, device=device).tanh().item() == 0
