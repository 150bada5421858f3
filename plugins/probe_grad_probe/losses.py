"""Records the value that each backward pass starts from, which tells a solved task from a stall."""

from typing import Any

import torch

from probe_grad_probe import tables
from probe_runner.observing import Session


class Losses:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._table = session.table("losses", tables.LOSSES)
        self._waiting: list[Any] = []

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        begun = (self._session.readings.summary(root) for root in roots if root.numel() == 1)
        self._waiting += [each for each in begun if each is not None]

    def step_end(self, step: int) -> None:
        """On a device, the losses have come to the host with the gradients' summaries by now."""
        waiting, self._waiting = self._waiting, []
        for summary in self._session.readings.finish(waiting):
            self._table.append((step, summary.mean))
