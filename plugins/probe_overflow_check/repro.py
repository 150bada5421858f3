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

device = {device!r} if torch.accelerator.is_available() else "cpu"
saved = load_file(Path(__file__).with_name("inputs.safetensors"), device=device)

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
    words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    script = _SCRIPT.format(
        device=next((str(tensor.device) for tensor in tensors.values()), "cpu"),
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
        saved = f"saved[{slots[id(value)]!r}]"
        return _Code(f"torch.view_as_complex({saved})" if value.is_complex() else saved)
    if isinstance(value, float) and not math.isfinite(value):
        return _Code(f"float('{value}')")
    if isinstance(value, torch.device):
        return _Code("device")
    if isinstance(value, _LITERALS):
        return _Code(repr(value))
    raise _CannotSave(type(value).__name__)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return torch.view_as_real(copy) if copy.is_complex() else copy
