"""Turns models into scratch copies of themselves for a block, to call them on other inputs.

The module objects stay, since closures and bound methods refer to them. All that they hold is
exchanged, and put back afterwards.
"""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.nn.parallel import DistributedDataParallel

from probe_runner.replay.call import Skip, require_plain
from probe_runner.replay.isolation import Guard, isolated
from probe_runner.replay.python_state import PythonState
from probe_runner.replay.rng import RandomState
from probe_runner.results.findings import is_installed

HALF_DTYPES = (torch.float16, torch.bfloat16)
# A larger buffer is shared like a weight, and the guard refuses a write to it.
MAX_COPIED_BYTES = 1 << 20

# Stand-ins for parameters, by the module's id and the parameter's name.
Weights = Mapping[tuple[int, str], Tensor]


class _ScratchGuard(Guard):
    """With `widen`, it makes float32 of each cast to half precision, autocast's too."""

    def __init__(self, widen: bool) -> None:
        super().__init__([])
        self._widen = widen

    def __exit__(self, *error: Any) -> None:
        # Attention counts as a random kernel, and draws nothing without dropout.
        self.drew = self._random.has_moved()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._widen and kwargs and kwargs.get("dtype") in HALF_DTYPES:
            kwargs = {**kwargs, "dtype": torch.float32}
        return super().__torch_dispatch__(func, types, args, kwargs)


def _default_device() -> contextlib.AbstractContextManager[Any]:
    """torch takes that mode off while it handles a call such as `loss.backward()`."""
    device = torch.get_default_device()
    return contextlib.nullcontext() if device.type == "cpu" else device


@contextlib.contextmanager
def scratch_models(
    models: Sequence[nn.Module],
    arguments: Any = (),
    *,
    autocast: Mapping[str, torch.dtype | None],
    widen: bool = False,
    weights: Weights | None = None,
) -> Iterator[Guard]:
    """In the block, the models are in eval mode, without gradients and without the user's hooks.

    Only tensors made in the block may be written. Weights are shared, unless `widen` makes
    float32 of half precision. Any error in the block comes out as Skip.
    """
    modules = list({id(each): each for model in models for each in model.modules()}.values())
    if any(isinstance(each, DistributedDataParallel | torch.jit.ScriptModule) for each in modules):
        raise Skip("it contains a DDP wrapper or a TorchScript module")
    if any(hasattr(weight, "ds_id") for model in models for weight in model.parameters()):
        raise Skip("DeepSpeed's ZeRO 3 has spread its weights over the ranks")
    guard = _ScratchGuard(widen)
    with contextlib.ExitStack() as stack:
        stack.callback(PythonState(models, arguments).restore)
        stack.callback(RandomState(python_and_numpy=True).restore)
        stack.enter_context(isolated(dict.fromkeys(autocast) if widen else autocast))
        _quieten(stack)
        _remove_foreign_hooks(modules)
        try:
            with guard:
                stand_in = _stand_ins(widen)
                for module in modules:
                    _make_scratch(module, stand_in, weights or {})
                # A forward may rely on a default device, which is a function mode.
                with torch._C._EnableTorchFunction(), _default_device():
                    yield guard
        except Skip:
            raise
        except Exception as error:
            first_line = str(error).partition("\n")[0][:200]
            raise Skip(guard.refusal or f"it raised {type(error).__name__}: {first_line}") from None


def _quieten(stack: contextlib.ExitStack) -> None:
    stack.enter_context(torch.no_grad())
    stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
    stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
    torch.set_autocast_cache_enabled(False)
    # In eval mode, torch's attention layers have a fused path that training never takes.
    stack.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
    for hooks in (module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks):
        stack.callback(hooks.update, hooks.copy())
        hooks.clear()


def _stand_ins(widen: bool) -> Callable[[Tensor], Tensor]:
    """A function that gives one stand-in for each tensor, so that tied weights stay tied."""
    made: dict[int, tuple[Tensor, Tensor]] = {}

    def make(tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter):
            return tensor  # A quantized weight has attributes that a copy would lose.
        is_weight = isinstance(tensor, nn.Parameter)
        if widen and tensor.dtype in HALF_DTYPES:
            values = tensor.float()
        elif not is_weight and tensor.numel() * tensor.element_size() <= MAX_COPIED_BYTES:
            values = tensor.clone()
        else:
            values = tensor.detach()
        values = nn.Parameter(values, tensor.requires_grad) if is_weight else values
        vars(values).update(vars(tensor))
        return values

    def stand_in(tensor: Tensor) -> Tensor:
        if id(tensor) not in made:
            made[id(tensor)] = tensor, make(tensor)
        return made[id(tensor)][1]

    return stand_in


def _make_scratch(
    module: nn.Module, stand_in: Callable[[Tensor], Tensor], weights: Weights
) -> None:
    attributes = vars(module)
    attributes.update(training=False, _compiled_call_impl=None)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            weight = weights.get((id(module), name), parameter)
            require_plain(weight)
            module._parameters[name] = stand_in(weight)  # type: ignore[assignment]
    for table in (module._buffers, attributes):
        for name, value in table.items():
            if isinstance(value, Tensor):
                if not value.is_sparse:
                    require_plain(value)
                table[name] = stand_in(value)


def _remove_foreign_hooks(modules: list[nn.Module]) -> None:
    """Hooks from torch.nn, or from the library that the model is from, are a part of the model.

    Any other may log, collect activations or communicate.
    """
    names = {type(each).__module__ for each in modules}
    installed = (
        x for x in names if is_installed(getattr(sys.modules.get(x), "__file__", "") or "")
    )
    libraries = {f"{name.partition('.')[0]}." for name in installed} - {"torch."}
    for module in modules:
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if not getattr(hook, "__module__", "").startswith(("torch.nn.", *libraries)):
                    del hooks[key]
