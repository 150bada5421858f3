"""Finds gradients that round away as they are accumulated over batches in a 16-bit dtype.

Autograd adds each gradient to `.grad` by itself, which is no API call. So a hook samples what
arrives at a parameter that has a gradient already, and the sum is followed exactly.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from probe_free_benchmark.samples import norm, ratio, sample
from probe_free_benchmark.small_steps import MIN_ROUNDS, WRONG
from probe_runner.observing import Session, Site, Update, readable, unobserved, weights_of
from probe_runner.plugin import Finding, dtype_info, site_details


@dataclass
class _Sum:
    """`rounded` is what `.grad` should hold now, and `reach` the largest norm of `exact`."""

    exact: Tensor
    rounded: Tensor
    site: Site
    rounds: int = 1
    reach: float = 0.0

    @property
    def error(self) -> float:
        return ratio(norm(self.exact - self.rounded), self.reach)


class Accumulation:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sums: dict[int, _Sum] = {}
        self._hooks: list[RemovableHandle] = []
        self._reported: set[Site] = set()

    def before_backward(self, roots: list[Tensor]) -> None:
        self.remove_hooks()  # A backward that raised has left its own.
        site = self._session.site()
        for optimizer in self._session.optimizers():
            for weight in weights_of(optimizer):
                if _accumulates_in_16_bits(weight):
                    self._hooks.append(weight.register_hook(partial(self._arrived, weight, site)))
                else:
                    self._sums.pop(id(weight), None)

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _arrived(self, weight: Tensor, site: Site, gradient: Tensor | None) -> None:
        with unobserved():
            held = weight.grad
            if held is None or gradient is None or readable(gradient) is not gradient:
                return
            before, term = sample(held, held.shape), sample(gradient, held.shape)
            total = self._sums.get(id(weight))
            # If the gradient was cleared, scaled or reduced meanwhile, a new sum begins.
            if total is None or not torch.equal(total.rounded, before):
                total = self._sums[id(weight)] = _Sum(before, before, site)
            total.exact = total.exact + term
            total.rounded = (before + term).to(held.dtype).double()
            total.rounds, total.reach = total.rounds + 1, max(total.reach, norm(total.exact))

    def before_update(self, update: Update) -> None:
        """Only a gradient that is applied can do harm."""
        weights = [each for each in update.parameters() if id(each) in self._sums]
        sums = [(self._sums.pop(id(each)), each) for each in weights]
        with unobserved():
            wrong = [x for x in sums if x[0].rounds >= MIN_ROUNDS and x[0].error >= WRONG]
            if wrong and not update.skipped:
                self._report(*max(wrong, key=lambda each: each[0].error))

    def _report(self, total: _Sum, weight: Tensor) -> None:
        if total.site in self._reported:
            return
        self._reported.add(total.site)
        named = self._session.parameters().items()
        name = next((name for name, each in named if each is weight), None)
        dtype = dtype_info(weight.dtype)
        message = (
            f"The gradient of {name or 'a weight'} adds up in {dtype.name}, and over "
            f"{total.rounds:,} backward passes ends {total.error:.0%} off."
        )
        details = {
            **site_details(*total.site), "dtype": dtype.name, "relative_change": total.error,
            "cause": f"A term under {dtype.eps / 4:.2%} of the sum changes nothing.",
            "remedy": "Keep the weights, and so their gradients, in float32 and use autocast.",
        }  # fmt: skip
        self._session.report(
            Finding(
                "high", "rounds_away", message, None, self._session.step, "backward", name,
                "backward", name and name.rpartition(".")[0], *total.site[:2], details,
            )
        )  # fmt: skip


def _accumulates_in_16_bits(weight: Tensor) -> bool:
    if weight.element_size() != 2 or not (weight.requires_grad and weight.is_leaf):
        return False
    return weight.grad is not None and readable(weight.grad) is weight.grad
