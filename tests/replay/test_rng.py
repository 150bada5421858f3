"""Saving, rewinding and restoring the random generators."""

import random

import numpy as np
import pytest
import torch

from probe_runner.replay.rng import RandomState

OWN = torch.Generator().manual_seed(1)
DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "given": lambda: torch.rand((), generator=OWN).item(),
    "python": random.random,
    "numpy": np.random.standard_normal,
}
each_generator = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def everything():
    return RandomState([torch.device("cpu")], [OWN], python_and_numpy=True)


@each_generator
def test_a_draw_moves_the_state_until_it_is_restored(draw):
    state = everything()
    assert not state.has_moved()
    first = draw()
    assert state.has_moved()
    state.restore()
    assert not state.has_moved()
    assert draw() == first


@each_generator
def test_a_rewound_block_repeats_the_draws_and_leaves_no_trace_even_if_it_raises(draw):
    state = everything()
    first = draw()
    afterwards = everything()
    with pytest.raises(KeyError), state.rewound():
        again = draw()
        draw()
        raise KeyError
    assert again == first
    assert not afterwards.has_moved()


def test_python_and_numpy_are_left_alone_unless_asked_for():
    state = RandomState()
    first = random.random(), np.random.random()
    assert not state.has_moved()
    state.restore()
    assert not {random.random(), np.random.random()} & set(first)


def test_a_generator_that_is_added_twice_keeps_its_older_state():
    state = RandomState((), [OWN])
    first = DRAWS["given"]()
    state.add((), [OWN])
    state.restore()
    assert DRAWS["given"]() == first
