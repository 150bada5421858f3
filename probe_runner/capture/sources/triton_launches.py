"""Triton kernels that the script launches by itself, as in `kernel[grid](x, out)`.

No mode sees a launch, so each is made an API call here. Nothing tells which arguments a kernel
writes, so all its tensors count as both inputs and outputs.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from probe_runner.capture.events import Call
from probe_runner.capture.graph_recording import is_tracing, never_compile
from probe_runner.capture.import_hook import AfterImport
from probe_runner.capture.patches import wrap
from probe_runner.capture.sources.calls import CallRunner
from probe_runner.capture.sources.custom_code import announced
from probe_runner.capture.tracker import Tracker
from probe_runner.ops.info import OpInfo
from probe_runner.tensors.nested import slots

Function = Callable[..., Any]

_MODULE = "triton.runtime.jit"


class TritonSource:
    def __init__(self, tracker: Tracker, runner: CallRunner) -> None:
        self._tracker = tracker
        self._runner = runner

    def install(self, undo: ExitStack) -> None:
        def wrap_launches() -> None:
            # Compiled, interpreted and autotuned kernels all inherit this one method.
            wrap(undo, sys.modules[_MODULE].KernelInterface, "__getitem__", self._wrapper)

        hook = AfterImport(_MODULE, lambda: self._tracker.guarded(wrap_launches))
        undo.callback(hook.remove)
        hook.install()

    def _wrapper(self, original: Function) -> Function:
        tracker = self._tracker

        def with_grid(kernel: Any, grid: Any) -> Function:
            def launch(*args: Any, **kwargs: Any) -> Any:
                wanted = not is_tracing() and self._is_wanted()
                call = tracker.guarded(self._open, kernel, run, args, kwargs) if wanted else None
                if call is None:
                    return run(*args, **kwargs)
                invoke = announced(tracker, call, self._unwatched(run))
                return self._runner.run(call, invoke, args, kwargs)

            run = original(kernel, grid)
            never_compile(launch)
            return launch

        return with_grid

    def _is_wanted(self) -> bool:
        """A launch in a custom function or op, a backward or an update is a part of that."""
        tracker, thread = self._tracker, self._tracker.thread
        if not tracker.watching or thread.busy or thread.optimizing:
            return False
        if thread.call is None:
            return not tracker.in_backward()
        return thread.call.kind == "module"

    def _open(self, kernel: Any, run: Function, args: Any, kwargs: dict[str, Any]) -> Call:
        while not hasattr(kernel, "__name__"):  # An autotuner or heuristics around the kernel.
            kernel = kernel.fn
        op = kernel.__name__
        name = f"Triton.{op}.{self._tracker.clock.count(f'Triton.{op}')}.forward"
        call = self._tracker.open_call("api", name, op, "Triton", OpInfo(op))
        call.func, call.args, call.kwargs, call.custom = run, args, kwargs, True
        call._outputs = slots("output", args) + slots("output", kwargs)
        call.written = call.inputs
        return call

    def _unwatched(self, run: Function) -> Function:
        """The autotuner and the interpreter call torch, which is not the script's own work."""
        thread = self._tracker.thread

        def run_unwatched(*args: Any, **kwargs: Any) -> Any:
            thread.busy = True
            try:
                return run(*args, **kwargs)
            finally:
                thread.busy = False

        return run_unwatched
