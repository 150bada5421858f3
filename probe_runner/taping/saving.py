"""Writes a capsule: a taped step with its inputs, weights and small state."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from probe_runner.capture.module_paths import unwrapped
from probe_runner.capture.tracker import Tracker
from probe_runner.errors import UsageError
from probe_runner.store import capsules
from probe_runner.taping.cast import Cast, model_of
from probe_runner.taping.codec import Encoder
from probe_runner.taping.entries import Attribute, Entry, Held, Made, mapped
from probe_runner.taping.player import Player
from probe_runner.taping.statements import code_digest, digests_in, statement_at
from probe_runner.taping.tape import MAX_COPIED_BYTES, Tape
from probe_runner.tensors.access import readable

# Tensors are copied to the host one file at a time.
FILE_BYTES = 256 << 20


class CapsuleWriter:
    """Past `budget` bytes it leaves out the optimizers' state, and then frozen weights."""

    def __init__(self, tracker: Tracker, tape: Tape, budget: float) -> None:
        self.left_out: list[str] = []
        self._tracker = tracker
        self._tape = tape
        self._budget = budget
        self._cast = Cast(tracker, tape)
        self._encode = Encoder(self._reference, self._store)
        self._tensors: list[torch.Tensor] = []
        self._numbers: dict[Any, int] = {}
        self._inputs: list[Any] = []
        self._used_models: dict[str, None] = {}

    def write(self, folder: Path, facts: dict[str, Any]) -> None:
        """Raise UsageError or OSError if it cannot. The folder then does not appear."""
        content = facts | self._describe()
        draft = folder.with_name(f".{folder.name}")
        try:
            draft.mkdir()
            capsules.write_manifest(draft, content | {"files": self._write_tensors(draft)})
            draft.rename(folder)
        except SafetensorError as error:
            raise OSError(0, str(error)) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _describe(self) -> dict[str, Any]:
        entries = _without_datasets(self._tracker, self._tape.steps_to_run())
        stored = [self._entry(each) for each in entries]
        used = self._used_models
        weights = {k: w for k, w in self._cast.weights.items() if model_of(k) in used}
        shapes = {name: list(each.shape) for name, each in weights.items()}
        values = {name: self._store(w) for name, w in weights.items() if w.requires_grad}
        if self._size() > self._budget:
            size = f"{self._size() / 1e6:,.1f}"
            raise UsageError(
                f"its inputs and trained weights take {size} MB, over task.capsule_budget_mb"
            )
        frozen = {name: each for name, each in weights.items() if name not in values}
        if self._fits(list(frozen.values()), "the frozen weights"):
            values |= {name: self._store(each) for name, each in frozen.items()}
        files = {entry.stack[0][0] for entry in entries if entry.stack}
        return {
            "entries": stored,
            "inputs": self._inputs,
            "shapes": shapes,
            "weights": values,
            "frozen": list(frozen),
            "fingerprints": {k: fingerprint(w) for k, w in frozen.items() if k not in values},
            "optimizer_state": self._optimizer_state(weights),
            "statements": {Path(file).name: sorted(digests_in(file)) for file in sorted(files)},
            "code": code_digest(entries),
            "left_out": self.left_out,
        }

    def _entry(self, entry: Entry) -> dict[str, Any]:
        return {
            "kind": entry.kind,
            "func": self._encode(entry.func),
            "arguments": self._encode(_with_device_objects(entry)),
            "results": [each and self._result(each) for each in entry.results],
            "stack": [list(each) for each in entry.stack],
            "statement": list(statement_at(entry.stack)),
            "grad_enabled": entry.grad_enabled,
            "autocast": self._encode(entry.autocast),
            "flags": [entry.writes, entry.is_compiled, entry.trains],
            "random": entry.random and self._encode(_portable(entry.random.states())),
            "states": [self._state(each) for each in entry.states if self._has_name(each.model)],
        }

    def _result(self, made: Made) -> list[Any]:
        shape, dtype = made.form or ((), None)
        return [self._number(made), list(shape), self._encode(dtype)]

    def _has_name(self, model: nn.Module) -> bool:
        return id(model) in self._cast.names

    def _state(self, state: Any) -> Any:
        changes = {
            self._name(module): each for module, each in state.changes() if self._has_name(module)
        }
        return [self._name(state.model), self._encode(changes)]

    def _name(self, thing: Any) -> str:
        name = self._cast.names[id(thing)]
        self._used_models[model_of(name)] = None
        return name

    def _number(self, reference: Made) -> int:
        return self._numbers.setdefault(reference, len(self._numbers) + 1)

    def _reference(self, value: Any) -> Any:
        if isinstance(value, Made):
            return {"made": self._number(value)}
        if isinstance(value, Held) and value.is_weight:
            return {"weight": self._name(value.tensor)}
        if isinstance(value, Held):
            return {"input": self._input(value)}
        if isinstance(value, Attribute):
            return {"attribute": [self._name(value.module), value.name, value.index]}
        if isinstance(value, nn.Module):
            return {"module": self._name(unwrapped(value))}
        places = (at for at, each in enumerate(self._cast.optimizers) if each is value)
        return next(({"optimizer": at} for at in places), None)

    def _input(self, held: Held) -> int:
        if held not in self._numbers:
            self._numbers[held] = len(self._inputs)
            tensor = held.tensor if held.copy is None else held.copy
            self._inputs.append([self._store(tensor), held.has_graph])
        return self._numbers[held]

    def _optimizer_state(self, weights: dict[str, torch.Tensor]) -> Any:
        states = [
            {name: dict(optimizer.state[w]) for name, w in weights.items() if w in optimizer.state}
            for optimizer in self._cast.optimizers
        ]
        values = (value for each in states for state in each.values() for value in state.values())
        tensors = [each for each in values if isinstance(each, torch.Tensor)]
        return self._encode(states) if self._fits(tensors, "the optimizer's state") else None

    def _fits(self, tensors: list[torch.Tensor], what: str) -> bool:
        fits = self._size() + sum(_local(each).nbytes for each in tensors) <= self._budget
        self.left_out += [] if fits else [what]
        return fits

    def _size(self) -> int:
        return sum(each.nbytes for each in self._tensors)

    def _store(self, tensor: torch.Tensor) -> list[Any]:
        values = _local(tensor)
        self._tensors.append(values)
        # A kernel's last bits can depend on the order of its input in memory.
        order = sorted(range(values.dim()), key=lambda dim: -values.stride()[dim])
        return [len(self._tensors) - 1, str(values.device), order]

    def _write_tensors(self, folder: Path) -> dict[str, str]:
        digests: dict[str, str] = {}
        pending: dict[str, torch.Tensor] = {}
        for index, tensor in enumerate(self._tensors):
            pending[str(index)] = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            size = sum(each.nbytes for each in pending.values())
            if size > FILE_BYTES or index == len(self._tensors) - 1:
                path = folder / f"tensors-{len(digests):04d}.safetensors"
                save_file(pending, path)
                path.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only its owner read.
                digests[path.name], pending = capsules.file_digest(path), {}
        return digests


def fingerprint(weight: torch.Tensor) -> float:
    return float(_local(weight).flatten()[:4096].cpu().double().nan_to_num(0, 0, 0).abs().sum())


def _local(tensor: torch.Tensor) -> torch.Tensor:
    values = readable(tensor)
    if values is None or tensor.layout is not torch.strided or tensor.is_nested:
        raise UsageError(f"a {type(tensor).__name__} with layout {tensor.layout} cannot be stored")
    return values.detach()


def _portable(states: dict[str, Any]) -> dict[str, Any]:
    """Python's generator has 625 words, which are smaller as a tensor than as text."""
    if "python" not in states:
        return states
    version, words, spare = states["python"]
    return states | {"python": (version, torch.tensor(words), spare)}


def _without_datasets(tracker: Tracker, entries: list[Entry]) -> list[Entry]:
    """Where the step picks its batch from a large tensor, keep the batch and not that tensor."""
    picks = [each for each in entries if _reads_a_dataset(each)]
    if not picks:
        return entries
    player = Player(tracker)
    with player.leaving_no_trace(entries), tracker.replaying(tracker.clock.step, watched=False):
        values = player.play(entries[: entries.index(picks[-1]) + 1], keep=picks)
    held = {made: Held(tensor) for made, tensor in values.items()}
    rest = [each for each in entries if each not in picks]
    return [each.with_arguments(mapped(each.arguments, lambda x: _swap(x, held))) for each in rest]


def _reads_a_dataset(entry: Entry) -> bool:
    held = [each for each in entry.references() if isinstance(each, Held)]
    is_large = any(each.tensor.nbytes > MAX_COPIED_BYTES for each in held if not each.is_weight)
    return entry.picks and is_large


def _swap(value: Any, held: dict[Made, Held]) -> Any:
    return held.get(value, value) if isinstance(value, Made) else value


def _with_device_objects(entry: Entry) -> Any:
    """The arguments, with `"cuda:5"` or `5` as a device, which a replay exchanges for its own."""
    if entry.kind != "op":
        return entry.arguments
    args, kwargs = list(entry.arguments[0]), dict(*entry.arguments[1:])
    if entry.func in (torch.Tensor.to, torch.Tensor.cuda) and len(args) > 1:
        args[1] = _as_device(args[1])
    if "device" in kwargs:
        kwargs["device"] = _as_device(kwargs["device"])
    return (args, kwargs) if kwargs else (args,)


def _as_device(value: Any) -> Any:
    return torch.device(value) if type(value) in (str, int) else value
