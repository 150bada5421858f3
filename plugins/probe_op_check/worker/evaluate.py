"""Runs an operator once, forward and backward, and keeps all that it did."""

import re
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from probe_op_check.outcome import Outcome, user_site
from probe_op_check.worker.inputs import Inputs, laid_out
from probe_op_check.worker.load import Operator
from probe_runner.observing import leaves

PARAMETER = "parameter "


@dataclass
class Result:
    """`gradients` is None if backward did not run. `error` was raised in `phase`."""

    outputs: dict[str, Any] = field(default_factory=dict)
    differentiable: list[str] = field(default_factory=list)
    gradients: dict[str, torch.Tensor] | None = None
    unreached: list[str] = field(default_factory=list)
    modified: tuple[str, str] | None = None
    is_random: bool = False
    phase: str = "forward"
    error: BaseException | None = None

    def raised_in(self, phase: str) -> bool:
        return self.error is not None and self.phase == phase


class Placer:
    """Hands tensors to an operator, and takes them back. Sharded cases have their own."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs

    def module(self, module: nn.Module) -> nn.Module:
        """Treat the weights like inputs: round them to the case's dtype, and nudge them."""
        for index, weight in enumerate(module.to(self.inputs.dtype).parameters()):
            if weight.is_floating_point():
                weight.data = self.inputs.nudge(f"{PARAMETER}{index}", weight.data)
        module = module.to(self.inputs.device)
        return module.double() if self.inputs.wide else module

    def leaf(self, name: str) -> torch.Tensor:
        return self.inputs.tensor(name)

    def argument(self, name: str, leaf: torch.Tensor) -> torch.Tensor:
        # Pass a copy. Autograd would refuse a write to the leaf, which would hide that the
        # operator modifies its input.
        return laid_out(leaf, None if self.inputs.wide else self.inputs.case.of(name, "layout"))

    def upstream(self, slot: str, output: torch.Tensor) -> torch.Tensor:
        layouts = [v for k, v in self.inputs.case.traits.items() if k.endswith(".layout")]
        layout = layouts[0] if layouts and not self.inputs.wide else None
        return laid_out(self.inputs.upstream(slot, output), layout)

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to_dense().to("cpu", copy=True)


def evaluate(
    operator: Operator,
    inputs: Inputs,
    role: str,
    slots: Collection[str] | None = None,
    placer: Callable[[Inputs], Placer] = Placer,
) -> Result:
    """`slots` are the outputs that get an upstream gradient: by default, all that can."""
    result = Result()
    try:
        _run(Invocation(operator, placer(inputs), role), slots, result)
    except (Exception, SystemExit) as error:
        result.error = error
    return result


class Invocation:
    """An operator with its arguments, ready to call."""

    def __init__(self, operator: Operator, placer: Placer, role: str) -> None:
        inputs = placer.inputs
        self.placer = placer
        self.role = role
        self.announce("forward")
        self.function = operator.prepared(inputs.case.sizes)
        if isinstance(self.function, nn.Module):
            self.function = placer.module(self.function)
        tensors = {k: placer.leaf(k) for k, v in inputs.values.items() if torch.is_tensor(v)}
        self.leaves = {name: tensors[name].requires_grad_() for name in inputs.differentiable}
        self.tensors = {name: placer.argument(name, leaf) for name, leaf in tensors.items()}
        if isinstance(self.function, nn.Module) and inputs.subject.options.backward:
            named = self.function.named_parameters()
            self.leaves |= {PARAMETER + name: x for name, x in named if x.requires_grad}
        values = inputs.values | self.tensors
        self.args = [values.pop(name) for name in inputs.subject.suite.inputs]
        self.kwargs = values

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def announce(self, phase: str) -> None:
        self.placer.inputs.subject.announce(self.role, phase)


def flatten(value: Any, slot: str = "output") -> dict[str, Any]:
    """The leaves of nested outputs by slot, with Python numbers as tensors."""
    found: dict[str, Any] = {}
    for name, leaf in leaves(value, slot):
        if isinstance(leaf, torch.Size):  # `leaves` keeps it whole, but its numbers are outputs.
            found |= flatten(tuple(leaf), name)
        elif isinstance(leaf, int | float):
            found[name] = torch.tensor(
                leaf, dtype=torch.float64 if isinstance(leaf, float) else None
            )
        else:
            found[name] = leaf
    return found


def error_text(error: BaseException | None) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def raised(error: BaseException, phase: str) -> Outcome:
    """The outcome of a candidate that raised."""
    frames = [(x.filename, x.lineno or 0) for x in traceback.extract_tb(error.__traceback__)]
    file, line = user_site(reversed(frames))
    text = error_text(error)
    # Sizes and dtypes vary from case to case while the cause stays the same.
    wording = re.sub(r"[\[(].*[\])]|\d+|(?i:b?float|half|double)", "", text)
    details = {"traceback": "".join(traceback.format_exception(error))[-4000:]}
    return Outcome("fail", "error", phase, f"raises {text}", wording, file, line, details)


def _run(call: Invocation, slots: Collection[str] | None, result: Result) -> None:
    placer = call.placer
    watched = {name: (x, placer.whole(x)) for name, x in call.tensors.items()}
    _reseed(placer.inputs)
    states = _random_states(placer.inputs.device)
    outputs = flatten(call())
    result.is_random = not all(map(torch.equal, states, _random_states(placer.inputs.device)))
    result.outputs = {k: placer.whole(v) if torch.is_tensor(v) else v for k, v in outputs.items()}
    result.differentiable = [
        k for k, v in outputs.items() if torch.is_tensor(v) and v.requires_grad
    ]
    _note_changes(watched, placer, result)
    slots = result.differentiable if slots is None else slots
    if not call.leaves or not slots:
        return
    result.phase = "backward"
    call.announce("backward")
    ends = {slot: outputs[slot] for slot in slots if slot in result.differentiable}
    upstream = {slot: placer.upstream(slot, output) for slot, output in ends.items()}
    watched |= {f"the upstream gradient of {k}": (v, placer.whole(v)) for k, v in upstream.items()}
    torch.autograd.backward(list(ends.values()), list(upstream.values()))
    result.unreached = [name for name, leaf in call.leaves.items() if leaf.grad is None]
    result.gradients = {
        name: torch.zeros(leaf.shape, dtype=leaf.dtype)
        if leaf.grad is None
        else placer.whole(leaf.grad)
        for name, leaf in call.leaves.items()
    }
    _note_changes(watched, placer, result)


def _reseed(inputs: Inputs) -> None:
    """Give every operator the same dropout masks."""
    if inputs.device.type == "cpu":  # Seeding all devices costs more than most cases do.
        torch.default_generator.manual_seed(inputs.subject.seed)
    else:
        torch.manual_seed(inputs.subject.seed)


def _random_states(device: torch.device) -> list[torch.Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def _note_changes(
    watched: Mapping[str, tuple[torch.Tensor, torch.Tensor]], placer: Placer, result: Result
) -> None:
    for name, (tensor, before) in watched.items():
        after = placer.whole(tensor)
        same = after.shape == before.shape and (
            torch.equal(after, before) or torch.allclose(after, before, 0, 0, equal_nan=True)
        )
        if not same and result.modified is None:
            result.modified = name, result.phase
