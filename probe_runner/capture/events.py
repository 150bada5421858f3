"""The events that a task subscribes to."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from probe_runner.capture.sites import Site
from probe_runner.ops.info import OpInfo
from probe_runner.tensors.nested import Slots, slots

# The bus sets this to the task whose handler is running, so that each task gets its own `memo`.
memo_owner: list[object] = [None]


class Call:
    """One call of a module, a torch API function or a kernel, or the backward of one.

    Its tensors are there only while a handler runs: keeping a Call keeps none of them alive.

    kind      `module`, `api` (custom functions, Triton launches), `kernel`, or a compiled `graph`
    name      the record name; `op` is the function's name or the module's class
    family    the first word of the name, such as `Module`, `Tensor`, `Autograd` or `Aten`
    info      what kind of op it is; nothing is known of a module or a custom function
    is_backward  whether it is named `backward`; a forward that a checkpoint repeats is not
    custom    whether the user or a library wrote it: a module, custom function or custom op
    module    the innermost module's path: "" for the outermost, None outside any
    site      the user's file, line and stack; for a backward, those of its forward
    parent    the call that this one runs in
    forward   for a backward, the call that it differentiates
    selected  whether `scope`, `include` and `exclude` let it through
    func      what is called with `args` and `kwargs`; None for a module's or API call's backward
    result    what it returned; `after_call` may replace it in a forward
    written   the arguments that it changes in place, as far as its schema or name tells
    collective  whether it communicates; results that arrive later are not among its `outputs`
    memo      the task's own, to carry something from `before_call` to later events

    A backward's inputs are the gradients of its forward's outputs, and its outputs those of the
    forward's inputs: `output.1` is the gradient of `input.1`. A module's own parameters are among
    its inputs, as `parameter.weight`, with the gradient `parameter_grad.weight`.
    """

    # Defaults on the class, because thousands of calls are made at each step.
    forward: "Call | None" = None
    selected = True
    collective = is_backward = custom = False
    _memos: dict[object, Any] | None = None
    func: Any = None
    args: Sequence[Any] = ()
    kwargs: dict[str, Any] = {}
    result: Any = None
    written: Sequence[tuple[str, torch.Tensor]] = ()
    _inputs: Slots | None = None
    _outputs: Slots | None = None

    def __init__(
        self,
        kind: str,
        name: str,
        op: str,
        family: str,
        info: OpInfo,
        phase: str,
        step: int,
        module: str | None,
        site: Site,
        parent: "Call | None",
    ) -> None:
        self.kind = kind
        self.name = name
        self.op = op
        self.family = family
        self.info = info
        self.phase = phase
        self.step = step
        self.module = module
        self.site = site
        self.parent = parent

    def __repr__(self) -> str:
        return f"<Call {self.name} at step {self.step}>"

    @property
    def memo(self) -> Any:
        return None if self._memos is None else self._memos.get(memo_owner[0])

    @memo.setter
    def memo(self, value: Any) -> None:
        if self._memos is not None:
            self._memos[memo_owner[0]] = value
        elif value is not None:
            self._memos = {memo_owner[0]: value}

    @property
    def inputs(self) -> Slots:
        if self._inputs is None:
            self._inputs = slots("input", self.args)
            if self.kwargs:
                self._inputs += slots("input", self.kwargs)
            if self.kind == "module" and self.func is not None:
                self._inputs += slots("parameter", self.func._parameters)
        return self._inputs

    @property
    def outputs(self) -> Slots:
        """The returned tensors, and then the arguments that were written and not returned."""
        if self._outputs is None:
            self._outputs = result_slots(self.result)
            if self.written and self._may_hide_a_result():
                self._outputs += self._written_only(self._outputs)
        return self._outputs

    def _may_hide_a_result(self) -> bool:
        if self.kind == "api":  # An API call that returns tensors has no other outputs.
            return self.result is None or isinstance(self.result, int)
        return len(self.written) > 1 or self.written[0][1] is not self.result

    def _written_only(self, returned: Slots) -> Slots:
        known = {id(tensor) for _, tensor in returned}
        hidden = [tensor for _, tensor in self.written if id(tensor) not in known]
        first = len(self.result) if isinstance(self.result, tuple | list) else len(returned)
        return [(f"output.{index}", tensor) for index, tensor in enumerate(hidden, first)]

    def release(self) -> None:
        self.func = self.result = self._inputs = self._outputs = None
        self.args, self.kwargs, self.written = (), {}, ()


class FunctionCall(NamedTuple):
    """A call of a torch function, without the name, site and backward that make a `Call` costly.

    Reading and setting a tensor's attribute count too: their `op` is `grad` and `grad=`, say.
    `module` is the innermost module that is running, if any.
    """

    op: str
    func: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    module: torch.nn.Module | None


class MasterCopy(NamedTuple):
    """Where a trainer keeps this rank's values of a model's parameter, for its optimizer.

    They are `numel` values of the flattened `master`, from `start`. `shape` is the whole
    parameter's, of which `shards` ranks hold a piece. `home` is the first rank of their group.
    """

    parameter: torch.Tensor
    master: torch.Tensor
    start: int
    numel: int
    shape: Sequence[int]
    shards: int = 1
    home: int | None = None

    def cut_from(self, flat: torch.Tensor) -> torch.Tensor:
        """This parameter's part of `master`, or of its gradient."""
        piece = flat.detach().reshape(-1)[self.start : self.start + self.numel]
        return piece.view(tuple(self.shape)) if self.shards == 1 else piece


@dataclass
class Update:
    """An optimizer's step. `grad_scale` is set when a fused optimizer unscales by itself.

    If it is `hideable`, `before_update` may set `hidden`, and then gets none of its calls.
    Under DeepSpeed and Megatron-LM, `copies` says which parameters its tensors stand for.
    """

    optimizer: torch.optim.Optimizer
    step: int
    skipped: bool = False
    grad_scale: torch.Tensor | None = None
    hideable: bool = False
    hidden: bool = False
    copies: Sequence[MasterCopy] = ()

    def parameters(self) -> Iterator[torch.Tensor]:
        for group in self.optimizer.param_groups:
            yield from group["params"]


@dataclass
class Handlers:
    """The keywords of `Session.subscribe`. Handlers run only in the chosen `steps` and `ranks`.

    before_call, after_call      the selected records of the job's `level`, in all phases;
                                 `after_call` is left out for a call that raises or has no outputs
    before_unselected,           the same for the records that the filters leave out, for a task
    after_unselected             that needs the forward of a selected backward
    before_kernel, after_kernel  every ATen kernel, whatever the level and the filters
    after_module                 every module's forward, whatever the level and the filters
    after_function               every torch function outside backward passes and updates,
                                 whatever the level and the filters
    before_custom, after_custom  around code whose own kernels may write unseen: a custom autograd
                                 function, its backward, or a graph that stays compiled
    before_backward              with the tensors that it starts from
    after_backward
    before_update, after_update  around an optimizer's step, a skipped one too;
                                 at `before_update` the gradients are about to be applied
    step_end                     with the step's number; again if a second optimizer reopens the
                                 step, and for the last, unfinished step
    views                        if False, the kernel handlers skip kernels that only make a view
    """

    before_call: Callable[[Call], None] | None = None
    after_call: Callable[[Call], None] | None = None
    before_unselected: Callable[[Call], None] | None = None
    after_unselected: Callable[[Call], None] | None = None
    before_kernel: Callable[[Call], None] | None = None
    after_kernel: Callable[[Call], None] | None = None
    after_module: Callable[[Call], None] | None = None
    after_function: Callable[[FunctionCall], None] | None = None
    before_backward: Callable[[list[torch.Tensor]], None] | None = None
    after_backward: Callable[[], None] | None = None
    before_update: Callable[[Update], None] | None = None
    after_update: Callable[[Update], None] | None = None
    step_end: Callable[[int], None] | None = None
    views: bool = True
    before_custom: Callable[[Call], None] | None = None
    after_custom: Callable[[Call], None] | None = None


def weights_of(optimizer: torch.optim.Optimizer | None) -> list[torch.Tensor]:
    """The tensors that it updates. A wrapper may have no groups yet."""
    return [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]


def result_slots(result: Any) -> Slots:
    if isinstance(result, torch.Tensor):
        return [("output.0", result)]
    return slots("output", result)


def written_slots(places: Sequence[tuple[int, str]], args: Any, kwargs: Mapping[str, Any]) -> Slots:
    """The tensors at the positions or names that an operator's schema says it writes to."""
    if places == ((0, "self"),) and args and isinstance(args[0], torch.Tensor):
        return [("input.0", args[0])]
    values = {
        index if index < len(args) else name: args[index] if index < len(args) else kwargs.get(name)
        for index, name in places
    }
    return slots("input", values)


def wait_for_copy(call: Call) -> None:
    """A `non_blocking` copy to the host returns before its values have arrived."""
    info, result = call.info, call.result
    if info.role not in ("copy", "fill") or not isinstance(result, torch.Tensor):
        return
    flags = (call.kwargs.get("non_blocking"), *call.args[2:])
    if result.is_cpu and any(flag is True for flag in flags):
        for device in {tensor.device for _, tensor in call.inputs if not tensor.is_cpu}:
            if device.type != "meta":
                torch.accelerator.current_stream(device).synchronize()
