"""Tapes the calls of torch's functions that the script makes outside its models.

A trainer makes hundreds of these in a step, so the usual call takes as few steps here as it can.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from probe_runner.capture.graph_recording import is_tracing
from probe_runner.ops.info import is_in_place, op_info
from probe_runner.replay.rng import RandomState, devices_of_kernel
from probe_runner.taping.entries import Entry, is_weight, tensors_of
from probe_runner.taping.recorder import Recorder

_BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_NUMBER_READS = (torch.Tensor.item, torch.Tensor.__float__, torch.Tensor.__format__)
_CHANGE_NO_VALUE = ("__set__", "register_hook", "retain_grad", "requires_grad_")
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_SET_GRAD = torch.Tensor.grad.__set__  # type: ignore[union-attr]
_DESCRIPTIONS = (int, bool, torch.Size, torch.dtype, torch.device)


class _Facts(NamedTuple):
    """An `unrepeatable` call would not give its result again: it allocates or communicates."""

    is_plain: bool
    is_backward: bool
    writes: bool
    random: bool
    unrepeatable: bool
    communicates: bool
    tests: bool


class _FactsByFunction(dict[Any, _Facts]):
    def __missing__(self, func: Any) -> _Facts:
        name = getattr(func, "__name__", "").partition(".")[0]
        module = getattr(func, "__module__", None) or ""
        info = op_info(name, "Torch")
        communicates = module.startswith("torch.distributed") or "c10d" in module
        special = (
            func in _BACKWARDS,
            is_in_place(name) or name in _CHANGE_NO_VALUE,
            info.random or "attention" in name,
            communicates or info.role == "allocate" or name in ("set_", "__setstate__"),
        )
        self[func] = _Facts(not any(special), *special, communicates, name in ("isfinite", "isnan"))
        return self[func]


class Operations(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._facts = _FactsByFunction()
        # The functions that turned out only to describe a tensor, as `numel` does.
        self._describing: set[Any] = {torch._C._set_grad_enabled}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._describing:
            return func(*args, **kwargs)
        facts, recorder = self._facts[func], self._recorder
        if not facts.is_plain or kwargs and _writes_by_keyword(kwargs):
            if is_tracing() or not recorder.is_taping():
                return func(*args, **kwargs)
            return self._special(facts, func, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:  # A NaN may be the cause, so a replay must raise this too.
            if recorder.is_taping():
                recorder.attempt(recorder.open_entry, "op", func, args, kwargs)
            raise
        # Calls such as `x.to(x.device)` and `weight.grad` often give nothing new.
        is_old = result is None or args and result is args[0] or recorder.tape.made(result)
        if is_old or not recorder.is_taping() or is_tracing():
            return result
        if _holds_tensors(result):
            recorder.add_op(func, args, kwargs, result)
        else:
            self._returned_no_tensor(func, args, result)
        if facts.tests and args and isinstance(args[0], torch.Tensor) and not args[0].dim():
            recorder.notify(recorder.listener.tested, args[0])
        return result

    def _returned_no_tensor(self, func: Any, args: Any, result: Any) -> None:
        if func not in _NUMBER_READS:
            is_property = getattr(func, "__name__", "") in ("__get__", "numel", "size", "dim")
            if is_property and type(result) in _DESCRIPTIONS:
                self._describing.add(func)
            return
        is_text = isinstance(result, str) and result.strip(" +-").lower() in ("nan", "inf")
        if is_text or isinstance(result, float) and not math.isfinite(result):
            recorder = self._recorder
            recorder.attempt(recorder.open_entry, "op", torch.Tensor.item, args[:1], {})
            recorder.notify(recorder.listener.bad_number_read, float(result))

    def _special(self, facts: _Facts, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if facts.is_backward:
            return recorder.whole("backward", func, func, args, kwargs)
        if facts.communicates:
            recorder.attempt(recorder.tape.forget, tensors_of((args, kwargs)))
        writes = facts.writes or _writes_by_keyword(kwargs)
        if facts.unrepeatable or writes and not self._may_tape_write(func, args, kwargs):
            return func(*args, **kwargs)
        entry, tape = recorder.attempt(self._open, facts, writes, func, args, kwargs), recorder.tape
        result = func(*args, **kwargs)
        if entry is not None:
            recorder.attempt(tape.add_results, entry, result)
        return result

    def _open(self, facts: _Facts, writes: bool, func: Any, args: Any, kwargs: Any) -> Entry:
        entry = self._recorder.open_entry("op", func, args, kwargs)
        entry.writes = writes
        if facts.random and kwargs.get("generator") is None:
            entry.random = RandomState(devices_of_kernel(args, kwargs) | self._recorder.devices)
        return entry

    def _may_tape_write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """A write to a weight is not taped. It ends the tape, as the old values are gone then."""
        out = kwargs.get("out")
        targets = tensors_of((args[0] if args else kwargs) if out is None else out)
        tape = self._recorder.tape
        if func == _SET_GRAD and tape.has_backward and tape.made(args[1]):
            return True
        if func.__name__ in _CHANGE_NO_VALUE and func != _SET_DATA:
            return not any(map(is_weight, targets))
        if weights := self._recorder.attempt(tape.prepare_write, targets):
            self._recorder.weights_are_written(weights, func, args, kwargs)
        return not weights


def _writes_by_keyword(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("out") is not None or kwargs.get("inplace") is True


def _holds_tensors(result: Any) -> bool:
    if isinstance(result, torch.Tensor):
        return True
    return isinstance(result, tuple | list) and bool(result) and isinstance(result[0], torch.Tensor)
