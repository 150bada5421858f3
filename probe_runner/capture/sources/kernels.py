"""ATen kernels, through a dispatch mode."""

from typing import Any, NamedTuple

import torch

from probe_runner.capture.changed_bits import CHANGED_BITS
from probe_runner.capture.events import Call, written_slots
from probe_runner.capture.modes import DispatchMode
from probe_runner.capture.sources.backward import ENGINE_CODE
from probe_runner.capture.tracker import Tracker
from probe_runner.ops.info import OpInfo
from probe_runner.ops.schemas import is_custom, kernel_info, written_arguments

_current_node = torch._C._current_autograd_node
_dispatch_mode = torch._C._get_dispatch_mode
_other_modes = torch._C._len_torch_dispatch_stack
_no_torch_function = torch._C.DisableTorchFunction
_DETACH = torch.ops.aten.detach.default
_FAKE = torch._C._TorchDispatchModeKey.FAKE


class _Kernel(NamedTuple):
    op: str
    stem: str
    backward_key: str  # Backward kernels are counted apart from forward ones.
    written: tuple[tuple[int, str], ...]
    collective: bool
    custom: bool
    info: OpInfo
    is_view: bool


def _describe(func: Any) -> _Kernel | None:
    if func.namespace in ("profiler", "prim"):
        return None
    op = func.__name__.partition(".")[0]
    info, written = kernel_info(func), written_arguments(func)
    collective = "c10d" in func.namespace or func.namespace == "_dtensor"
    is_view = info.role == "view" and not written
    stem = f"Aten.{op}"
    return _Kernel(
        op, stem, f"{stem}.backward", written, collective, is_custom(func), info, is_view
    )


class KernelSource(DispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker = tracker
        # Keyed by id, because hashing an operator is slow and operators are never freed.
        self._kernels: dict[int, _Kernel | None] = {}
        self._named_by_kernel = "kernel" in tracker.kinds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tracker, kwargs = self._tracker, kwargs or {}
        # Without this, a function mode would take the kernel for one more call of the user's.
        with _no_torch_function():
            if not tracker.watching or tracker.thread.busy:
                return func(*args, **kwargs)
            # Autograd detaches each tensor that it saves, and most tasks want no such event.
            if func is _DETACH and not (types or self._wants_views()):
                return func(*args)
            if types and any(kind.__name__ in _DISTRIBUTED_TYPES for kind in types):
                # The subclass then runs local kernels and collectives, and we see those.
                return NotImplemented
            call = tracker.guarded_bare(self._begin, func, args, kwargs)
            if call is None:
                return func(*args, **kwargs)
            try:
                call.result = func(*args, **kwargs)
                tracker.guarded_bare(self._end, call)
                return call.result
            finally:
                call.release()

    def _wants_views(self) -> bool:
        bus = self._tracker.bus
        return bool(bus.before_view or bus.after_view or self._named_by_kernel and bus.wants_calls)

    def _begin(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        tracker = self._tracker
        try:
            kernel = self._kernels[id(func)]
        except KeyError:
            kernel = self._kernels[id(func)] = _describe(func)
        if kernel is None or _other_modes() and _dispatch_mode(_FAKE) is not None:
            return None
        if tracker.clock.awaits_forward:
            tracker.notice_forward(kernel.info, args)
            if not tracker.watching:
                return None
        bus = tracker.bus
        recorded = self._named_by_kernel and bus.wants_calls
        is_elsewhere = tracker.sites.on_backward_thread()
        if is_elsewhere:
            tracker.nodes.mark()
        elif kernel.is_view and not (recorded or bus.before_view or bus.after_view):
            if torch.is_grad_enabled() and args[0].requires_grad and kernel.op != "detach":
                view = self._open(kernel)
                view.args = args
                tracker.nodes.claim(view)
                view.release()
            return None
        call = self._open(kernel)
        call.func, call.args, call.kwargs, call.collective = func, args, kwargs, kernel.collective
        if kernel.written:
            call.written = written_slots(kernel.written, args, kwargs)
        if kernel.op in CHANGED_BITS and (change := CHANGED_BITS[kernel.op]).applies(args):
            tracker.owner.note(f"Watching kernels can change the last bits of {change.what}.")
        if not is_elsewhere:
            tracker.nodes.claim(call)
        tracker.select(call, call if self._named_by_kernel else call.parent)
        if listeners := bus.before_view if kernel.is_view else bus.before_kernel:
            bus.send(listeners, call)
        if recorded:
            bus.before_record(call)
        return call

    def _end(self, call: Call) -> None:
        bus = self._tracker.bus
        if call.collective and call.op != "wait_tensor":
            call._outputs = []  # The collective is asynchronous, so its results are not there yet.
        is_view = call.info.role == "view" and not call.written
        listeners = bus.after_view if is_view else bus.after_kernel
        for subscriber, _ in listeners:
            subscriber.observed += call.selected
        bus.send(listeners, call)
        if self._named_by_kernel and bus.wants_calls:
            bus.after_record(call)
        if call.is_backward and self._tracker.sites.on_backward_thread():
            self._tracker.nodes.mark_later(call)

    def _open(self, kernel: _Kernel) -> Call:
        tracker = self._tracker
        parent, forward = tracker.thread.call, None
        if parent is not None and parent.kind == "api" and parent.family != "Autograd":
            phase, site = parent.phase, parent.site
        elif (phase := tracker.phase()) == "backward" and parent is None:
            forward, parent = self._differentiated()
            # Inside a hook or a custom backward, name that code's line. Otherwise, the forward's.
            sites = tracker.sites
            site = sites.inside(ENGINE_CODE) or forward.site if forward else sites.here()
        else:
            site = tracker.sites.here(parent.site if parent else None)
        if phase == "backward":
            name = f"{kernel.stem}.{tracker.clock.count(kernel.backward_key)}.backward"
        else:
            name = f"{kernel.stem}.{tracker.clock.count(kernel.stem)}.forward"
        module = parent.module if parent else None
        step = tracker.clock.step
        call = Call(
            "kernel", name, kernel.op, "Aten", kernel.info, phase, step, module, site, parent
        )
        call.forward, call.is_backward, call.custom = forward, phase == "backward", kernel.custom
        return call

    def _differentiated(self) -> tuple[Call | None, Call | None]:
        """The forward call behind the running node, and the backward call that the node is in."""
        node = _current_node()
        forward = None if node is None else self._tracker.nodes.owner(node)
        # A node made during a backward (create_graph=True) goes back to the first forward.
        while forward is not None and forward.forward is not None:
            forward = forward.forward
        enclosing = forward.parent if forward and forward.kind == "kernel" else forward
        return forward, enclosing and self._tracker.backward_of(enclosing)


_DISTRIBUTED_TYPES = ("DTensor", "AsyncCollectiveTensor")
