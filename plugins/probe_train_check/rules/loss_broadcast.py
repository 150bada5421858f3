"""Predictions of shape [N, 1] against targets of shape [N], which makes an [N, N] loss."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from probe_runner.observing import FunctionCall, Site, readable
from probe_train_check.facts.marks import Marks, operands
from probe_train_check.rule import OCCURRENCES, Rule

_ARITHMETIC = frozenset(
    """add sub subtract rsub mul multiply div divide true_divide __add__ __radd__ __sub__ __rsub__
    __mul__ __rmul__ __truediv__ __rtruediv__""".split()  # noqa: SIM905
)
_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"})
_REDUCTIONS = frozenset({"mean", "sum", "nanmean", "nansum", "norm", "linalg_vector_norm"})
_ADDING_AN_AXIS = frozenset({"unsqueeze", "__getitem__", "view", "reshape"})
_KEEPING_VALUES = frozenset({"to", "float", "double", "type_as", "detach", "clone", "contiguous"})
# These keep the shape and yet treat rows apart from columns, as only a pairwise loss does.
_PAIRWISE = frozenset(
    {
        "softmax",
        "log_softmax",
        "triu",
        "tril",
        "fill_diagonal_",
        "sort",
        "cumsum",
        "T",
        "t",
        "matmul",
    }
)


class _Broadcast(NamedTuple):
    site: Site
    shapes: tuple[list[int], list[int]]
    result: list[int]
    may_be_pairwise: bool


class LossBroadcast(Rule):
    kind = "loss_broadcast"
    purpose = "No loss compares each prediction with every target of the batch."
    reason = "No backward pass ran."
    ops = None

    def start(self) -> None:
        self._widened: Marks[tuple[str, Site]] = Marks()
        self._broadcasts: Marks[_Broadcast] = Marks()
        self._counts: Counter[Site] = Counter()

    def backward_begins(self, roots: list[Tensor]) -> None:
        self.checked = "No [N, 1] met an [N] on the way to a mean or a sum."

    def function_ran(self, call: FunctionCall) -> None:
        result = call.result
        if not isinstance(result, Tensor):
            return
        if call.op in _ADDING_AN_AXIS and _has_new_column(call.args[0], result):
            self._widened[result] = call.op, self.session.site()
        elif call.op in _KEEPING_VALUES and (widened := self._widened.among(call)):
            self._widened[result] = widened[0]
        if earlier := self._broadcasts.among(call):
            self._follow(call, earlier[0])
        elif (call.op in _ARITHMETIC or call.op in _LOSSES) and (found := self._broadcast(call)):
            self._reached(result, found)

    def _broadcast(self, call: FunctionCall) -> _Broadcast | None:
        pair = list(operands(call))[:2]
        if len(pair) < 2 or abs(pair[0].dim() - pair[1].dim()) != 1:
            return None
        if any(each.is_nested for each in pair):
            return None
        flat, column = sorted(pair, key=Tensor.dim)
        if not flat.dim() or len(flat) < 2 or column.shape != (len(flat), 1, *flat.shape[1:]):
            return None
        is_loss = call.op in _LOSSES
        site, (widening, widened_at) = self.session.site(), self._widened.get(column) or ("", None)
        is_layer = any(isinstance(each, nn.Parameter) for each in pair)
        if not is_loss and (widened_at == site or is_layer or _share_memory(flat, column)):
            return None
        shapes = list(pair[0].shape), list(pair[1].shape)
        result = list(torch.broadcast_shapes(*shapes))
        both_learn = flat.requires_grad and column.requires_grad
        may_be_pairwise = both_learn or widening in ("unsqueeze", "__getitem__")
        return _Broadcast(site, shapes, result, may_be_pairwise and not is_loss)

    def _follow(self, call: FunctionCall, broadcast: _Broadcast) -> None:
        """Follow it through elementwise ops. Meeting another matrix shows that it is deliberate."""
        unmarked = [each for each in operands(call) if self._broadcasts.get(each) is None]
        meets_matrix = any(list(each.shape) == broadcast.result for each in unmarked)
        reduces = call.op in _REDUCTIONS or call.op in _LOSSES
        marked = [each for each in operands(call) if self._broadcasts.get(each) is not None]
        keeps_shape = marked[0].shape == call.result.shape
        enters_layer = any(isinstance(each, nn.Parameter) and each.dim() for each in unmarked)
        if meets_matrix or enters_layer or call.op in _PAIRWISE or not (reduces or keeps_shape):
            self._broadcasts.remove(call.result)
        else:
            self._reached(call.result, broadcast)

    def _reached(self, result: Tensor, broadcast: _Broadcast) -> None:
        if result.dim():
            self._broadcasts[result] = broadcast
        elif result.requires_grad:
            self._counts[broadcast.site] += 1
            if self._counts[broadcast.site] == OCCURRENCES:
                self._report(broadcast)

    def _report(self, broadcast: _Broadcast) -> None:
        first, second = broadcast.shapes
        message = (
            f"Shapes {first} and {second} were broadcast to {broadcast.result} and reduced to a "
            f"loss, so each sample is compared with all {broadcast.result[0]} of the batch."
        )
        if broadcast.may_be_pairwise:
            message += " That is deliberate if the loss is over all pairs."
        self.fail(
            "medium" if broadcast.may_be_pairwise else "high",
            broadcast.site,
            message,
            "Give both the same shape, as with .squeeze(1). For all pairs, unsqueeze in this line.",
        )


def _has_new_column(source: object, result: Tensor) -> bool:
    is_wider = isinstance(source, Tensor) and result.dim() > max(source.dim(), 1)
    return is_wider and not result.is_nested and result.shape[1] == 1


def _share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether both are the same values. Two columns of one table are not."""
    plain = [readable(first), readable(second)]
    return len({each is not None and each.data_ptr() for each in plain}) == 1
