"""The calls that the tape takes as a whole, or leaves out, and that no function mode can see."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.data import dataloader

from probe_runner.capture.graph_recording import is_tracing, never_compile
from probe_runner.capture.import_hook import AfterImport
from probe_runner.capture.patches import wrap
from probe_runner.capture.sources.functions import wrap_custom_functions
from probe_runner.taping.entries import Kind
from probe_runner.taping.recorder import Recorder

Function = Callable[..., Any]

_CLIPPING = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm")


class Boundaries:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def install(self, undo: ExitStack) -> None:
        wrap(undo, nn.Module, "_call_impl", self._model)
        wrap_custom_functions(undo, functools.partial(self._method, "function"))
        wrap(undo, nn.utils.stateless, "_functional_call", self._stateless)
        wrap(undo, torch.jit.ScriptFunction, "__call__", functools.partial(self._method, "script"))
        wrap(undo, nn.Module, "zero_grad", self._clearing)
        wrap(undo, torch.optim.Optimizer, "zero_grad", self._clearing)
        for name in _CLIPPING:
            wrap(undo, nn.utils, name, self._clipping)
            # Pickle looks a function up by these two, and must find the wrapper itself.
            vars(nn.utils)[name].__module__ = nn.utils.__name__
            vars(nn.utils)[name].__qualname__ = name
        wrap(undo, torch.amp.GradScaler, "scale", self._scaling)
        wrap(undo, torch.amp.GradScaler, "unscale_", self._untaped)
        wrap(undo, torch.amp.GradScaler, "update", self._untaped)
        wrap(undo, dataloader._MultiProcessingDataLoaderIter, "_next_data", self._untaped)
        hook = AfterImport("torch._dynamo", lambda: self._install_in_dynamo(undo))
        undo.callback(hook.remove)
        hook.install()

    def _install_in_dynamo(self, undo: ExitStack) -> None:
        frames = torch._dynamo.eval_frame
        wrap(undo, frames._TorchDynamoContext, "__call__", self._compiling)
        wrap(undo, frames, "_callback_from_stance", self._entering_compiled_code)

    def _model(self, original: Function) -> Function:
        recorder = self._recorder

        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # Most calls are inside a model, and testing `inside` first saves them two calls.
            if recorder.inside or is_tracing() or not recorder.is_taping():
                return original(module, *args, **kwargs)
            invoke = functools.partial(original, module)
            return recorder.whole("model", module, invoke, args, kwargs)

        return call_module

    def _stateless(self, original: Function) -> Function:
        recorder = self._recorder

        def call_module(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not recorder.is_taping():
                return original(*args, **kwargs)
            return recorder.whole("stateless", original, original, args, kwargs)

        return call_module

    def _method(self, kind: Kind, original: Function) -> Function:
        """Tapes the method's owner: a custom function's class, or a TorchScript function."""
        recorder = self._recorder

        def call(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not recorder.is_taping():
                return original(owner, *args, **kwargs)
            return recorder.whole(kind, owner, functools.partial(original, owner), args, kwargs)

        return call

    def _clearing(self, original: Function) -> Function:
        recorder = self._recorder

        def zero_grad(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not recorder.is_taping():
                return original(*args, **kwargs)
            if recorder.tape.has_backward:
                return recorder.whole("chore", original, original, args, kwargs)
            return recorder.untaped(original, args, kwargs)  # A replay starts with no gradients.

        return zero_grad

    def _clipping(self, original: Function) -> Function:
        recorder = self._recorder

        def clip(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not recorder.is_taping():
                return original(*args, **kwargs)
            args, kwargs = tuple(map(_listed, args)), {k: _listed(v) for k, v in kwargs.items()}
            result = recorder.whole("chore", original, original, args, kwargs)
            if original.__name__ == "clip_grad_norm_":
                recorder.notify(recorder.listener.clipped, result)
            elif original.__name__.endswith("with_norm_"):
                norm = kwargs["total_norm"] if "total_norm" in kwargs else args[2]
                recorder.notify(recorder.listener.clipped, norm)
            return result

        return clip

    def _scaling(self, original: Function) -> Function:
        def scale(scaler: Any, outputs: Any) -> Any:
            scaled = original(scaler, outputs)
            if not is_tracing() and scaler._enabled:
                self._recorder.scaled_by(scaler._scale)
            return scaled

        return scale

    def _untaped(self, original: Function) -> Function:
        recorder = self._recorder

        def untaped(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not recorder.is_taping():
                return original(*args, **kwargs)
            return recorder.untaped(original, args, kwargs)

        return untaped

    def _compiling(self, original: Function) -> Function:
        recorder = self._recorder

        def decorate(context: Any, function: Any) -> Any:
            compiled = original(context, function)
            # Dynamo compiles small functions of its own while it works, and has no callback to
            # run code with compilation switched off.
            if recorder.inside or not context.callback or isinstance(compiled, nn.Module | type):
                return compiled
            return self._taped(compiled)

        return decorate

    def _taped(self, compiled: Function) -> Function:
        recorder = self._recorder

        @functools.wraps(compiled)
        def call_compiled(*args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not recorder.is_taping():
                return compiled(*args, **kwargs)
            return recorder.compiled(compiled, args, kwargs)

        never_compile(call_compiled)
        # By this, dynamo knows that the attributes which `wraps` copied are meant for the wrapper.
        call_compiled._torchdynamo_wrapper_id = id(call_compiled)  # type: ignore[attr-defined]
        return call_compiled

    def _entering_compiled_code(self, original: Function) -> Function:
        def choose_callback(callback: Any) -> Any:
            if callback:
                self._recorder.enters_compiled_code()
            return original(callback)

        return choose_callback


def _listed(value: Any) -> Any:
    """A generator can be read only once. torch warns of an empty one, so that stays as it is."""
    return list(value) or value if isinstance(value, Iterator) else value
