import math
import weakref

import pytest
import torch

from probe_runner.tensors.queue import ReadingQueue

# Each reading of a tensor that holds one positive value gives that value.
READINGS = {
    "norm": lambda queue, tensor: queue.norm(tensor),
    "wide_norm": lambda queue, tensor: queue.wide_norm(tensor),
    "extremes": lambda queue, tensor: queue.extremes(tensor)[1],
    "summary": lambda queue, tensor: queue.finish([queue.summary(tensor)])[0].max,
}
each_reading = pytest.mark.parametrize("read", READINGS.values(), ids=READINGS)


@each_reading
def test_a_tensor_is_read_once_in_an_event_and_again_in_the_next(read):
    queue, tensor = ReadingQueue(), torch.tensor([3.0])
    assert read(queue, tensor) == 3
    tensor.numpy()[0] = 5
    assert read(queue, tensor) == 3
    queue.forget()
    assert read(queue, tensor) == 5


@each_reading
def test_a_new_tensor_does_not_get_the_reading_of_a_dead_one_with_its_id(read, monkeypatch):
    # Python uses an id again only by chance, so here every tensor has the same.
    monkeypatch.setattr("probe_runner.tensors.queue.id", lambda tensor: 1, raising=False)
    queue = ReadingQueue()
    assert [read(queue, torch.tensor([value])) for value in (1.0, 2.0)] == [1, 2]


@each_reading
def test_a_reading_keeps_no_tensor_alive(read):
    queue, tensor = ReadingQueue(), torch.tensor([3.0])
    read(queue, tensor)
    reference = weakref.ref(tensor)
    del tensor
    assert reference() is None


def test_the_wide_norm_tells_huge_values_from_infinite_ones():
    queue, huge = ReadingQueue(), torch.full((10_000,), 1e30)
    assert queue.norm(huge) == math.inf
    assert queue.wide_norm(huge) == pytest.approx(1e32)
    assert queue.wide_norm(torch.tensor([1, math.inf])) == math.inf
