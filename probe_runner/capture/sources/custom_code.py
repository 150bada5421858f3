"""The start and end of code that can compute without calling any kernel of torch's.

Triton and C++ kernels write through an address, which no mode sees. They usually run inside a
custom autograd function, its backward, or a graph that torch.compile made.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from probe_runner.capture.events import Call
from probe_runner.capture.graph_recording import is_tracing
from probe_runner.capture.import_hook import AfterImport
from probe_runner.capture.patches import wrap
from probe_runner.capture.sources.calls import CallRunner
from probe_runner.capture.tracker import Tracker
from probe_runner.ops.info import OpInfo

Function = Callable[..., Any]

# A compiled graph outlives the probe under which it was made, so it looks up the present one here.
_sources: list["CustomCodeSource"] = []


def announced(tracker: Tracker, call: Call, invoke: Function) -> Function:
    """`invoke`, between the events `before_custom` and `after_custom` of this call."""
    bus = tracker.bus

    def run(*args: Any, **kwargs: Any) -> Any:
        tracker.guarded(bus.send, bus.before_custom, call)
        call.result = invoke(*args, **kwargs)
        if tracker.watching:
            tracker.guarded(bus.send, bus.after_custom, call)
        return call.result

    return run if bus.before_custom or bus.after_custom else invoke


class CustomCodeSource:
    """Backwards and compiled graphs. `functions.py` announces a custom function's forward."""

    def __init__(self, tracker: Tracker, runner: CallRunner) -> None:
        self._tracker = tracker
        self._runner = runner

    def install(self, undo: ExitStack) -> None:
        node = torch.autograd.function.BackwardCFunction
        for name in {"apply", "apply_boxed"} & vars(node).keys():
            wrap(undo, node, name, self._backward_wrapper)

        def wrap_graphs() -> None:
            graph = sys.modules["torch._dynamo.output_graph"].OutputGraph
            wrap(undo, graph, "install_global_unsafe", _graph_installer)

        if self._tracker.settings.compile == "keep":
            _sources.append(self)
            undo.callback(_sources.remove, self)
            hook = AfterImport("torch._dynamo", lambda: self._tracker.guarded(wrap_graphs))
            undo.callback(hook.remove)
            hook.install()

    def _is_wanted(self) -> bool:
        tracker = self._tracker
        wanted = tracker.watching and bool(tracker.bus.before_custom or tracker.bus.after_custom)
        return wanted and not (tracker.thread.busy or is_tracing())

    def _backward_wrapper(self, original: Function) -> Function:
        tracker = self._tracker

        def apply(node: Any, *gradients: Any) -> Any:
            forward = not is_tracing() and self._is_wanted() and tracker.nodes.owner(node)
            if not forward or forward.family != "Autograd":
                return original(node, *gradients)
            call = tracker.backward_of(forward)
            call.args, call.selected = gradients, forward.selected
            try:
                return announced(tracker, call, original)(node, *gradients)
            finally:
                call.release()

        return apply

    def run_graph(self, graph: Function, args: tuple[Any, ...]) -> Any:
        tracker = self._tracker
        call = tracker.guarded(self._open_graph, args) if self._is_wanted() else None
        if call is None:
            return graph(*args)
        return self._runner.run(call, announced(tracker, call, graph), args, {})

    def _open_graph(self, args: tuple[Any, ...]) -> Call:
        name = f"Compiled.graph.{self._tracker.clock.count('Compiled')}.forward"
        call = self._tracker.open_call("graph", name, "compiled", "Compiled", OpInfo("compiled"))
        call.args, call.custom = args, True
        return call


def _graph_installer(original: Function) -> Function:
    """Dynamo puts each compiled graph among the globals of the code that calls it."""

    def install_global(output_graph: Any, name: str, value: Any) -> None:
        def run_graph(*args: Any) -> Any:
            return _sources[-1].run_graph(value, args) if _sources else value(*args)

        is_graph = name.startswith("__compiled_fn")
        original(output_graph, name, torch.compiler.disable(run_graph) if is_graph else value)

    return install_global
