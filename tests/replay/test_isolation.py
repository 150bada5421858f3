"""What `Guard` lets a rerun do."""

import pytest
import torch

from probe_runner.observing import Guard
from probe_runner.replay.rng import RandomState


def test_a_guard_puts_the_generators_back():
    given = torch.Generator().manual_seed(0)
    state = RandomState((), [given])
    with Guard([]) as guard:
        for generator in (None, given, given):
            torch.rand(3, generator=generator)
    assert guard.drew
    assert not state.has_moved()


def test_a_guard_allows_writes_to_own_and_new_tensors():
    own = torch.zeros(2)
    with Guard([own]) as guard:
        own.add_((own + 1).mul_(2))
    assert own.tolist() == [2, 2]
    assert guard.refusal is None


@pytest.mark.parametrize(
    "write",
    [
        lambda state: state[:1].add_(1),
        lambda state: torch.ones(2, out=state),
        lambda state: torch.nn.functional.batch_norm(
            torch.ones(4, 2), state, torch.ones(2), training=True
        ),
    ],
)
def test_a_guard_stops_a_write_to_any_other_tensor(write):
    state = torch.zeros(2)
    with pytest.raises(RuntimeError, match="not an argument"), Guard([]):
        write(state)
    assert state.tolist() == [0, 0]
