"""Module calls. They are followed at every level, since they give paths and steps.

`Module._call_impl` is wrapped because a global pre-hook is not shown keyword arguments.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from probe_runner.capture.events import Call
from probe_runner.capture.graph_recording import is_tracing, never_compile
from probe_runner.capture.module_paths import class_name, unwrapped, wrapped_child
from probe_runner.capture.patches import wrap
from probe_runner.capture.sources.calls import CallRunner
from probe_runner.capture.sources.optimizers import OptimizerSource
from probe_runner.capture.tracker import Tracker
from probe_runner.ops.info import op_info

_HAVE_FAST_PATH = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class ModuleSource:
    def __init__(self, tracker: Tracker, runner: CallRunner, optimizers: OptimizerSource) -> None:
        self._tracker = tracker
        self._runner = runner
        self._optimizers = optimizers

    def install(self, undo: ExitStack) -> None:
        wrap(undo, nn.Module, "_call_impl", self._wrapper)

    def _wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        tracker, thread = self._tracker, self._tracker.thread

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_tracing() or thread.busy or not tracker.running:
                return original(module, *args, **kwargs)
            caller = thread.module
            if caller is not None and (not self._makes_calls() or wrapped_child(module)):
                return original(module, *args, **kwargs)
            call = tracker.guarded(self._open, module, caller, args, kwargs)
            try:
                thread.module = module if caller is not None else unwrapped(module)
                if call is None:
                    return original(module, *args, **kwargs)
                return self._run(call, original, (module, *args), kwargs)
            finally:
                thread.module = caller

        return call_module

    def _makes_calls(self) -> bool:
        bus = self._tracker.bus
        return self._tracker.watching and bool(
            bus.wants_calls or bus.wants_kernels or bus.after_module
        )

    def _after_module(self, call: Call) -> None:
        self._tracker.bus.send(self._tracker.bus.after_module, call)

    def _open(
        self,
        module: nn.Module,
        caller: nn.Module | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Call | None:
        tracker = self._tracker
        if getattr(module, "_is_replica", False):
            tracker.owner.note("nn.DataParallel's replicas were not observed. Use DDP to see them.")
            return None
        # A wrapper's call counts as its model's: under torch.compile, that one is never seen.
        model = unwrapped(module)
        path = tracker.paths.path(model, caller)
        if caller is None and not tracker.in_backward():
            self._model_called(model)
        if model is not module or not self._makes_calls():
            return None
        op = class_name(module)
        stem = f"Module.{path}.{op}.forward" if path else f"Module.{op}.forward"
        name = f"{stem}.{tracker.clock.count(stem)}"
        call = tracker.open_call("module", name, op, "Module", op_info(op, "Module"), path)
        call.func, call.args, call.kwargs, call.custom = module, args, kwargs, True
        return call

    def _model_called(self, module: nn.Module) -> None:
        tracker = self._tracker
        tracker.modules_called += 1
        tracker.seen += 1
        self._optimizers.model_called(module)
        # Looking for a parameter takes time, and matters only until there is an optimizer.
        is_model = tracker.clock.waits_for_optimizer and next(module.parameters(), None) is not None
        tracker.clock.model_called(id(module) if is_model else None, torch.is_grad_enabled())
        tracker.owner.model_called()
        tracker.refresh()

    def _run(self, call: Call, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        afterwards = self._after_module if self._tracker.bus.after_module else None
        module = call.func
        if self._tracker.modes.watches_functions and isinstance(module, _HAVE_FAST_PATH):
            with ExitStack() as undo:
                wrap(undo, torch.overrides, "has_torch_function", self._blind_to_our_mode)
                return self._runner.run(call, original, args, kwargs, afterwards)
        return self._runner.run(call, original, args, kwargs, afterwards)

    def _blind_to_our_mode(self, original: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """Hide our function mode from torch's attention modules.

        They give up their fused kernel if any function mode is on, which changes the results' bits.
        """

        def has_torch_function(tensors: Any) -> bool:
            with self._tracker.modes.function_mode(on=False):
                return original(tensors)

        return has_torch_function


never_compile(ModuleSource._makes_calls, wrapped_child, unwrapped, nor_its_callees=True)
