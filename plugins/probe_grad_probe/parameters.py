"""Names and chooses the parameters, and reads how each is spread over ranks."""

import contextlib
import gc
import math
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from probe_grad_probe import tables
from probe_grad_probe.options import Options
from probe_runner.observing import Call, MasterCopy, Session, readable, weights_of
from probe_runner.plugin import Patterns, dtype_info


class Sharing(NamedTuple):
    """The columns of the same names in the `parameters` table."""

    sharing: str
    home: int | None = None
    shards: int = 1
    twin: int | None = None


PLAIN = Sharing("plain")
LOCAL = Sharing("local")


@dataclass
class ParameterEntry:
    name: str
    module: str | None
    selected: bool
    state: str = ""
    calls: int = 0
    tensor_id: int = 0
    held: bool = False  # An optimizer has stepped on it.
    was_trainable: bool = False


class Parameters:
    """Names the parameters, chooses those to watch, and keeps track of which modules ran."""

    def __init__(self, session: Session, options: Options) -> None:
        self.precision = torch.float64
        self.any_held = False
        self._session = session
        self._wanted = [Patterns(options.params), Patterns(session.settings.include)]
        self._unwanted = Patterns(session.settings.exclude)
        self._entries: dict[str, ParameterEntry] = {}
        self._names = WeakIdKeyDictionary()
        self._declared: dict[int, Sharing] | None = None
        self._changed_late = WeakIdKeyDictionary()
        self._late: set[int] = set()
        self._calls: Counter[str | None] = Counter()
        self._parameters = session.table("parameters", tables.PARAMETERS)
        self._modules = session.table("modules", tables.MODULES)

    def module_ran(self, call: Call) -> None:
        if call.module not in self._calls:
            self._modules.append((call.module, call.site.file, call.site.line))
        output = call.result if isinstance(call.result, torch.Tensor) else None
        # An expert that is given no token has not run.
        self._calls[call.module] += output is None or output.numel() > 0
        if output is not None and output.dtype != self.precision and output.is_floating_point():
            self.precision = max(self.precision, output.dtype, key=lambda d: dtype_info(d).eps)

    def registered(self, module: torch.nn.Module, name: str, parameter: Any) -> None:
        """Note the module, not the parameter: torch cannot swap a weakly referenced tensor."""
        if self._session.optimizers():
            self._changed_late[module] = True

    def in_optimizers(self) -> set[int]:
        return {id(tensor) for each in self._session.optimizers() for tensor in weights_of(each)}

    def _added_late(self) -> set[int]:
        """The parameters that joined a model after an optimizer had been made for it."""
        held, late = self.in_optimizers(), set()
        for _, model in self._session.modules() if len(self._changed_late) else ():
            if not held.isdisjoint(map(id, model.parameters())):
                parts = (each for each in model.modules() if each in self._changed_late)
                late |= {id(each) for part in parts for each in part.parameters(recurse=False)}
        return late - held

    def model_parameters(self, also: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """Learn the names of the models called so far, and return their parameters."""
        named = self._session.parameters(also)
        known = len(self._entries)
        for name, parameter in named.items():
            if parameter not in self._names:
                self._add(parameter, name, name.rpartition(".")[0])
        if len(self._entries) > known:
            self._late = self._added_late()
        return list(named.values())

    def knows(self, tensor: torch.Tensor) -> bool:
        return tensor in self._names

    def name_loose(self, tensor: torch.Tensor, name: str) -> None:
        """Name a tensor that belongs to no model that has run."""
        self._add(tensor, name, None)

    def _add(self, tensor: torch.Tensor, name: str, module: str | None) -> None:
        wanted = all(patterns.matches(name) for patterns in self._wanted if patterns)
        entry = ParameterEntry(name, module, wanted and not self._unwanted.matches(name))
        if name not in self._entries:
            self._entries[name], self._declared = entry, None
        self._names[tensor] = self._entries[name]

    def watched(self, tensor: torch.Tensor) -> ParameterEntry | None:
        """The tensor's entry, if its gradient is to be recorded now."""
        entry = self._names[tensor]
        entry.was_trainable |= tensor.requires_grad
        state = _state(entry, tensor)
        # FSDP2 gives one name to a shard at one time, and to the gathered whole at another.
        if (state, id(tensor)) != (entry.state, entry.tensor_id):
            entry.state, entry.tensor_id = state, id(tensor)
            shape = () if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            self._list(entry, shape, tensor.dtype, self._sharing(tensor))
        return entry if state == "watched" else None

    def watched_copy(self, copy: MasterCopy) -> ParameterEntry | None:
        """As `watched`, for a parameter of which this rank may hold a piece in a master copy."""
        if not self.knows(copy.parameter):
            self.name_loose(copy.parameter, f"trainer.param{len(self._entries)}")
        entry = self._names[copy.parameter]
        self.hold(entry)
        state = "unselected" if not entry.selected else "watched" if copy.numel else "elsewhere"
        if (state, id(copy.master)) != (entry.state, entry.tensor_id):
            entry.state, entry.tensor_id = state, id(copy.master)
            how = PLAIN if copy.home is None else Sharing("zero", copy.home, copy.shards)
            self._list(entry, tuple(copy.shape), copy.master.dtype, how)
        return entry if state == "watched" else None

    def _list(self, entry: ParameterEntry, shape: Any, dtype: torch.dtype, how: Sharing) -> None:
        row = entry.name, entry.module, entry.state, shape, dtype_info(dtype).name
        self._parameters.append((*row, *how, entry.tensor_id in self._late))

    def hold(self, entry: ParameterEntry) -> None:
        entry.held = self.any_held = True

    def is_held(self, tensor: torch.Tensor) -> bool:
        return self._names[tensor].held

    def close(self) -> None:
        """List the parameters that never came up, so that the report can name them."""
        for tensor, entry in list(self._names.items()):
            if not entry.state:
                self.watched(tensor)

    def _sharing(self, tensor: torch.Tensor) -> Sharing:
        if how := _dtensor_sharing(tensor):
            return how
        if self._declared is None:
            self._declared = _declared_sharing()
        return self._declared.get(id(tensor), PLAIN)

    def was_called(self, entry: ParameterEntry) -> bool:
        """Whether the parameter's module has run since this was last asked."""
        before, entry.calls = entry.calls, self._calls[entry.module]
        return entry.calls > before


def _state(entry: ParameterEntry, tensor: torch.Tensor) -> str:
    if not entry.selected:
        return "unselected"
    if _is_frozen(entry, tensor):
        return "frozen"
    if readable(tensor) is None:
        return "unreadable"
    return "watched" if tensor.numel() else "frozen"


def _is_frozen(entry: ParameterEntry, tensor: torch.Tensor) -> bool:
    """A tensor that is given a `.grad` by hand, like a float32 master copy, is not frozen."""
    if tensor.requires_grad:
        return False
    if tensor.grad is None:
        return True
    # A parameter that was frozen during the run keeps the zeros of `zero_grad(set_to_none=False)`.
    left = readable(tensor.grad) if entry.was_trainable else None
    return left is not None and not left.any()


def _declared_sharing() -> dict[int, Sharing]:
    """What the DDP wrappers and FSDP2 modules of this process say of plain parameters, by id.

    The wrappers are found through the garbage collector and not through their calls, because a
    script that never calls its wrapper has just the fault that is being looked for.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return {}
    # isinstance would ask lazy proxies for their class, which makes them load their target.
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    return {id(tensor): how for module in modules for tensor, how in _declared_by(module)}


def _declared_by(module: torch.nn.Module) -> Iterator[tuple[torch.Tensor, Sharing]]:
    if isinstance(module, DistributedDataParallel) and hasattr(module, "reducer"):
        # A group that has been destroyed, with its wrapper left behind, has no ranks.
        with contextlib.suppress(KeyError, ValueError):
            first = min(dist.get_process_group_ranks(module.process_group))
            for name, parameter in module.module.named_parameters():
                ignored = name in module.parameters_to_ignore
                yield parameter, LOCAL if ignored else Sharing("ddp", twin=first)
    elif _is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
        # FSDP2 makes every parameter a DTensor, except those that it was told to ignore.
        yield from ((parameter, LOCAL) for parameter in module.parameters())


def _dtensor_sharing(tensor: Any) -> Sharing | None:
    if not _is_dtensor(tensor):
        return None
    mesh, here = tensor.device_mesh.mesh, tensor.device_mesh.get_coordinate()
    if here is None:
        return LOCAL
    split = [not placement.is_replicate() for placement in tensor.placements]
    home = tuple(0 if cut else index for cut, index in zip(split, here, strict=True))
    twin = tuple(index if cut else 0 for cut, index in zip(split, here, strict=True))
    shards = math.prod(size for cut, size in zip(split, mesh.shape, strict=True) if cut)
    return Sharing("dtensor", int(mesh[home]), shards, int(mesh[twin]))


def is_partial(gradient: Any, parameter: Any) -> bool:
    """Whether the optimizer has yet to redistribute this gradient, as in sequence parallelism."""
    both = _is_dtensor(gradient) and _is_dtensor(parameter)
    return both and gradient.placements != parameter.placements


def _is_dtensor(tensor: Any) -> bool:
    return _is_instance(tensor, "torch.distributed.tensor", "DTensor")


def _is_instance(value: Any, module: str, name: str) -> bool:
    # Importing these modules takes a second, and a script that uses them has imported them.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
