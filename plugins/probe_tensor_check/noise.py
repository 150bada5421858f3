"""Moves each weight by a rounding error, to show how far rounding alone can move a run."""

import zlib

import torch

from probe_runner.observing import Call, Session, readable, unobserved


class WeightNoise:
    """Multiplies each value by 1 + `size` or 1 - `size`, once, before its model's first call."""

    def __init__(self, session: Session, size: float) -> None:
        self._session, self._size = session, size
        self._paths: set[str | None] = {None}
        self._done: set[str] = set()
        session.subscribe(before_call=self._before_call, before_unselected=self._before_call)

    def _before_call(self, call: Call) -> None:
        if call.module in self._paths and not (call.kind == "module" and call.parent is None):
            return
        self._paths |= {call.module, *(path for path, _ in self._session.modules())}
        for name, parameter in self._session.parameters().items():
            if name not in self._done and (values := readable(parameter)) is not None:
                self._done.add(name)
                self._perturb(name, values)

    def _perturb(self, name: str, values: torch.Tensor) -> None:
        if not values.is_floating_point() or values.itemsize < 2:
            return
        # The signs depend on the name alone, so replicas on other ranks stay equal.
        generator = torch.Generator().manual_seed(zlib.crc32(ascii(name).encode()))
        with unobserved():
            signs = torch.randint(2, values.shape, generator=generator, device="cpu") * 2 - 1
            values.data.add_(values.data * signs.to(values), alpha=self._size)
