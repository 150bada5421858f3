"""Saves the random generators, so that a rerun draws the same numbers and leaves no trace."""

import contextlib
import itertools
import random
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from probe_runner.tensors.nested import leaves, tensors_in


class _Saved(NamedTuple):
    """One generator's state, and the functions that read, write and compare its states."""

    state: Any
    read: Callable[[], Any]
    write: Callable[[Any], object]
    equal: Callable[[Any, Any], bool]


class RandomState:
    """The state, as of now, of torch's generators for the CPU and `devices`, and of `generators`.

    `python_and_numpy` adds the global generators of `random` and `numpy.random`, which code that
    the user wrote may draw from.
    """

    def __init__(
        self,
        devices: Iterable[torch.device] = (),
        generators: Iterable[torch.Generator] = (),
        *,
        python_and_numpy: bool = False,
    ) -> None:
        self._saved: dict[Hashable, _Saved] = {}
        self.add(devices, (torch.default_generator, *generators))
        if python_and_numpy:
            self._save("python", random.getstate, random.setstate, tuple.__eq__)
            read_numpy = partial(np.random.get_state, legacy=False)
            self._save("numpy", read_numpy, np.random.set_state, _equal_leaves)

    def add(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator]) -> None:
        """Save more generators as they are now. One that is saved already keeps its older state."""
        for generator in generators:
            # A dispatch mode gets a new Python object for the same generator at each kernel.
            identity = generator._cdata  # type: ignore[attr-defined]
            self._save(identity, generator.get_state, generator.set_state, torch.equal)
        for device in devices:
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device)
                read = partial(module.get_rng_state, device)
                self._save(device, read, partial(_set_if_moved, module, device), torch.equal)

    def as_of_now(self) -> "RandomState":
        """The present state of the same generators."""
        now = RandomState()
        now._saved = {key: each._replace(state=each.read()) for key, each in self._saved.items()}
        return now

    def states(self) -> dict[str, Any]:
        """The saved states, by names that hold in another run of the script."""
        return {
            name: each.state for name, each in zip(self._names(), self._saved.values(), strict=True)
        }

    def with_states(self, states: dict[str, Any]) -> "RandomState":
        """Only the generators that `states` names, with those states."""
        other = RandomState()
        named = zip(self._names(), self._saved.items(), strict=True)
        other._saved = {
            key: each._replace(state=states[name]) for name, (key, each) in named if name in states
        }
        return other

    def _names(self) -> list[str]:
        numbers = itertools.count()
        return [
            f"generator {next(numbers)}" if isinstance(key, int) else getattr(key, "type", str(key))
            for key in self._saved
        ]

    def has_moved(self) -> bool:
        """Whether anything was drawn from a saved generator since it was saved."""
        return not all(each.equal(each.state, each.read()) for each in self._saved.values())

    def restore(self) -> None:
        # Oldest last: a device's default generator may have been added later as an object too.
        for each in reversed(self._saved.values()):
            each.write(each.state)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Run the block from the saved states, and then go on from the present ones."""
        present = [(each.write, each.read()) for each in self._saved.values()]
        self.restore()
        try:
            yield
        finally:
            for write, state in present:
                write(state)

    def _save(
        self,
        key: Hashable,
        read: Callable[[], Any],
        write: Callable[[Any], object],
        equal: Callable[[Any, Any], bool],
    ) -> None:
        if key not in self._saved:
            self._saved[key] = _Saved(read(), read, write, equal)


def _set_if_moved(module: Any, device: torch.device, state: torch.Tensor) -> None:
    """Setting CUDA's generator, even to its own state, reseeds the dropout of cuDNN's RNNs."""
    if not torch.equal(module.get_rng_state(device), state):
        module.set_rng_state(state, device)


def devices_of_kernel(args: Any, kwargs: dict[str, Any]) -> set[torch.device]:
    """Where a kernel may draw. One such as `randn` has no tensor, and is told its device."""
    named = [] if kwargs.get("device") is None else [torch.device(kwargs["device"])]
    return {*named, *(each.device for each in tensors_in((args, kwargs)))}


def generators_among(values: Iterable[object]) -> list[torch.Generator]:
    return [value for value in values if isinstance(value, torch.Generator)]


def _equal_leaves(first: Any, second: Any) -> bool:
    pairs = zip(leaves(first), leaves(second), strict=False)
    return all(np.array_equal(one, other) for (_, one), (_, other) in pairs)
