"""What a kernel call was given, which of its values were bad, and which op is blamed for it."""

import math
from enum import IntFlag
from typing import NamedTuple

import torch

from probe_runner.observing import Call, Session, leaves, readable
from probe_runner.plugin import parse_slot


class Bad(IntFlag):
    """The non-finite values in a tensor. If it holds a NaN, its infinities are not looked for."""

    NONE = 0
    NAN = 1
    POSITIVE = 2
    NEGATIVE = 4

    def __str__(self) -> str:
        return "NaN" if Bad.NAN in self else {2: "+Inf", 4: "-Inf"}.get(self.value, "Inf")


class Operand(NamedTuple):
    """`values` is the `readable` form of `tensor`. If `overwritten`, `bad` is from before that."""

    slot: str
    tensor: torch.Tensor
    values: torch.Tensor
    bad: Bad
    overwritten: bool = False


class Before(NamedTuple):
    """What an argument held before the kernel overwrote it. `call.memo` has one for each slot."""

    norm: float = 0.0
    bad: Bad = Bad.NONE


def can_be_bad(tensor: torch.Tensor) -> bool:
    dtype = tensor.dtype
    return dtype.is_floating_point or dtype.is_complex


def covers_storage(values: torch.Tensor) -> bool:
    return values.numel() * values.element_size() >= values.untyped_storage().nbytes()


def whole_storage(values: torch.Tensor) -> torch.Tensor:
    size = values.untyped_storage().nbytes() // values.element_size()
    return values.as_strided((size,), (1,), 0)


def badness(session: Session, values: torch.Tensor) -> Bad:
    if not can_be_bad(values):
        return Bad.NONE
    low, high = session.readings.extremes(values)
    if math.isnan(low) or math.isnan(high):
        return Bad.NAN
    return Bad((high == math.inf) * Bad.POSITIVE + (low == -math.inf) * Bad.NEGATIVE)


def input_badness(session: Session, call: Call, slot: str, values: torch.Tensor) -> Bad:
    """What an input held when the kernel began."""
    return call.memo[slot].bad if call.memo and slot in call.memo else badness(session, values)


def inputs_of(session: Session, call: Call, output: Operand) -> list[Operand]:
    """The inputs that can have affected one output."""
    written = {id(tensor): slot for slot, tensor in call.written}
    output_slot = written.get(id(output.tensor), output.slot)
    operands = []
    for slot, tensor in call.inputs:
        values = readable(tensor)
        if values is None or call.info.per_item and _is_another_item(slot, output_slot):
            continue
        # Look it up by tensor and not by slot, since `x.mul_(x)` overwrites both its arguments.
        lost = written.get(id(tensor))
        bad = input_badness(session, call, lost or slot, values)
        operands.append(Operand(slot, tensor, values, bad, lost is not None))
    return operands


def _is_another_item(slot: str, output_slot: str) -> bool:
    """Whether an input is in a list of a foreach kernel, at another index than the output."""
    _, *indices = parse_slot(slot).key.split(".")
    return bool(indices) and indices[-1] != parse_slot(output_slot).key.split(".")[-1]


def scalars_of(call: Call) -> list[float]:
    values = (value for _, value in leaves((call.args, call.kwargs)))
    return [each for each in values if isinstance(each, int | float) and not isinstance(each, bool)]


def reads_before_writing(call: Call, slot: str) -> bool:
    """Whether the old values of a written argument go into the result. Those of `out=` do not."""
    return call.info.role in ("compute", "move") and parse_slot(slot).position is not None


def computes(call: Call) -> bool:
    # `dropout` is a kernel of its own only in inference mode, where it passes its input on.
    return call.info.role == "compute" and call.op != "dropout"


def enclosing_custom(call: Call) -> Call | None:
    """The custom function or compiled graph that made the call, with no module in between."""
    parent = call.parent
    while parent is not None and parent.kind != "module":
        if parent.family in ("Autograd", "Compiled"):
            return parent
        parent = parent.parent
    return None


def blamed_call(call: Call) -> Call:
    """A backward kernel is blamed on the call that it differentiates, unless the user wrote it."""
    forward = call.forward
    return forward if forward is not None and forward.site is call.site else call


def blamed_op(call: Call) -> str:
    """A finding's `op`: `softmax` for `_softmax`, and `batch_norm` for `native_batch_norm`.

    This is not `info.name`, which replaces synonyms and leaves a custom op's name as it is:
    users' scripts match on these values.
    """
    op = blamed_call(call).op.strip("_")
    if op == "CompiledFunction":  # torch.compile's wrapper around a graph that needs gradients.
        return "compiled"
    return op.removeprefix("foreach_").removeprefix("native_").removesuffix("_forward")
