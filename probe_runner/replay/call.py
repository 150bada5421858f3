"""A call that can be made again on other inputs."""

import contextlib
import enum
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from probe_runner.capture.events import Call
from probe_runner.ops.info import OpInfo
from probe_runner.replay.isolation import Guard
from probe_runner.replay.rng import RandomState, generators_among
from probe_runner.tensors.access import readable, write_count
from probe_runner.tensors.nested import map_leaves, tensors_in

DtypeChange = Callable[[torch.dtype], torch.dtype]

# Their custom functions count their own calls, or gather and release weights.
_HOOK_OWNERS = ("torch.", "deepspeed.", "megatron.")
# Any other argument may be a callback or hold state, which a second call would disturb.
_STATELESS = (
    type(None), type(...), numbers.Number, str, slice, range, enum.Enum, np.generic, np.ndarray,
    torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator,
)  # fmt: skip


class Skip(Exception):
    """A call cannot be rerun, or is not worth it. The message is the reason, fit for a report."""


class Operation(NamedTuple):
    """One op of a rerun, with the shape of each tensor operand and whether it requires grad."""

    info: OpInfo
    shapes: list[torch.Size]
    needs_grad: list[bool]


class Rerun(ABC):
    """A call, kept so that it can be made again. Inputs and results go by their place in a list.

    inputs          detached, with the values that the call began with. Never write to them
    originals       the user's own input tensors, until `release`
    needs_grad      for each input, whether it required grad
    slots           the place in `inputs` of each of the call's slots; empty for a module
    operations      what it runs: the call itself, or a module's kernels
    autocast        the autocast state of the call, as `isolated` takes it
    dtypes          of its inputs and results, and of the values in between that were seen
    runs_user_code  whether `run` calls a custom function or operator
    draws           whether `run` draws random numbers; a module's keeps those that it drew
    keeps_results   whether `run` reuses a module's masks, indices or random numbers
    writes          whether it may change its inputs
    sparse_grad     whether it gives an input a sparse gradient
    hides_backward  whether a module computed under no_grad, as a custom autograd function does
    """

    runs_user_code = draws = keeps_results = writes = sparse_grad = hides_backward = False

    def __init__(self) -> None:
        self.inputs: list[Tensor] = []
        self.originals: list[Tensor] = []
        self.needs_grad: list[bool] = []
        self.slots: dict[str, int] = {}
        self.operations: list[Operation] = []
        self.autocast: dict[str, torch.dtype | None] = {}
        self.dtypes: frozenset[torch.dtype] = frozenset()
        self._write_counts: list[int | None] = []

    def before_kernel(self, kernel: Call, copies: dict[int, Tensor]) -> None:  # noqa: B027
        """A module's rerun must be given each kernel that runs inside the module.

        `copies` is a new dict for each event. Nested modules share their copies of tensors in it.
        """

    def after_kernel(self, kernel: Call, copies: dict[int, Tensor]) -> None:  # noqa: B027
        """As `before_kernel`, once the kernel has returned."""

    @abstractmethod
    def finish(self, call: Call) -> list[Tensor]:
        """Once the call has returned: the results that `run` computes again. May raise Skip."""

    @abstractmethod
    def run(self, inputs: Sequence[Tensor], widen: DtypeChange | None = None) -> list[Tensor]:
        """Compute again, inside `isolated` and `guarded`. It may write to these `inputs`.

        `widen` replaces each dtype that the call asks for by name, as in `x.to(torch.half)`.
        """

    def guarded(self, own: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        """The context for `run` and for its backward, which may write only to `own`."""
        return contextlib.nullcontext()

    def restore_inputs(self, stand_in: Callable[[int], Tensor] | None) -> None:  # noqa: B027
        """Replace the inputs that the user's code has overwritten or freed since the call."""

    def was_overwritten(self, number: int) -> bool:
        return write_count(self.originals[number]) != self._write_counts[number]

    def release(self) -> None:
        """Let go of the user's graph, which would otherwise keep itself alive through the Call."""
        self.originals = []

    def _add_input(self, original: Tensor, value: Tensor) -> None:
        self.originals.append(original)
        self.inputs.append(value)
        self._write_counts.append(write_count(original))
        self.needs_grad.append(original.requires_grad and is_continuous(original))
        if torch.amp.is_autocast_available(original.device.type):
            self.autocast[original.device.type] = None


class FunctionRerun(Rerun):
    """An API call, a custom autograd function or a kernel: its function is called again."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        if call.family == "Autograd" and call.func.__self__.__module__.startswith(_HOOK_OWNERS):
            raise Skip("it is a hook of torch's or the trainer's, and may communicate")
        if call.family == "Triton":
            raise Skip("it launches a Triton kernel, which a copy's other strides would mislead")
        self.runs_user_code = call.custom
        self.writes = call.custom or bool(call.written)
        self.sparse_grad = bool(call.kwargs.get("sparse") or call.kwargs.get("sparse_grad"))
        self._func: Callable[..., Any] = call.func
        self._numbers: dict[int, int] = {}
        self._template = map_leaves((tuple(call.args), call.kwargs), self._take)
        self.slots = {slot: self._numbers[id(tensor)] for slot, tensor in call.inputs}
        shapes = [tensor.shape for tensor in self.inputs]
        self.operations = [Operation(call.info, shapes, self.needs_grad)]
        for device in self.autocast if call.kind == "api" else ():
            if torch.is_autocast_enabled(device):
                self.autocast[device] = torch.get_autocast_dtype(device)
        devices = {tensor.device for tensor in self.inputs}
        generators = generators_among((*call.args, *call.kwargs.values()))
        # Only torch's generators count for `draws`: the others give the same numbers in any dtype.
        self._torch_random = RandomState(devices, generators)
        self._random: RandomState | None = None
        if call.custom:
            self._random = RandomState(devices, generators, python_and_numpy=True)

    def _take(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            if not isinstance(value, _STATELESS):
                raise Skip("an argument is a function or an object that may hold state")
            return value
        if id(value) not in self._numbers:
            require_plain(value)
            self._numbers[id(value)] = len(self.inputs)
            self._add_input(value, value.detach().clone() if self.writes else value.detach())
        return Place(self._numbers[id(value)])

    def finish(self, call: Call) -> list[Tensor]:
        results = tensors_in(call.result)
        for tensor in results:
            require_plain(tensor)
        self.draws = self._torch_random.has_moved()
        if self.draws and self._random is None:
            self._random = self._torch_random
        self.dtypes = frozenset([tensor.dtype for tensor in (*self.inputs, *results)])
        return results

    def run(self, inputs: Sequence[Tensor], widen: DtypeChange | None = None) -> list[Tensor]:
        args, kwargs = filled(self._template, inputs, widen)
        return tensors_in(self._func(*args, **kwargs))

    @contextlib.contextmanager
    def guarded(self, own: Sequence[Tensor]) -> Iterator[None]:
        with self._random.rewound() if self._random else contextlib.nullcontext():
            if not self.runs_user_code:
                yield
                return
            guard = Guard(own)
            try:
                with guard:
                    yield
            finally:
                if guard.refusal is not None:
                    raise Skip(guard.refusal)
            self.draws |= guard.drew
            self.dtypes |= guard.dtypes

    def restore_inputs(self, stand_in: Callable[[int], Tensor] | None) -> None:
        if self.writes:  # Its inputs are copies, which the user's code cannot reach.
            return
        for number, tensor in enumerate(self.inputs):
            if write_count(tensor) != self._write_counts[number] or readable(tensor) is None:
                if stand_in is None:
                    raise Skip("its input was overwritten before the backward")
                self.inputs[number] = stand_in(number).to(tensor.device, tensor.dtype)


class Place:
    """In stored arguments, it stands for the tensor with this number."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


def filled(template: Any, tensors: Any, widen: DtypeChange | None) -> Any:
    """Stored arguments, with `tensors[number]` in each Place."""

    def fill(item: Any) -> Any:
        if type(item) is Place:
            return tensors[item.number]
        return widen(item) if widen and type(item) is torch.dtype else item

    return map_leaves(template, fill)


def is_continuous(tensor: Tensor) -> bool:
    """False for integers, and for 8-bit floats, whose values are as far apart."""
    dtype = tensor.dtype
    return dtype.is_complex or dtype.is_floating_point and dtype.itemsize > 1


def require_plain(tensor: Tensor) -> None:
    if readable(tensor) is not tensor:
        if type(tensor).__name__ in ("DTensor", "AsyncCollectiveTensor"):
            raise Skip("it may communicate: it takes a distributed tensor")
        raise Skip("it takes a sparse, nested, meta or wrapped tensor")
