"""Reads a capsule into the models that the script has built."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from probe_runner.capture.module_paths import unwrapped
from probe_runner.capture.tracker import Tracker
from probe_runner.errors import UsageError
from probe_runner.replay.rng import RandomState
from probe_runner.store import capsules
from probe_runner.taping.cast import Cast, model_of
from probe_runner.taping.codec import Decoder, name_of
from probe_runner.taping.entries import Attribute, Entry, Held, Made, is_data_object
from probe_runner.taping.model_state import ModelState, StoredState
from probe_runner.taping.saving import fingerprint
from probe_runner.taping.statements import Statement
from probe_runner.taping.tape import Tape
from probe_runner.tensors.access import readable


class CapsuleReader:
    """`live` is the tape of the script's own first step. A misfit raises UsageError."""

    def __init__(self, folder: Path, tracker: Tracker, live: Tape) -> None:
        self.stored = capsules.read_manifest(folder)
        self._cast = Cast(tracker, live)
        self._files = {
            key: file
            for name in self.stored["files"]
            for file in [safe_open(folder / Path(name).name, "pt")]
            for key in file.keys()  # noqa: SIM118
        }
        self._made: dict[int, Made] = {}
        self._held: dict[Any, Held] = {}
        # The script may call a model through torch.compile or DDP.
        self._as_called = {id(unwrapped(e.func)): e.func for e in live.entries if e.kind == "model"}
        tags = {
            "made": self._reference,
            "input": self._input,
            "weight": lambda name: self._held.setdefault(name, Held(self._cast.weights[name])),
            "tensor": self._tensor,
            "module": self._module,
            "attribute": lambda x: Attribute(self._module(x[0]), x[1], x[2]),
            "optimizer": self._optimizer,
        }
        self._decode = Decoder(tags, _things_used(live), self._device)
        self._check_shapes()
        used = (self._cast.weights[name] for name in self.stored["shapes"])
        self._devices = list(dict.fromkeys(each.device for each in used))

    def load_weights(self) -> None:
        frozen = set(self.stored["frozen"])
        for name in self.stored["shapes"]:  # The script may freeze or thaw layers as it goes.
            self._cast.weights[name].requires_grad_(name not in frozen)
        for name, stored in self.stored["weights"].items():
            target, values = readable(self._cast.weights[name]), self._tensor(stored)
            if target is None or target.shape != values.shape:
                raise UsageError(f"{name} is sharded otherwise. Use as many ranks as the run had.")
            target.data.copy_(values)
        for name, stored in self.stored["fingerprints"].items():
            if not math.isclose(fingerprint(self._cast.weights[name]), stored, rel_tol=1e-2):
                raise UsageError(
                    f"The frozen weight {name} was left out of the capsule, and the script's "
                    "differs from the run's. Load the same weights as that run did."
                )

    def _check_shapes(self) -> None:
        saved = self.stored["shapes"]
        models = set(map(model_of, saved))
        for name in sorted(models - self._cast.models.keys() - self._cast.weights.keys()):
            raise self._missing(name)
        if models & self._cast.models.keys() and models.isdisjoint(self._cast.called):
            raise self._missing(min(models))
        own = {k: list(w.shape) for k, w in self._cast.weights.items() if model_of(k) in models}
        for name in {**saved, **own}:
            if saved.get(name) != own.get(name):
                there, here = (_shape(each.get(name)) for each in (saved, own))
                raise UsageError(f"{name} {there} in the capsule, and {here} in the script.")

    def load_optimizers(self) -> None:
        states = self._decode(self.stored["optimizer_state"]) or []
        for optimizer, by_weight in zip(self._cast.optimizers, states, strict=False):
            for name, state in by_weight.items():
                weight = self._cast.weights[name]
                optimizer.state[weight] = {k: _like(weight, value) for k, value in state.items()}

    def entries(self) -> list[tuple[Entry, Statement]]:
        """Each with the statement that made it."""
        return [
            (self._entry(each), Statement(*each["statement"])) for each in self.stored["entries"]
        ]

    def _entry(self, stored: dict[str, Any]) -> Entry:
        func = self._decode(stored["func"])
        entry = Entry(
            stored["kind"],
            self._as_called.get(id(func), func),
            self._decode(stored["arguments"]),
            tuple(map(tuple, stored["stack"])),
            stored["grad_enabled"],
            self._decode(stored["autocast"]),
        )
        entry.writes, entry.is_compiled, entry.trains = stored["flags"]
        entry.results = [each and self._result(*each) for each in stored["results"]]
        entry.states = [self._state(*each) for each in stored["states"]]
        if stored["random"]:
            entry.random = self._random(self._decode(stored["random"]), entry)
        return entry

    def _state(self, model: str, changes: Any) -> StoredState:
        modules = self._cast.modules
        known = [(modules[k], each) for k, each in self._decode(changes).items() if k in modules]
        return StoredState(self._module(model), known)

    def _random(self, states: dict[str, Any], entry: Entry) -> RandomState:
        if "python" in states:
            version, words, spare = states["python"]
            states["python"] = version, tuple(words.tolist()), spare
        models = [ModelState(each.model, buffers=False) for each in entry.states]
        generators = [each for model in models for each in model.generators()]
        return RandomState(self._devices, generators, python_and_numpy=True).with_states(states)

    def _result(self, number: int, shape: list[int], dtype: Any) -> Made:
        made = self._reference(number)
        made.form = tuple(shape), self._decode(dtype)
        return made

    def _reference(self, number: int) -> Made:
        return self._made.setdefault(number, Made())

    def _input(self, index: int) -> Held:
        if index not in self._held:
            stored, has_graph = self.stored["inputs"][index]
            held = self._held[index] = Held(self._tensor(stored), has_graph)
            held.copy = held.tensor
        return self._held[index]

    def _tensor(self, stored: list[Any]) -> torch.Tensor:
        index, device, order = stored
        values = self._files[str(index)].get_tensor(str(index))
        made = torch.empty_permuted(
            values.shape, order, dtype=values.dtype, device=self._device(device)
        )
        return made.copy_(values)

    def _device(self, name: str) -> torch.device:
        """Another rank's device, or a GPU that this machine lacks, becomes the script's own."""
        device, own = torch.device(name), self._devices
        if device.type == "cpu" or device in own or not own:
            return device
        return next((each for each in own if each.type != "cpu"), own[0])

    def _module(self, name: str) -> nn.Module:
        if name not in self._cast.modules:
            raise self._missing(name)
        return self._cast.modules[name]

    def _optimizer(self, index: int) -> Any:
        if index >= len(self._cast.optimizers):
            raise UsageError("The saved step has more optimizers than the script.")
        return self._cast.optimizers[index]

    def _missing(self, name: str) -> UsageError:
        built = ", ".join((self._cast.called or list(self._cast.models))[:8]) or "none"
        return UsageError(f"The saved step uses {name}, and the script's models are: {built}.")


def _shape(shape: list[int] | None) -> str:
    return "is missing" if shape is None else f"has shape {tuple(shape)}"


def _like(weight: Any, value: Any) -> Any:
    """Optimizer state of the weight's dtype, and sharded as it is. A step count stays as it is."""
    local = readable(weight)
    if not isinstance(value, torch.Tensor) or local is None or value.shape != local.shape:
        return value
    state = torch.empty_like(weight, dtype=torch.promote_types(weight.dtype, value.dtype))
    getattr(state, "_local_tensor", state).copy_(value)
    return state


def _things_used(live: Tape) -> dict[str, Any]:
    """The functions and classes that the script's step has used, by name."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    pending: list[Any] = [[each.func, each.arguments] for each in live.steps_to_run()]
    pending += torch.autograd.Function.__subclasses__()
    for value in pending:
        if id(value) in seen or isinstance(value, nn.Module | Made | Held | str):
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, Mapping):
            pending += value.values()
        elif is_data_object(value):
            pending += vars(value).values()
        thing = value if callable(value) else type(value)
        found[name_of(thing)] = thing
    return found
