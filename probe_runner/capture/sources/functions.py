"""torch API calls, through a function mode, and custom autograd functions."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from probe_runner.capture.autograd_nodes import next_node_number
from probe_runner.capture.events import Call, FunctionCall, written_slots
from probe_runner.capture.graph_recording import is_tracing
from probe_runner.capture.patches import wrap
from probe_runner.capture.sources.calls import CallRunner
from probe_runner.capture.sources.custom_code import announced
from probe_runner.capture.tracker import Tracker
from probe_runner.ops.info import OpInfo, is_in_place, op_info
from probe_runner.ops.schemas import function_info, is_custom, written_arguments
from probe_runner.tensors.nested import Slots, slots

# Calls that compute no tensor. Leaving them out early saves reading their arguments.
_NOT_RECORDED = frozenset(
    """__set__ __delete__ __len__ __hash__ __repr__ __format__ __bool__ __int__ __float__ __index__
    __array__ __dlpack__ __dlpack_device__ __deepcopy__ __reduce_ex__ __setstate__ __dir__ __iter__
    __contains__ backward grad register_hook register_post_accumulate_grad_hook retain_grad
    requires_grad_ size dim ndimension numel nelement stride storage_offset element_size data_ptr
    untyped_storage storage get_device item tolist numpy record_stream share_memory_ equal allclose
    result_type device _set_grad_enabled _has_compatible_shallow_copy_type _is_view _is_zerotensor
    _parse_to _record_function_enter_new _record_function_exit""".split()  # noqa: SIM905
)
_VIEW_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_ALWAYS_ASYNC = frozenset({"isend", "irecv"})


class _Label(NamedTuple):
    """What all the calls of one function have in common."""

    stem: str
    op: str
    family: str
    info: OpInfo
    custom: bool


class _Labels(dict[Any, _Label | None]):
    def __missing__(self, func: Any) -> _Label | None:
        self[func] = _label(func)
        return self[func]


def _label(func: Any) -> _Label | None:
    op = getattr(func, "__name__", type(func).__name__).partition(".")[0]
    if op == "__get__":
        op = getattr(func.__self__, "__name__", "")
        if op not in _VIEW_PROPERTIES:
            return None
        return _Label(f"Tensor.{op}", op, "Tensor", OpInfo(op.lower(), "view"), False)
    if op in _NOT_RECORDED or op.startswith("is_"):
        return None
    family, custom = _family(func, op), is_custom(func)
    info = OpInfo(op, in_place=is_in_place(op)) if custom else function_info(op, family)
    return _Label(f"{family}.{op}", op, family, info, custom)


@cache
def _plain_name(func: Any) -> str:
    name = getattr(func, "__name__", type(func).__name__).partition(".")[0]
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
    return name


def _family(func: Any, op: str) -> str:
    module = getattr(func, "__module__", None) or ""
    if module.startswith("torch.distributed") or "c10d" in module:
        return "Distributed"
    if getattr(F, op, None) is func or module in ("torch.nn.functional", "torch._C._nn"):
        return "Functional" if hasattr(F, op) or module != "torch._C._nn" else "Torch"
    owner = getattr(func, "__qualname__", "").partition(".")[0]
    return "Tensor" if owner in ("Tensor", "TensorBase") or module == "torch._tensor" else "Torch"


class ApiSource(TorchFunctionMode):
    def __init__(self, tracker: Tracker, runner: CallRunner) -> None:
        self._tracker = tracker
        self._runner = runner
        self._labels = _Labels()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_tracing():
            return func(*args, **kwargs)
        label = self._labels[func]
        call = label and self._open(label, func, args, kwargs)
        if not label or call is None:
            self._tracker.unrecorded_calls += 1
            result = func(*args, **kwargs)
        else:
            afterwards = _mark_received if call.collective else None
            result = self._runner.run(call, func, args, kwargs, afterwards)
        if self._tracker.bus.after_function:
            self._announce(func, args, kwargs, result)
        return result

    def _announce(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        tracker, thread = self._tracker, self._tracker.thread
        if tracker.watching and not (thread.busy or thread.optimizing or tracker.in_backward()):
            event = FunctionCall(_plain_name(func), func, args, kwargs, result, thread.module)
            tracker.guarded(tracker.bus.send, tracker.bus.after_function, event)

    def _open(self, label: _Label, func: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        tracker = self._tracker
        if not tracker.watching or tracker.thread.busy:
            return None
        if tracker.clock.awaits_forward:
            tracker.guarded(tracker.notice_forward, label.info, args)
        if not (tracker.watching and (tracker.bus.wants_calls or tracker.bus.wants_kernels)):
            return None
        # What a custom function computes in its backward belongs to that backward's record.
        if tracker.in_backward() and tracker.thread.call is None and not torch.is_grad_enabled():
            return None
        caller = sys._getframe(1).f_back
        return tracker.guarded_bare(self._new_call, label, func, args, kwargs, caller)

    def _new_call(
        self, label: _Label, func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType | None
    ) -> Call:
        number = self._tracker.clock.count(label.stem)
        name = f"{label.stem}.{number}.forward"
        call = self._tracker.open_call(
            "api", name, label.op, label.family, label.info, None, caller
        )
        call.func, call.args, call.kwargs, call.custom = func, args, kwargs, label.custom
        if label.family == "Distributed":
            call.collective = True
        elif label.custom and (kernel := _only_overload(func)) is not None:
            call.written = written_slots(written_arguments(kernel), args, kwargs)
        elif kwargs or label.info.in_place:
            call.written = _written(call)
        return call

    def install_custom_functions(self, undo: ExitStack) -> None:
        """This links a custom function's backward to its forward."""
        wrap_custom_functions(undo, self._apply_wrapper)

    def _apply_wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_tracing():
                return original(cls, *args, **kwargs)
            op = cls.__name__
            label = _Label(f"Autograd.{op}", op, "Autograd", op_info(op, "Autograd"), True)
            call = self._open(label, cls.apply, args, kwargs)
            if call is None:
                return original(cls, *args, **kwargs)
            invoke = announced(self._tracker, call, original)
            return self._runner.run(call, invoke, (cls, *args), kwargs, self._claim_node(call))

        return apply

    def _claim_node(self, call: Call) -> Callable[[Call], None] | None:
        """Link a custom function to its node, now or by what this returns for after the call."""
        tracker = self._tracker
        if not (tracker.bus.wants_kernels or "kernel" in tracker.kinds):
            return None
        if tracker.sites.on_backward_thread():
            return tracker.nodes.mark_later
        tracker.nodes.give(next_node_number(), call)
        return None


def wrap_custom_functions(undo: ExitStack, make: Callable[[Any], Any]) -> None:
    """Wrap `Function.apply`, which no mode sees.

    Up to torch 2.13, `Function.apply` is Python code that calls the `apply` of its base class.
    Wrapping that one also catches an alias, `f = MyFunction.apply`, made before the probe.
    """
    function = torch.autograd.function
    calls_base = isinstance(vars(function.Function)["apply"], classmethod)
    owner = function._SingleLevelFunction if calls_base else function.Function
    wrap(undo, owner, "apply", make)


def _only_overload(func: Any) -> Any:
    """A custom op's kernel, whether it was called as `ops.my.op` or as `ops.my.op.default`."""
    if isinstance(func, torch._ops.OpOverloadPacket) and len(names := func.overloads()) == 1:
        return getattr(func, names[0])
    return func if isinstance(func, torch._ops.OpOverload) else None


def _written(call: Call) -> Slots:
    """A function has no schema, so its name and keywords must tell what it changes."""
    args, kwargs, name = call.args, call.kwargs, call.info.name
    if kwargs.get("out") is not None:
        return slots("input", {"out": kwargs["out"]})
    if call.info.in_place or kwargs.get("inplace") is True:
        # The functions of nn.init pass their tensor by keyword.
        return slots("input", args[:1] or dict(list(kwargs.items())[:1]))
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return slots("input", dict(list(enumerate(args))[1:2]))
    if name == "batch_norm" and kwargs.get("training") is True:
        return slots("input", dict(list(enumerate(args))[1:3]))
    return []


def _mark_received(call: Call) -> None:
    finished = call.result is None or isinstance(call.result, int)
    if finished and call.op not in _ALWAYS_ASYNC:
        call.written = slots("input", call.args[:1])
    elif call.op != "wait_tensor":
        call._outputs = []  # The collective is asynchronous, so its results are not there yet.
