"""For the tests that hold one kernel's summaries against another's."""

import math

import numpy as np
import pytest
import torch

_VIEWS = [
    lambda x: x,
    lambda x: x.transpose(0, 2),
    lambda x: x[:, 1:, ::2],
    lambda x: x[1, :1].expand(3, -1),
    lambda x: x.flatten()[3:1187],
    lambda x: x[0, 0, 1],
    lambda x: x[:0],
]


def hard_tensors(dtype, device, small=False):
    """Views of ordinary values, and then values at the dtype's limits and beyond."""
    shape = (2, 3, 5) if small else (3, 41, 77)
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    if not (dtype.is_floating_point or dtype.is_complex):
        return [view((values * 50).long().to(dtype).to(device)) for view in _VIEWS]
    limits, special = torch.finfo(dtype), values.flatten()[:2500].clone()
    for place, value in enumerate([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]):
        special[place :: 7 + place] = value
    others = [
        special,
        special[:1],
        special.abs() + 2,
        values[0].tanh() * limits.max,
        -values[0].abs() * limits.tiny,
    ]
    ordinary = values.to(dtype).to(device)
    return [view(ordinary) for view in _VIEWS] + [each.to(dtype).to(device) for each in others]


def assert_same_summary(ours, expected):
    rounded = {"device": None, "mean": None, "norm": None, "sketch": None}
    if expected.dtype.startswith("complex") and expected.min is not None:
        # The last bit of a magnitude depends on the device's `hypot`.
        rounded |= {"min": None, "max": None}
        assert (ours.min, ours.max) == pytest.approx((expected.min, expected.max), rel=1e-15, abs=0)
    assert tuple(ours._replace(**rounded)) == tuple(expected._replace(**rounded))
    if expected.min is not None:
        assert ours.norm == pytest.approx(expected.norm, rel=1e-12, abs=0)
        assert ours.mean == pytest.approx(expected.mean, abs=1e-12 * expected.norm)
    sketches = (np.frombuffer(each.sketch, np.float32) for each in (ours, expected))
    np.testing.assert_allclose(*sketches, atol=1e-6)
