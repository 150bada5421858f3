"""Probabilities where a loss takes logits, or logits where it takes log-probabilities."""

import math
from collections import Counter

import torch
from torch import Tensor, nn

from probe_runner.observing import FunctionCall, Site, readable, unobserved
from probe_train_check.facts.marks import argument
from probe_train_check.rule import Rule, is_sampled, listed

MAX_ROWS = 64
# The logarithm of a probability with a small number added to it may be just above 0.
MAX_LOG_PROBABILITY = 1e-3

_TAKE_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits")
_TAKE_LOG_PROBABILITIES = ("nll_loss", "kl_div", "ctc_loss")
_KEEP_VALUES = (
    "View", "Squeeze", "Unsqueeze", "Reshape", "Unsafe", "Permute", "Transpose", "TBackward",
    "Select", "Slice", "Index", "Clone", "ToCopy", "Alias", "Expand",
)  # fmt: skip
# Probabilities that are joined, averaged or resized are still probabilities.
_KEEP_RANGE = ("Cat", "Stack", "Mean", "Upsample")


class WrongLossInput(Rule):
    kind = "wrong_loss_input"
    purpose = "Each loss is given what it takes: logits or log-probabilities."
    reason = f"No gradient came from {listed([*_TAKE_LOGITS, *_TAKE_LOG_PROBABILITIES], 5)}."
    ops = (*_TAKE_LOGITS, *_TAKE_LOG_PROBABILITIES, "softmax", "sigmoid")

    def start(self) -> None:
        self._calls: Counter[Site] = Counter()
        self._seen: dict[str, None] = {}
        self._last_layer: nn.Module | None = None  # If the latest softmax or sigmoid was a layer.

    def function_ran(self, call: FunctionCall) -> None:
        if call.op in ("softmax", "sigmoid"):
            is_layer = isinstance(call.module, nn.Softmax | nn.Sigmoid)
            self._last_layer = call.module if is_layer else None
            return
        given = argument(call, 0, "log_probs" if call.op == "ctc_loss" else "input")
        if not given.requires_grad or not given.numel() or id(readable(given)) != id(given):
            return
        site = self.session.site()
        self._calls[site] += 1
        if not is_sampled(self._calls[site]) or self.has_failed_at(site):
            return
        self._seen[call.op] = None
        self.checked = f"The input of {listed(list(self._seen))}."
        if call.op == "cross_entropy":
            self._check_logits(given, site)
        elif call.op in _TAKE_LOG_PROBABILITIES:
            self._check_log_probabilities(call, given, site)
        elif (maker := _made_by(given)) in ("sigmoid", "softmax"):
            self.fail(
                "high",
                site,
                f"{call.op} was given the output of a {maker}, and applies a sigmoid of its own.",
                f"Give it the logits: remove the {maker}, or apply it only for predictions.",
                module=self.path(self._last_layer),
            )

    def _check_logits(self, given: Tensor, site: Site) -> None:
        axis = min(1, given.dim() - 1)
        classes, maker = given.shape[axis], _made_by(given)
        if maker == "softmax" or (classes > 1 and _are_probabilities(given, axis)):
            floor = math.log(1 + (classes - 1) / math.e)
            self.fail(
                "high",
                site,
                "cross_entropy was given probabilities, and applies a softmax of its own. "
                f"With {classes:,} classes, the loss cannot fall below {floor:.3g}.",
                "Give it the logits: remove the softmax, or apply it only for predictions.",
                module=self.path(self._last_layer),
            )
        elif maker == "sigmoid":
            self.fail(
                "medium",
                site,
                "cross_entropy was given the output of a sigmoid, so no class can get more than "
                "2.7 times the probability of another. That is deliberate if meant as a bound.",
                "Give it the logits: remove the sigmoid.",
            )

    def _check_log_probabilities(self, call: FunctionCall, given: Tensor, site: Site) -> None:
        with unobserved():
            highest = float(given[:MAX_ROWS].max() if given.dim() else given)
        if not highest > MAX_LOG_PROBABILITY:
            return
        message = (
            f"{call.op} takes log-probabilities, which are at most 0, and was given {highest:.3g}."
        )
        may_gather = call.op == "nll_loss" and call.kwargs.get("reduction") == "none"
        if may_gather:
            message += " That is deliberate if it only serves to pick each row's value."
        remedy = "Apply log_softmax to the logits first, in place of any softmax."
        self.fail("medium" if may_gather else "high", site, message, remedy)


def _are_probabilities(given: Tensor, axis: int) -> bool:
    tolerance = max(1e-4, 4 * torch.finfo(given.dtype).eps)
    with unobserved():
        rows = (given[:MAX_ROWS] if axis else given).float()
        sums_to_one = (rows.sum(axis) - 1).abs().max() < tolerance
        # A head that starts as a constant can sum to 1 by chance.
        return bool(sums_to_one & (rows.min() >= 0) & (rows.max() > rows.min()))


def _made_by(tensor: Tensor) -> str:
    """The op that computed all these values, by the autograd graph, past views and casts."""
    makers, seen, waiting = set(), set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        name = "" if node is None else node.name()
        if node is None or not name.startswith(_KEEP_VALUES + _KEEP_RANGE):
            makers.add(name.partition("Backward")[0].lower())
        elif node not in seen:
            seen.add(node)
            sources = [source for source, _ in node.next_functions]
            waiting += sources if name.startswith(_KEEP_RANGE) else sources[:1]
    return makers.pop() if len(makers) == 1 else ""
