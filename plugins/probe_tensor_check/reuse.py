"""Spares a second reading of a large tensor, for as long as only torch's own code has run.

Any other code may write through a raw pointer, which leaves no sign. So a summary is reused only:

- within one backward record, whose tensors are all read at the same moment,
- from the input to the output of a call that only views a tensor, and
- within the step of one of torch's optimizers, if it has no hooks.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.nn import Parameter

from probe_runner.observing import Call, Session, StorageMap, Update, readable

# Below this, hashing a tensor costs no more than keeping track of it.
MIN_NUMEL = 32_768


class SummaryReuse:
    def __init__(self, session: Session) -> None:
        self._begin_summary = session.readings.summary
        self._known: StorageMap[dict[Hashable, Any]] = StorageMap()
        self._has_entries = False
        self._in_torch_update = False
        self._reusing = False

    def before_update(self, update: Update) -> None:
        optimizer = update.optimizer
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        is_plain = all(type(each) in (torch.Tensor, Parameter) for each in update.parameters())
        # LBFGS goes on calling the user's closure during its update.
        self._in_torch_update = (
            update.hideable and is_torchs and is_plain and type(optimizer) is not torch.optim.LBFGS
        )
        self._forget()

    def after_update(self, update: Update) -> None:
        self._in_torch_update = self._reusing = False
        self._forget()

    def before_call(self, call: Call) -> None:
        self._in_torch_update &= call.phase == "optimizer"  # A step that raises has no end.
        self._reusing = self._in_torch_update or call.func is None or _may_only_view(call)
        if not self._in_torch_update:
            self._forget()

    def after_call(self, call: Call) -> None:
        if not self._has_entries:
            return
        # A fused optimizer writes to more than it declares, and torch does not count its writes.
        if call.info.per_item or call.func is not None and call.custom:
            self._forget()
        for _, tensor in call.written:
            if (values := readable(tensor)) is not None:
                self._known.pop(values)

    def call_recorded(self) -> None:
        """The call's outputs have been read, and other code is about to run."""
        self._reusing = self._in_torch_update

    def summarize(self, tensor: torch.Tensor) -> Any:
        """As `session.readings.summary`."""
        if not (self._reusing and _is_large_and_plain(tensor)):
            return self._begin_summary(tensor)
        views = self._known.get_if_unchanged(tensor) or {}
        key = _view_key(tensor)
        if key in views:
            return views[key]._replace(shape=tuple(tensor.shape))
        summary = self._begin_summary(tensor)
        if summary is not None:
            self._known[tensor] = views | {key: summary}
            self._has_entries = True
        return summary

    def _forget(self) -> None:
        if self._has_entries:
            self._known.clear()
            self._has_entries = False


def _may_only_view(call: Call) -> bool:
    """`reshape`, `to` and a dropout that is switched off may return their input's memory too."""
    return call.info.role in ("view", "copy") or call.info.drops


def _is_large_and_plain(tensor: torch.Tensor) -> bool:
    is_large = type(tensor) in (torch.Tensor, Parameter) and tensor.numel() >= MIN_NUMEL
    return is_large and readable(tensor) is tensor


def _view_key(tensor: torch.Tensor) -> Hashable:
    extent = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
    return tensor.data_ptr(), extent, tensor.dtype, tensor.is_neg(), tensor.is_conj()
