"""Gives every module a path that is unique in the process."""

import itertools
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from probe_runner.capture.module_owners import ModuleOwners, children, live_instances

# Wrappers that add nothing to a path, so that a model keeps its names under each of them.
_WRAPPED_CHILD = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DeepSpeedEngine": "module",
    "Float16Module": "module",
}
_WRAPPER_PACKAGES = ("torch.", "deepspeed.", "megatron.")


class ModulePaths:
    """The first model's paths have no prefix.

    A later model's paths start with its class name if they would collide with earlier ones.
    """

    def __init__(self) -> None:
        self.classes: dict[str, str] = {}
        # The devices that the modules' weights were on when they were first called.
        self.devices: set[torch.device] = set()
        self._paths = WeakIdKeyDictionary()
        self._top_names: set[str] = set()
        self._root_classes: set[str] = set()
        self.owners = ModuleOwners()

    def path(self, module: nn.Module, caller: nn.Module | None) -> str:
        """`caller` is the module whose forward is running, if any."""
        path = self._paths.get(module)
        if path is None:
            self._discover(module, caller)
            path = self._paths[module]
        return path

    def modules(self) -> list[tuple[str, nn.Module]]:
        return [(path, module) for module, path in list(self._paths.items())]

    def parameters(self) -> dict[str, nn.Parameter]:
        named: dict[int, tuple[str, nn.Parameter]] = {}
        for path, module in self.modules():
            for name, parameter in module._parameters.items():
                if parameter is not None:
                    named.setdefault(id(parameter), (_join(path, name), parameter))
        return dict(named.values())

    def find_owners(self, tensors: Iterable[Any]) -> None:
        """Give paths to the models that hold these, whose calls may be hidden in compiled code."""
        wanted = set(map(id, tensors))
        for module in live_instances(nn.Module):
            if not wanted.isdisjoint(map(id, vars(module).get("_parameters", {}).values())):
                self.path(module, None)

    def _discover(self, module: nn.Module, caller: nn.Module | None) -> None:
        if caller is not None:
            self._register(caller, self._paths[caller])  # It may have gained children.
            if module in self._paths:
                return
        root = unwrapped(self.owners.outermost_holder(module))
        if root is module and _is_stateless(module):
            inside = _join(self._paths[caller], class_name(module)) if caller is not None else ""
            self._paths[module] = inside
        else:
            self._register(root, self._paths[root] if root in self._paths else self._prefix(root))

    def _prefix(self, root: nn.Module) -> str:
        name = class_name(root)
        fresh = [key for key, child in children(root) if child not in self._paths]
        top_names = {*fresh, *root._parameters.keys()}
        if name not in self._root_classes and not top_names & self._top_names:
            prefix = ""
        else:
            taken = self._top_names | self._root_classes
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            prefix = next(each for each in itertools.chain([name], numbered) if each not in taken)
        self._top_names |= {prefix} if prefix else top_names
        self._root_classes.add(name)
        return prefix

    def _register(self, root: nn.Module, prefix: str) -> None:
        pending, visited = [(root, prefix)], set()
        while pending:
            module, path = pending.pop()
            module = unwrapped(module)
            if id(module) not in visited:
                visited.add(id(module))
                path = self._paths.setdefault(module, path)
                self.classes.setdefault(path, class_name(module))
                self.devices |= {x.device for x in module._parameters.values() if x is not None}
                pending += [(child, _join(path, key)) for key, child in children(module)][::-1]


def wrapped_child(module: object) -> str | None:
    """The name under which a known wrapper holds its model."""
    return _wrapped_child(type(module))  # type: ignore[arg-type]


@cache
def _wrapped_child(kind: Any) -> str | None:
    known = (
        each.__name__ for each in kind.__mro__ if each.__module__.startswith(_WRAPPER_PACKAGES)
    )
    return next((_WRAPPED_CHILD[name] for name in known if name in _WRAPPED_CHILD), None)


def unwrapped(module: nn.Module) -> nn.Module:
    name = wrapped_child(module)
    child = dict(children(module)).get(name) if name else None
    return module if child is None else unwrapped(child)


def class_name(module: object) -> str:
    name = type(module).__name__
    # FSDP2 swaps a module's class for a subclass called FSDP<Class>.
    sharded = name.startswith("FSDP") and type(module).__bases__[0].__name__ == "FSDPModule"
    return name.removeprefix("FSDP") if sharded else name


def _is_stateless(module: nn.Module) -> bool:
    return not (children(module) or len(module._parameters))


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
