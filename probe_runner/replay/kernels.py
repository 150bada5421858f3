"""A module's call as the list of kernels that it ran.

A module is never called again: that would advance its counters and caches, and fire the user's
hooks. Rerunning its kernels runs none of its Python. It also lets a rerun keep the call's discrete
decisions (a mask, an argmax, the side of a ReLU), so that its result moves with no jumps.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from probe_runner.capture.events import Call
from probe_runner.ops.info import OpInfo
from probe_runner.replay.call import (
    DtypeChange,
    FunctionRerun,
    Operation,
    Place,
    Rerun,
    Skip,
    filled,
    is_continuous,
    require_plain,
)
from probe_runner.replay.rng import RandomState, devices_of_kernel, generators_among
from probe_runner.tensors.nested import map_leaves, tensors_in

# The position of the argument with which a kernel asks for a sparse gradient.
_SPARSE_FLAGS = {"embedding": 4, "embedding_bag": 5}


def begin_rerun(call: Call) -> Rerun:
    """Keep a call that is about to be made, so that it can be made again. May raise Skip."""
    if call.func is None:
        raise Skip("it is the backward of a module or API call")
    if call.collective:
        raise Skip("it communicates")
    return ModuleRerun() if call.kind == "module" else FunctionRerun(call)


@dataclass
class _Kernel:
    """`results` numbers the tensors that it returned, and `kept` holds those that stay fixed."""

    func: Any
    info: OpInfo
    template: Any
    with_grad: bool
    random: RandomState | None
    writes: bool
    results: list[int] = field(default_factory=list)
    kept: dict[int, Tensor] = field(default_factory=dict)


class ModuleRerun(Rerun):
    """Its inputs are copies of all that it read and did not make: parameters and buffers too."""

    def __init__(self) -> None:
        super().__init__()
        self._with_grad = torch.is_grad_enabled()
        self._kernels: list[_Kernel] = []
        self._numbers = WeakIdKeyDictionary()
        self._count = 0
        self._input_numbers: list[int] = []
        self._result_numbers: list[int] = []
        self._result_dtypes: set[torch.dtype] = set()
        self._obstacle: str | None = None
        self._branches: dict[int, list[Tensor]] = {}

    def before_kernel(self, kernel: Call, copies: dict[int, Tensor]) -> None:
        if self._obstacle is None:
            try:
                self._add_kernel(kernel, copies)
            except Skip as skip:
                self._obstacle = str(skip)

    def _add_kernel(self, kernel: Call, copies: dict[int, Tensor]) -> None:
        if kernel.collective or _may_hide_a_collective(kernel):
            raise Skip("it communicates")
        if not hasattr(kernel.func, "tags"):
            raise Skip("it runs a higher-order operator")
        arguments = (kernel.args, kernel.kwargs)
        template = map_leaves(arguments, lambda value: self._place(value, copies))
        tensors, random = tensors_in(arguments), None
        if torch.Tag.nondeterministic_seeded in kernel.func.tags:
            generators = generators_among((*kernel.args, *kernel.kwargs.values()))
            random = RandomState(devices_of_kernel(*arguments), generators)
        needs_grad = [tensor.requires_grad for tensor in tensors]
        with_grad, writes = torch.is_grad_enabled(), bool(kernel.written)
        self.sparse_grad |= _asks_for_sparse_grad(kernel)
        self.writes |= writes
        self.hides_backward |= self._with_grad and not with_grad and any(needs_grad)
        self.operations.append(Operation(kernel.info, [each.shape for each in tensors], needs_grad))
        self._kernels.append(_Kernel(kernel.func, kernel.info, template, with_grad, random, writes))

    def _place(self, value: Any, copies: dict[int, Tensor]) -> Any:
        if not isinstance(value, Tensor):
            return value
        require_plain(value)
        if value not in self._numbers:
            if id(value) not in copies:
                copies[id(value)] = value.detach().clone()
            self._add_input(value, copies[id(value)])
            self._input_numbers.append(self._number(value))
        return Place(self._numbers[value])

    def _number(self, tensor: Tensor) -> int:
        self._numbers[tensor] = self._count
        self._count += 1
        return self._count - 1

    def after_kernel(self, kernel: Call, copies: dict[int, Tensor]) -> None:
        if self._obstacle is not None:
            return
        stored, results = self._kernels[-1], tensors_in(kernel.result)
        stored.results = [self._number(tensor) for tensor in results]
        self._result_dtypes.update(tensor.dtype for tensor in results)
        for index in _decisions(kernel, results):
            if index not in copies:
                copies[index] = results[index].detach().clone()
            stored.kept[index] = copies[index]
            self.keeps_results = True

    def finish(self, call: Call) -> list[Tensor]:
        if self._obstacle is not None:
            raise Skip(self._obstacle)
        for _, tensor in call.outputs:
            require_plain(tensor)
        made = [each for _, each in call.outputs if is_continuous(each) and each in self._numbers]
        self._result_numbers = [self._numbers[tensor] for tensor in made]
        self._numbers.clear()
        self.dtypes = frozenset({*self._result_dtypes, *(tensor.dtype for tensor in self.inputs)})
        return made

    def run(self, inputs: Sequence[Tensor], widen: DtypeChange | None = None) -> list[Tensor]:
        tensors = dict(zip(self._input_numbers, inputs, strict=True))
        with_grad = torch.is_grad_enabled()
        for index, kernel in enumerate(self._kernels):
            branches = with_grad and (kernel.info.kinked or kernel.info.selects)
            with (
                torch.set_grad_enabled(with_grad and kernel.with_grad),
                self._same_branch(index) if branches else contextlib.nullcontext(),
            ):
                results = _run_kernel(kernel, tensors, widen)
            tensors.update(zip(kernel.results, results, strict=False))
        return [tensors[number] for number in self._result_numbers]

    @contextlib.contextmanager
    def _same_branch(self, index: int) -> Iterator[None]:
        """Give a kernel's backward what it saved in the first differentiable run."""
        first = index not in self._branches
        saved = self._branches.setdefault(index, [])
        earlier = iter(saved)

        def pack(tensor: Tensor) -> Tensor:
            if not first:
                return next(earlier).to(tensor)
            saved.append(tensor.detach())
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            yield


def _may_hide_a_collective(kernel: Call) -> bool:
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return distributed and getattr(kernel.func, "namespace", None) != "aten"


def _asks_for_sparse_grad(kernel: Call) -> bool:
    flag = _SPARSE_FLAGS.get(kernel.info.name)
    return flag is not None and len(kernel.args) > flag and kernel.args[flag] is True


def _decisions(kernel: Call, results: list[Tensor]) -> list[int]:
    """Which of a kernel's results a rerun must not compute afresh."""
    info = kernel.info
    if info.samples or info.rounds or info.compares or kernel.kwargs.get("rounding_mode"):
        return list(range(len(results)))
    discrete = [index for index, tensor in enumerate(results) if not is_continuous(tensor)]
    if info.selects or len(discrete) == len(results):
        return discrete if any(is_continuous(tensor) for _, tensor in kernel.inputs) else []
    return []


def _run_kernel(
    kernel: _Kernel, tensors: dict[int, Tensor], widen: DtypeChange | None
) -> list[Tensor]:
    if not kernel.results and not kernel.writes:  # It raised, or returned a Python number.
        return []
    args, kwargs = filled(kernel.template, tensors, widen)
    if kernel.kept and len(kernel.kept) == len(kernel.results):
        if kernel.info.in_place:
            return [args[0].copy_(kernel.kept[0])]
        results = [tensor.clone() for tensor in kernel.kept.values()]
    else:
        with kernel.random.rewound() if kernel.random else contextlib.nullcontext():
            results = tensors_in(kernel.func(*args, **kwargs))
        for index, tensor in kernel.kept.items():
            results[index] = tensor.clone()
    return results if widen is None else [tensor.to(widen(tensor.dtype)) for tensor in results]
