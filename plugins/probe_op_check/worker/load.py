"""Imports the operators and suites that the options name, and makes them ready to call."""

import contextlib
import copy
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from probe_op_check.cases.case import Case, parse_sizes
from probe_op_check.cases.generate import arguments_of, dimensions, plain_case
from probe_op_check.cases.shapes import LEADING
from probe_op_check.options import Options
from probe_op_check.outcome import user_site
from probe_op_check.suite import Suite, Tensor
from probe_op_check.targets import BUNDLED, Target
from probe_runner.plugin import UsageError


class Operator:
    """A function, an nn.Module or a factory of modules, as something to call.

    A factory's parameters that are named as dimensions get the case's sizes.

    A module starts from the weights of `twin`, where those fit it.
    """

    def __init__(
        self,
        target: Callable[..., Any],
        sizes: Mapping[str, int],
        seed: int,
        twin: "Operator | None" = None,
    ) -> None:
        if inspect.isclass(target) and issubclass(target, torch.autograd.Function):
            target = target.apply
        self._target = target
        self._seed = seed
        self._twin = twin
        self._parameters = _parameters(target)
        self._built: dict[tuple[int, ...], Any] = {}
        self.is_module = isinstance(target, nn.Module) or self._is_factory(sizes)

    @property
    def site(self) -> tuple[str | None, int | None]:
        """Where it is defined, if that is Python code outside torch."""
        target = type(self._target) if isinstance(self._target, nn.Module) else self._target
        if inspect.ismethod(target) and inspect.isclass(target.__self__):
            target = target.__self__  # The `apply` of an autograd function.
        with contextlib.suppress(TypeError, OSError):
            file = inspect.getfile(inspect.unwrap(target))
            return user_site([(file, inspect.getsourcelines(target)[1])])
        return None, None

    def prepared(self, sizes: Mapping[str, int]) -> Callable[..., Any]:
        """The function, or a fresh copy of the module."""
        return copy.deepcopy(self._module(sizes)) if self.is_module else self._target

    def _is_factory(self, sizes: Mapping[str, int]) -> bool:
        if inspect.isclass(self._target):
            return issubclass(self._target, nn.Module)
        required = {name for name, x in self._parameters.items() if x.default is x.empty}
        if inspect.isbuiltin(self._target) or not required <= set(sizes):
            return False
        try:
            return isinstance(self._module(sizes), nn.Module)
        except Exception:
            return not self._parameters  # With no parameters it is a factory, though broken.

    def _module(self, sizes: Mapping[str, int]) -> Any:
        wanted = {name: size for name, size in sizes.items() if name in self._parameters}
        key = tuple(wanted.values())
        if key not in self._built:
            torch.manual_seed(self._seed)
            is_instance = isinstance(self._target, nn.Module)
            module = self._target if is_instance else self._target(**wanted)
            if self._twin is not None and self._twin.is_module and isinstance(module, nn.Module):
                _copy_weights(self._twin._module(sizes), module)
            self._built = {key: module}
        return self._built[key]


def operators_of(suite: Suite, seed: int) -> tuple[Operator, Operator | None]:
    sizes = plain_case(suite, "float32").sizes
    reference = None if suite.reference is None else Operator(suite.reference, sizes, seed)
    return Operator(suite.candidate, sizes, seed, twin=reference), reference


def counterparts(
    ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]
) -> dict[str, str]:
    """Pair two modules' weights by name, or else in order. Empty if the shapes do not agree."""
    for order in (list(ours), list(theirs)):
        if set(order) == set(theirs) and len(order) == len(ours):
            pairs = dict(zip(ours, order, strict=True))
            if all(ours[one].shape == theirs[other].shape for one, other in pairs.items()):
                return pairs
    return {}


@torch.no_grad()
def _copy_weights(source: nn.Module, target: nn.Module) -> None:
    for weights in (nn.Module.named_parameters, nn.Module.named_buffers):
        ours, theirs = dict(weights(target)), dict(weights(source))
        for one, other in counterparts(ours, theirs).items():
            ours[one].copy_(theirs[other])


def _parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return {"unknown": inspect.Parameter("unknown", inspect.Parameter.POSITIONAL_ONLY)}


# Tells the parent whose code is about to run, and in which phase, in case it never returns.
Announce = Callable[[str, str], None]


@dataclass
class Subject:
    """One suite, ready to run. `source` is the value of `task.suite` that selects just this."""

    name: str
    source: str | None
    suite: Suite
    candidate: Operator
    reference: Operator | None
    options: Options
    device: torch.device
    seed: int
    announce: Announce

    @functools.cached_property
    def has_float64(self) -> bool:
        """Whether the device has it. Apple's GPUs have not."""
        try:
            torch.empty(0, dtype=torch.float64, device=self.device)
        except TypeError:
            return False
        return True


def load_subjects(options: Options, seed: int, announce: Announce) -> list[Subject]:
    device = _device(options.device)
    torch.manual_seed(seed)  # Every worker must see the same values in the file's own tensors.
    subjects = [
        Subject(name, target, suite, *operators_of(suite, seed), options, device, seed, announce)
        for name, target, suite in _suites(options)
    ]
    _check_sizes(options, subjects)
    for subject in subjects:
        _check_speed_options(options, subject)
    return subjects


def given_case(subject: Subject, text: str) -> Case:
    case = Case.parse(text)
    names = set(dimensions(subject.suite))
    try:
        arguments_of(subject.suite, case)
        fits = names - set(LEADING) <= set(case.sizes) <= names
    except IndexError:
        fits = False
    named = {key.split(".")[0] for key in case.traits if "." in key}
    if not fits or not named <= set(subject.suite.arguments):
        raise UsageError(
            f"task.case: {text!r} does not fit {subject.name}, whose dimensions are "
            f"{', '.join(sorted(names)) or 'none'}. Copy the whole command from a finding."
        )
    return case


def _suites(options: Options) -> Iterator[tuple[str, str | None, Suite]]:
    named = {"candidate": options.candidate, "reference": options.reference}
    targets = {key: Target.of_function(f"task.{key}", x) for key, x in named.items() if x}
    functions: dict[str, Any] = {key: _function(target) for key, target in targets.items()}
    if options.inputs:
        names = _argument_names(functions["candidate"], len(options.inputs))
        inputs = dict(zip(names, map(Tensor, options.inputs), strict=True))
        yield targets["candidate"].attribute, None, Suite(inputs=inputs, **functions)
    for target in map(Target.of_suite, options.suites):
        found = _suites_in(target)
        if functions and len(found) > 1:
            raise UsageError(
                f"task.suite: {target} holds several suites, and an operator can stand in for one. "
                f"Choose from: {', '.join(f'{target}:{name}' for name in found)}."
            )
        for name, suite in found.items():
            label = targets["candidate"].attribute if options.candidate else name
            yield label, f"{target.place}:{name}", replace(suite, **functions)


def _suites_in(target: Target) -> dict[str, Suite]:
    if target.place in BUNDLED:
        target = replace(target, place=f"probe_op_check.suites.{target.place}")
    members = vars(_module(target))
    found = {name: x for name, x in members.items() if isinstance(x, Suite) and name[0] != "_"}
    if not found:
        raise UsageError(f"task.suite: {target.place} defines no probe_op_check.suite.Suite.")
    if target.attribute and target.attribute not in found:
        raise UsageError(
            f"task.suite: {target.place} has no suite {target.attribute}. "
            f"Choose from: {', '.join(found)}."
        )
    return {target.attribute: found[target.attribute]} if target.attribute else found


def _function(target: Target) -> Callable[..., Any]:
    module = _module(target)
    try:
        function: Any = functools.reduce(getattr, target.attribute.split("."), module)
    except AttributeError:
        raise UsageError(
            f"{target.key}: cannot import {target.attribute}, as {target.place} has no such name."
        ) from None
    if not callable(function):
        raise UsageError(f"{target.key}: {target} is not a function or a module factory.")
    return function


def _module(target: Target) -> ModuleType:
    try:
        if target.is_file:
            return _import_file(Path(target.place))
        return importlib.import_module(target.place)
    except (Exception, SystemExit) as error:
        bundled = target.key == "task.suite" and not target.is_file
        hint = f" The bundled suites are {', '.join(BUNDLED)}." if bundled else ""
        reason = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        raise UsageError(
            f"{target.key}: cannot import {target.place}: {reason.rstrip('.')}.{hint}"
        ) from None


@functools.cache
def _import_file(path: Path) -> ModuleType:
    """Import a file as a script would be, beside its siblings, but not as `__main__`."""
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, str(path.parent))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the function's parameters if it has any, so that findings can use them."""
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else {}
    names = [
        name
        for name, each in parameters.items()
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) and not name.isupper()
    ]
    return names[:count] if len(names) >= count else [f"input{index}" for index in range(count)]


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"task.device: {name} cannot be used here ({reason}). Try cpu.") from None
    return device


def _check_sizes(options: Options, subjects: list[Subject]) -> None:
    known = {name for subject in subjects for name in dimensions(subject.suite)}
    for text in options.sizes:
        if unknown := sorted(set(parse_sizes(text)) - known):
            raise UsageError(
                f"task.sizes: no input has the dimension {unknown[0]}. "
                f"They have: {', '.join(sorted(known)) or 'none'}."
            )


def _check_speed_options(options: Options, subject: Subject) -> None:
    if options.min_speedup and subject.reference is None:
        raise UsageError(
            f"task.min_speedup needs something to beat: {subject.name} has no reference."
        )
    if options.ddp_ranks and not subject.candidate.is_module:
        raise UsageError(
            f"task.ddp_ranks times an nn.Module, and {subject.name} does not make one."
        )
