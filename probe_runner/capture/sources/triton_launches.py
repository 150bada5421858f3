"""Triton kernels that the script launches by itself, as in `kernel[grid](x, out)`.

No mode sees a launch, so each is made a call here. Nothing tells which arguments a kernel writes,
so all its tensors count as both inputs and outputs.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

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
        def with_grid(kernel: Any, grid: Any) -> Function:
            run = original(kernel, grid)

            def launch(*args: Any, **kwargs: Any) -> Any:
                if is_tracing() or self._tracker.thread.busy or not self._tracker.watching:
                    return run(*args, **kwargs)
                return self._launch(kernel, run, args, kwargs)

            never_compile(launch)
            return launch

        return with_grid

    def _launch(self, kernel: Any, run: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        tracker = self._tracker
        # The autotuner and the interpreter call torch, which is not the script's own work.
        invoke = partial(tracker.quietly, run)
        is_own_call = not self._is_inside_a_call()
        call = tracker.guarded(self._open, kernel, run, args, kwargs) if is_own_call else None
        if call is None:
            return invoke(*args, **kwargs)
        return self._runner.run(call, announced(tracker, call, invoke), args, kwargs)

    def _is_inside_a_call(self) -> bool:
        """A launch in a custom function or op, a backward or an update is a part of that."""
        thread = self._tracker.thread
        # Function modes are off inside a watched kernel, and while `summarize` reads a tensor.
        if thread.optimizing or torch._C._is_torch_function_all_disabled():
            return True
        return self._tracker.in_backward() if thread.call is None else thread.call.kind != "module"

    def _open(self, kernel: Any, run: Function, args: Any, kwargs: dict[str, Any]) -> Call:
        while not hasattr(kernel, "__name__"):  # An autotuner or heuristics around the kernel.
            kernel = kernel.fn
        op = kernel.__name__
        name = f"Triton.{op}.{self._tracker.clock.count(f'Triton.{op}')}.forward"
        kind = "kernel" if "kernel" in self._tracker.kinds else "api"
        call = self._tracker.open_call(kind, name, op, "Triton", OpInfo(op))
        call.func, call.args, call.kwargs, call.custom = run, args, kwargs, True
        call._outputs = slots("output", args) + slots("output", kwargs)
        call.written = call.inputs
        return call
