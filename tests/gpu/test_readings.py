"""A reading on a device equals the CPU's."""

import math

import numpy as np
import pytest
import torch

from gpu import stand_in as stand_in_device
from probe_runner import summarize
from probe_runner.observing import unobserved
from probe_runner.tensors import pieces
from probe_runner.tensors.queue import ReadingQueue
from probe_runner.tensors.torch_kernel import reduce_piece
from probe_runner.tensors.totals import merge_rows, to_summary
from support import probed
from support.summaries import assert_same_summary, hard_tensors

DTYPES = [
    torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2,
    torch.bool, torch.uint8, torch.int32, torch.int64, torch.complex64,
]  # fmt: skip
MISSING_ON_MPS = (torch.float64, torch.float8_e5m2)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "DEVICE_PIECES", (4001, 4001))


def summaries_on(device, dtypes):
    """Pairs of the device's summary and the CPU's, of tensors that share their batches."""
    queue = ReadingQueue()
    begun = [queue.summary(each) for dtype in dtypes for each in hard_tensors(dtype, device)]
    expected = [summarize(each) for dtype in dtypes for each in hard_tensors(dtype, "cpu")]
    return zip(queue.finish(begun), expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_summaries_are_the_cpus(device, small_pieces, dtype):
    if device.type == "mps" and dtype in MISSING_ON_MPS:
        pytest.skip("MPS has no such dtype.")
    for ours, expected in summaries_on(device, [dtype]):
        assert_same_summary(ours, expected)


def test_tensors_of_several_dtypes_cost_one_wait(device, stand_in):
    summarize(torch.ones(1, device=device))
    queue = ReadingQueue()
    tensors = [torch.ones(9, device=device).to(dtype) for dtype in DTYPES]
    with stand_in.counting() as counts:
        summaries = queue.finish([queue.summary(each) for each in tensors])
    assert counts.waits == 1 and {each.norm for each in summaries} == {3}


def test_a_device_without_float64_gives_the_same_readings(device, stand_in, small_pieces):
    with stand_in.switched(no_float64=True):
        for ours, expected in summaries_on(device, [torch.float16, torch.int64, torch.complex64]):
            assert_same_summary(ours, expected)
        huge = torch.full((10_000,), 1e30, device=device)
        assert ReadingQueue().wide_norm(huge) == pytest.approx(1e32)


def test_a_summary_is_of_the_values_that_the_tensor_had_when_it_began(device):
    queue, tensor = ReadingQueue(), torch.ones(4, device=device)
    begun = queue.summary(tensor)
    tensor.fill_(math.nan)
    assert queue.finish([begun])[0].norm == 2


@pytest.mark.parametrize("first", [True, False])
def test_a_batch_serves_tensors_from_inside_and_outside_inference_mode(device, first):
    queue, begun = ReadingQueue(), []
    for inference in (first, not first):
        with torch.inference_mode(inference):
            begun.append(queue.summary(torch.ones(4, device=device).int()))
    assert [each.norm for each in queue.finish(begun)] == [2, 2]


def test_summaries_from_two_streams_are_fetched_without_a_race(device, stand_in):
    queue = ReadingQueue()
    with stand_in.counting() as counts:
        begun = [queue.summary(torch.ones(4, device=device))]
        with torch.Stream(device):
            begun.append(queue.summary(torch.ones(9, device=device)))
        assert [each.norm for each in queue.finish(begun)] == [2, 3]
    assert counts.races == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_norms_and_extremes_are_the_cpus(device, small_pieces, dtype):
    queue, on_cpu = ReadingQueue(), ReadingQueue()
    tensors = hard_tensors(dtype, device)
    queue.read_norms(tensors)
    for tensor, same in zip(tensors, hard_tensors(dtype, "cpu"), strict=True):
        assert queue.wide_norm(tensor) == pytest.approx(on_cpu.wide_norm(same), 1e-2, nan_ok=True)
        np.testing.assert_equal(queue.extremes(tensor), on_cpu.extremes(same))


def test_fetch_keeps_the_nesting_and_the_dtypes(device):
    flags, count = torch.tensor([True, False, True]), torch.tensor(2**40)
    results = [(flags.to(device), None), {"count": count.to(device), "empty": flags[:0].to(device)}]
    (first, nothing), second = ReadingQueue.fetch(results)
    assert (first.tolist(), nothing, second["count"]) == ([True, False, True], None, 2**40)
    assert second["empty"].shape == (0,)


def test_grad_probe_stores_the_cpus_signs_and_shares(device, small_pieces):
    gradient = torch.randn(301, 33, generator=torch.Generator().manual_seed(0)).bfloat16()

    def update(where):
        weight = torch.nn.Parameter(torch.ones_like(gradient, device=where))
        weight.grad = gradient.to(where)
        torch.optim.SGD([weight], lr=0.125).step()  # Only a CPU rounds `lr` to bfloat16.

    ours, cpus = (
        probed("grad_probe", lambda on=on: update(on), level="mix") for on in (device, "cpu")
    )
    assert ours.table("directions").signs[0] == np.packbits((gradient > 0).numpy()).tobytes()
    assert list(ours.records.shares[0]) == list(cpus.records.shares[0])
    assert ours.records.update_lost[0] == cpus.records.update_lost[0] > 0


def test_a_piece_beyond_32_bit_positions_is_placed_as_single_values_are(device):
    values, start = torch.arange(3000.0), 2**33 + 5
    with unobserved():
        dense = reduce_piece(pieces.with_float64(values.to(device)), start).cpu()
        scattered = reduce_piece(values, torch.arange(start, start + 3000))
    ours, expected = (
        to_summary("", "", (), 3000, *merge_rows(list(rows.numpy()), 3000, False))
        for rows in (dense, scattered)
    )
    assert_same_summary(ours, expected)


def test_a_tensor_of_more_than_2_to_the_31_values(device):
    if device.type == stand_in_device.NAME:
        pytest.skip("The stand-in takes minutes for this.")
    row = torch.randn(65_537, generator=torch.Generator().manual_seed(0)).half()
    huge, expected = row.to(device).repeat(32_769, 1), summarize(row.expand(32_769, -1))
    for fused in (True, False):
        assert_same_summary(summarize(huge, fused), expected)
    assert ReadingQueue().norm(huge) == pytest.approx(expected.norm, rel=1e-2)
