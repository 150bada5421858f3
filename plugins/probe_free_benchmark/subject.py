"""The call under check: whether it is worth checking, its precision and its kind."""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from probe_free_benchmark.options import THRESHOLDS
from probe_runner.observing import Call, Skip, begin_rerun, tensors_in
from probe_runner.plugin import OpInfo, dtype_info

_NO_ARITHMETIC = "it only makes, copies or views a tensor"
_DISCRETE = "its result is discrete or empty"


class Subject:
    """Made before the call. Raises Skip for a call that cannot lose bits, or cannot be rerun.

    inputs     the values that the call began with. Never write to them
    composite  whether it is made of several operations that the user put together
    inexact    the inputs that hold whole numbers only because they were rounded
    terms      for a reduction, how many elements go into each element of the result
    """

    def __init__(self, call: Call) -> None:
        if call.phase == "optimizer":
            raise Skip("it belongs to the optimizer, where only its rounding is followed")
        self.kind, self.info = call.kind, call.info
        self.is_module = call.kind == "module"
        self.composite = self.is_module or call.custom
        if not self.composite:
            _require_arithmetic(call)
        self.rerun = begin_rerun(call)
        self.inputs = self.rerun.inputs
        self.inexact: set[int] = set()
        self.terms = 1
        if not self.is_module:
            self._require_float_input()

    @property
    def precision(self) -> str:
        """The coarsest that the call computes in. Bits are counted in it."""
        return _coarsest(self.rerun.dtypes)

    @property
    def wider(self) -> str | None:
        """The next finer precision, if there is one."""
        return dtype_info(self.precision).wider

    def finish(self, call: Call) -> list[Tensor]:
        """Once the call has returned: the results to compare. May raise Skip."""
        return self._finish_module(call) if self.is_module else self._finish_function(call)

    def _finish_module(self, call: Call) -> list[Tensor]:
        results = self.rerun.finish(call)
        if not results or all(_only_copies(each.info) for each in self.rerun.operations):
            raise Skip("it computes no floating-point result")
        self._require_float_input()
        return results

    def _finish_function(self, call: Call) -> list[Tensor]:
        if not any(is_float(tensor) and tensor.numel() for tensor in tensors_in(call.result)):
            raise Skip(_DISCRETE)
        results = self.rerun.finish(call)
        if not self.rerun.writes and _are_views(results, self.inputs):
            raise Skip(_NO_ARITHMETIC)
        self.terms = self.inputs[0].numel() // max(results[0].numel(), 1)
        return self._main(results)

    def _require_float_input(self) -> None:
        if not any(map(is_float, self.inputs)):
            raise Skip("it has no floating-point input")

    def run(self, inputs: Sequence[Tensor], precision: str | None) -> list[Tensor]:
        """Compute the results again, inside `isolated`. With `precision`, in no coarser dtype."""
        widen = None if precision is None else partial(raised, precision=precision)
        with self.rerun.guarded(inputs):
            return self._main(self.rerun.run(inputs, widen))

    def _main(self, results: list[Tensor]) -> list[Tensor]:
        """Leave out what a kernel returns only for its backward, such as a mean that is zero."""
        return results[:1] if self.kind == "kernel" and self.info.side_results else results

    def is_symmetric(self) -> bool:
        """Whether reversing the inputs' elements only reverses the results'."""
        rerun = self.rerun
        if rerun.runs_user_code or rerun.draws or rerun.keeps_results:
            return False
        infos = [operation.info for operation in rerun.operations]
        # A module's rerun keeps the branches of its first run, and those are not reversed.
        if self.is_module and any(info.kinked or info.selects for info in infos):
            return False
        return all(
            info.pointwise or info.sums or info.multiplies or info.symmetric for info in infos
        )

    def has_residual(self) -> bool:
        """Whether it takes a prediction's distance from a target, which training drives to zero."""
        for info, shapes, needs_grad in self.rerun.operations:
            alike = len(shapes) == 2 and shapes[0] == shapes[1]
            if is_loss(info) or info.name == "sub" and alike and sum(needs_grad) == 1:
                return True
        return False

    def is_linear(self) -> bool:
        """Whether its backward is the same whatever its inputs are."""
        scales = self.info.name == "mul" and len(self.rerun.slots) == 1
        return not self.composite and (scales or self.info.linear)

    def is_portable(self) -> bool:
        """Whether it draws the same random numbers, if any, in another dtype."""
        if not self.rerun.draws:
            return True
        drops_out = "dropout" in self.info.name and self.info.drops or self.info.takes_masks
        return drops_out and all(tensor.is_cpu for tensor in self.inputs)


def is_float(tensor: Tensor) -> bool:
    """Whether its dtype is one in which lost bits are counted. The 8-bit floats are not."""
    return dtype_info(tensor.dtype).precision in THRESHOLDS


def is_loss(info: OpInfo) -> bool:
    # The backward of cross entropy subtracts the target in this kernel.
    return info.is_loss or info.name == "log_softmax_backward_data"


@cache
def raised(dtype: torch.dtype, precision: str) -> torch.dtype:
    """`dtype`, or its counterpart in `precision` if that is finer."""
    info = dtype_info(dtype)
    if info.precision not in THRESHOLDS or info.eps <= dtype_info(precision).eps:
        return dtype
    return torch.complex128 if dtype.is_complex else getattr(torch, precision)


@cache
def _coarsest(dtypes: frozenset[torch.dtype]) -> str:
    names = THRESHOLDS.keys() & {dtype_info(dtype).precision for dtype in dtypes}
    return max(names, key=lambda name: dtype_info(name).eps, default="float64")


def _require_arithmetic(call: Call) -> None:
    info = call.info
    if info.samples:
        raise Skip("it only draws random numbers")
    if _only_copies(info):
        raise Skip(_NO_ARITHMETIC)
    # A jump in the result is what these ops are for.
    if info.rounds or info.compares or call.kwargs.get("rounding_mode") is not None:
        raise Skip(_DISCRETE)
    # These lose nothing, and a near tie would move a whole gradient.
    if info.selects:
        raise Skip("it only picks among its inputs")


def _only_copies(info: OpInfo) -> bool:
    # The other ops that move values, such as `gather`, may add some up in their backward.
    if info.role == "move":
        return info.name in ("cat", "stack", "setitem")
    return info.role != "compute" and not info.samples


def _are_views(results: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    memory = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return all(tensor.untyped_storage().data_ptr() in memory for tensor in results)
