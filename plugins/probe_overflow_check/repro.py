"""Saves an origin's inputs, with a script that shows the bad value without the model."""

import math
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from probe_overflow_check.operands import reads_before_writing
from probe_runner.observing import Call, map_leaves, readable

# The repr of a value of these types is Python code that makes it again.
_LITERALS = (
    int, float, complex, str, type(None), torch.Size, torch.dtype, torch.layout, torch.memory_format
)  # fmt: skip

_SCRIPT = '''\
"""Runs the kernel that made a non-finite value again, on its saved inputs."""

from pathlib import Path

import torch
from safetensors.torch import load_file

accelerator = torch.accelerator.current_accelerator(check_available=True)
saved = load_file(Path(__file__).with_name("inputs.safetensors"))


def device(kind):
    return accelerator if accelerator and kind != "cpu" else "cpu"


def tensor(slot, kind, strides):
    """A saved input, laid out as it was in the run: a kernel may be chosen by its strides."""
    values = saved[slot].to(device(kind))
    size = 1 + sum((length - 1) * stride for length, stride in zip(values.shape, strides))
    if values.numel() == 0 or values.stride() == strides:
        return values
    memory = values.new_zeros(size)
    memory[torch.arange(size).as_strided(values.shape, strides)] = values
    return memory.as_strided(values.shape, strides)


inputs = {{{inputs}
}}
result = {expression}

outputs = result if isinstance(result, (tuple, list)) else [result]
for index, output in enumerate([*outputs{written}]):
    if isinstance(output, torch.Tensor) and not output.isfinite().all():
        nan, inf = output.isnan().sum().item(), output.isinf().sum().item()
        print(f"output.{{index}} of {op}: {{nan}} NaN and {{inf}} Inf in {{output.numel()}} values")
        break
else:
    raise SystemExit("Every output is finite here. Try the device and torch version of the run.")
'''


@dataclass
class Reproducer:
    """A script and copies of the inputs that it loads, or the reason why there are none."""

    script: str = ""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    why_missing: str | None = None

    def write(self, folder: Path) -> Path:
        folder.mkdir(exist_ok=True)
        tensors = {slot: tensor.cpu() for slot, tensor in self.tensors.items()}
        (folder / "inputs.safetensors").write_bytes(save(tensors))
        (folder / "repro.py").write_text(self.script, encoding="utf-8")
        return folder / "repro.py"


class Reproducers:
    """Holds the inputs of the births of this step and the last, as far as the budget allows."""

    def __init__(self, budget_mb: float) -> None:
        self._budget = budget_mb * 2**20
        self._held: deque[tuple[int, int, Reproducer]] = deque()  # With its step and size.
        self._held_bytes = 0

    def make(self, call: Call) -> Reproducer:
        """A reproducer of a kernel that has just run."""
        size = sum(tensor.numel() * tensor.element_size() for _, tensor in call.inputs)
        if size > self._budget:
            return Reproducer(why_missing="its inputs are larger than task.repro_budget_mb")
        self._make_room(size, call.step)
        reproducer = _reproducer(call)
        if not reproducer.why_missing:
            self._held.append((call.step, size, reproducer))
            self._held_bytes += size
        return reproducer

    def _make_room(self, size: int, step: int) -> None:
        held = self._held
        while held and (self._held_bytes + size > self._budget or held[0][0] < step - 1):
            _, freed, reproducer = held.popleft()
            self._held_bytes -= freed
            reproducer.tensors, reproducer.why_missing = {}, "its inputs were no longer held"


class _CannotSave(Exception):
    pass


class _Code(str):
    """Python code, which stays unquoted in the repr of a list that holds it."""

    def __repr__(self) -> str:
        return str(self)


def _reproducer(call: Call) -> Reproducer:
    if call.func.namespace != "aten":
        return Reproducer(why_missing="the kernel is not one of torch's own")
    if any(reads_before_writing(call, slot) for slot, _ in call.written):
        return Reproducer(why_missing="it overwrote one of its inputs")
    slots = {id(tensor): slot for slot, tensor in reversed(call.inputs)}
    try:
        args, kwargs = map_leaves((call.args, call.kwargs), lambda leaf: _code(leaf, slots))
    except _CannotSave as error:
        return Reproducer(why_missing=f"an argument of type {error} cannot be saved")
    tensors = {slot: _copy(tensor) for slot, tensor in call.inputs if slots[id(tensor)] == slot}
    given = dict(call.inputs)
    words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    script = _SCRIPT.format(
        inputs="".join(f"\n    {slot!r}: {_loading(slot, given[slot])}," for slot in tensors),
        expression=f"torch.ops.{call.func}({', '.join(words)})",
        written="".join(f", {_code(tensor, slots)}" for _, tensor in call.written),
        op=call.op,
    )
    return Reproducer(script, tensors)


def _code(value: Any, slots: dict[int, str]) -> _Code:
    """How the script spells one argument. `slots` names the saved tensors by their id."""
    if isinstance(value, torch.Tensor):
        if readable(value) is not value:
            raise _CannotSave(f"{type(value).__name__} ({value.layout})")
        return _Code(f"inputs[{slots[id(value)]!r}]")
    if isinstance(value, float) and not math.isfinite(value):
        return _Code(f"float('{value}')")
    if isinstance(value, torch.device):
        return _Code(f"device({value.type!r})")
    if isinstance(value, _LITERALS):
        return _Code(repr(value))
    raise _CannotSave(type(value).__name__)


def _loading(slot: str, tensor: torch.Tensor) -> str:
    """A complex tensor is saved as pairs of real numbers."""
    strides = tensor.stride()
    strides = (*(2 * each for each in strides), 1) if tensor.is_complex() else strides
    code = f"tensor({slot!r}, {tensor.device.type!r}, {strides})"
    return f"torch.view_as_complex({code})" if tensor.is_complex() else code


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return torch.view_as_real(copy) if copy.is_complex() else copy
