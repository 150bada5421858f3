"""One recorded forward pass, which the leak experiments run again on changed inputs.

It is a list of calls: the outermost modules, and the torch functions between them. So it needs no
single model that is called, which a Lightning module's `training_step` often lacks.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from probe_runner.observing import (
    Call,
    FunctionCall,
    Site,
    Skip,
    leaves,
    map_leaves,
    readable,
    tensors_in,
)
from probe_runner.plugin import op_info
from probe_train_check.facts.marks import Marks, argument, operands, results

MAX_CALLS = 2_000

CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss"})
LOSSES = CLASS_LOSSES | {"gather", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}

_ALIASING = frozenset({"data", "grad", "detach", "requires_grad_"})
_COMPARING = frozenset({"eq", "ne", "gt", "__eq__", "__ne__", "__gt__"})


class Slot:
    """A tensor argument of a recorded call.

    It has a `source` if an earlier call made it, and a `value` if it is a module's input or came
    from outside. `is_compared` says that the model tests its values, as in `ids != pad`.
    """

    is_compared = False

    def __init__(self, source: tuple[int, int] | None, value: Tensor | None) -> None:
        self.source, self.value = source, value


@dataclass(eq=False)
class Recorded:
    """One call. `site` and `learns`, whether gradients flow through it, are for a module."""

    reference: Callable[[], Any]
    arguments: tuple[Any, Any]
    op: str = ""
    site: Site | None = None
    learns: bool = False

    @property
    def func(self) -> Any:
        """None once the script has dropped the model."""
        return self.reference()

    def inputs(self) -> list[tuple[str, Slot, Tensor]]:
        """The tensors whose values were kept, with their names such as `.0.1` or `.1.mask`."""
        slots = [(name, each) for name, each in leaves(self.arguments) if isinstance(each, Slot)]
        return [(name, each, each.value) for name, each in slots if each.value is not None]


@dataclass(eq=False)
class Loss:
    """A loss function's call. It is the recorded call with that `number`, or runs inside it.

    An unreduced loss has a `gradient`, which is zero where the script masked it afterwards.
    """

    op: str
    number: int
    shape: torch.Size
    target: Tensor
    ignored: int | None
    is_reduced: bool
    gradient: Tensor | None = None


@dataclass
class Forward:
    """`size` is the bytes that it and its reruns hold. Past `budget` it is left with a `gap`."""

    budget: float
    is_sharded: bool
    modules: Callable[[], list[tuple[str, nn.Module]]]
    calls: list[Recorded] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    embedded: list[Tensor] = field(default_factory=list)  # The token ids that models looked up.
    sites: dict[int, Site] = field(default_factory=dict)  # Where each module was called, by its id.
    autocast: dict[str, torch.dtype | None] = field(default_factory=dict)
    size: int = 0
    gap: str = ""
    _made: Marks[tuple[int, int]] = field(default_factory=Marks)
    _compared: Marks[bool] = field(default_factory=Marks)
    _gathered: Marks[bool] = field(default_factory=Marks)
    _weights: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    def models(self) -> list[Recorded]:
        """The calls of the modules that are being trained."""
        called = [each for each in self.calls if each.learns]
        return [x for x in called if any(each.requires_grad for each in x.func.parameters())]

    def leading_to(self, number: int) -> list[Recorded]:
        """This call, those that it needs, and all earlier writes: one may reach it by a view."""
        needed = {number}
        for at in range(number, -1, -1):
            call = self.calls[at]
            if at in needed or call.op == "__setitem__" or op_info(call.op, "Tensor").in_place:
                slots = [each for _, each in leaves(call.arguments) if isinstance(each, Slot)]
                needed.update([at], (each.source[0] for each in slots if each.source))
        return [self.calls[at] for at in sorted(needed)]

    def module_ran(self, call: Call, is_outermost: bool) -> None:
        self.sites.setdefault(id(call.func), call.site)
        if not is_outermost:
            return
        outputs = tensors_in(call.result)
        for device in {each.device.type for each in outputs}:
            if torch.amp.is_autocast_available(device) and not self.autocast.get(device):
                enabled = torch.is_autocast_enabled(device)
                self.autocast[device] = torch.get_autocast_dtype(device) if enabled else None
        learns = any(each.requires_grad for each in outputs)
        self._add(
            Recorded(_reference(call.func), (call.args, call.kwargs), "", call.site, learns),
            outputs,
        )

    def function_ran(self, call: FunctionCall) -> None:
        if call.module is not None and results(call):
            if self.is_sharded and call.op not in _ALIASING:
                self._keep_gathered_weights(call)
            if call.op in _COMPARING:
                self._compared[next(operands(call))] = True
            elif call.op == "embedding":
                self._note_tokens(argument(call, 0, "input"))
        is_derived = call.module is None and bool(self._made.among(call))
        if call.op in LOSSES and (is_derived or call.module is not None):
            self._note_loss(call)
        if is_derived and (outputs := results(call)):
            self._add(Recorded(_reference(call.func), (call.args, call.kwargs), call.op), outputs)

    def _add(self, call: Recorded, outputs: list[Tensor]) -> None:
        if len(self.calls) == MAX_CALLS:
            self.gap = f"the forward pass has over {MAX_CALLS:,} calls outside any model"
        if self.gap:
            return
        is_module = call.site is not None
        args, kwargs = call.arguments
        call.arguments = map_leaves((tuple(args), kwargs), lambda x: self._slot(x, is_module))
        # A rerun holds its outputs, those of the unchanged run and their difference, in float32.
        self._charge(sum(12 * each.numel() for each in outputs[:2] if is_module))
        for index, tensor in enumerate(outputs):
            self._made[tensor] = len(self.calls), index
        self.calls.append(call)

    def _slot(self, value: Any, keep_value: bool) -> Any:
        if not isinstance(value, Tensor):
            return value
        source = self._made.get(value)
        if source is not None and not keep_value:
            return Slot(source, None)
        slot = Slot(source, self._copy(value))
        slot.is_compared = bool(self._compared.get(value))
        return slot

    def _copy(self, tensor: Tensor) -> Tensor | None:
        if readable(tensor) is not tensor and not tensor.is_sparse:
            self.gap = "the model takes a distributed, nested or wrapped tensor"
        self._charge(2 * tensor.numel() * tensor.element_size() * (not tensor.is_sparse))
        return None if self.gap else tensor.detach().clone()

    def _charge(self, size: int) -> None:
        self.size += size
        if self.size > self.budget and not self.gap:
            self.gap = f"that needs more than task.experiment_budget_mb={self.budget / 2**20:g}"

    def _keep_gathered_weights(self, call: FunctionCall) -> None:
        """FSDP2 has gathered what a call computes with, so a copy needs no collective of ours."""
        for weight in operands(call):
            is_gathered = isinstance(weight, nn.Parameter) and readable(weight) is weight
            if is_gathered and not self._gathered.get(weight):
                self._gathered[weight] = True
                if (values := self._copy(weight)) is not None:
                    copy = nn.Parameter(values, weight.requires_grad)
                    slots = [
                        (id(m), name)
                        for _, m in self.modules()
                        for name, x in m._parameters.items()
                        if x is weight
                    ]
                    self._weights.update(dict.fromkeys(slots, copy))

    def weights(self, models: list[nn.Module]) -> dict[tuple[int, str], Tensor]:
        """Whole weights in place of FSDP2's shards. One that no call used is all zeros."""
        for module in (each for model in models for each in model.modules()):
            for name, shard in module._parameters.items() if self._weights else ():
                if shard is not None and (id(module), name) not in self._weights:
                    zeros = torch.zeros((), dtype=shard.dtype, device=shard.device)
                    self._weights[id(module), name] = nn.Parameter(zeros.expand(shard.shape), False)
        return self._weights

    def _note_tokens(self, ids: Tensor) -> None:
        is_grid = ids.dim() == 2 and not ids.is_floating_point() and readable(ids) is ids
        if is_grid and (copy := self._copy(ids)) is not None:
            self.embedded.append(copy)

    def _note_loss(self, call: FunctionCall) -> None:
        given = next(operands(call))
        target = argument(call, 2, "index") if call.op == "gather" else argument(call, 1, "target")
        if call.op == "gather" and (
            target.dim() < 2 or target.shape[:-1] != given.shape[:-1] or target.shape[-1] != 1
        ):
            return
        if not call.result.requires_grad or (copy := self._copy(target)) is None:
            return
        self._charge(8 * given.numel())
        ignored = call.kwargs.get("ignore_index")
        loss = Loss(call.op, len(self.calls), given.shape, copy, ignored, not call.result.dim())
        self.losses.append(loss)
        if not loss.is_reduced:
            call.result.register_hook(lambda gradient: setattr(loss, "gradient", gradient))

    def require_whole(self) -> None:
        if self.gap:
            raise Skip(self.gap)


def _reference(func: Any) -> Callable[[], Any]:
    """A model is held weakly, so that a recording never keeps its weights in memory."""
    is_model = isinstance(func, nn.Module) and next(func.parameters(), None) is not None
    return weakref.ref(func) if is_model else lambda: func
