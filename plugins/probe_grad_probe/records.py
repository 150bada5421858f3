"""Reads a parameter's gradient and weights around an update, and writes them as rows."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from probe_grad_probe import tables
from probe_grad_probe.options import Options
from probe_grad_probe.parameters import ParameterEntry, Parameters, is_partial
from probe_runner.observing import Session, Summary, pieces, readable
from probe_runner.plugin import dtype_info

SAMPLE_SIZE = 256
# The sample is taken in runs of neighbours, because its cost is that of its cache misses.
SAMPLE_RUN = 8
_GOLDEN_RATIO = 0.6180339887498949

MAX_WAITING_BYTES = 1 << 25


@dataclass(frozen=True)
class Detail:
    """What the level adds to the statistics."""

    signs: bool
    bounds: Sequence[float] | None


class Snapshot:
    """One parameter just before an update: summaries and samples, and no copy of any tensor."""

    def __init__(
        self,
        session: Session,
        entry: ParameterEntry,
        parameter: torch.Tensor,
        lr: float | None = None,
    ) -> None:
        self._summarize = session.readings.summary
        self.entry = entry
        self.parameter = parameter
        self.lr = lr
        self.weights = self._summarize(parameter)
        self.gradient: Any = None
        self.partial = False
        # For each piece of the gradient. On a device they are tensors until the row is written.
        self.signs: list[Any] | None = None
        self.at_most: list[Any] = []
        self._gradient_sample: Any = None
        self._before = _sample(readable(parameter))

    def read(self, gradient: torch.Tensor, detail: Detail, scale: Any = None) -> bool:
        """Take the gradient, divided by a loss scale if there is one. False if it is unreadable."""
        values = _dense(gradient)
        if values is None:
            return False
        if scale is not None:
            values = values / scale.to(values.device).reshape(())
        self.gradient = self._summarize(values)
        self.partial = is_partial(gradient, self.parameter)
        self._gradient_sample = None if self.partial else _sample(values)
        if detail.signs:
            real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
            self.signs, self.at_most = [], []
            for flat in map(_array, pieces(real)):
                self.signs.append((_packed(flat > 0), len(flat)))
                if detail.bounds is not None:
                    self.at_most.append(_count_at_most(flat, detail.bounds))
        return True

    def forget_samples(self) -> None:
        """Call this if the update raised, so that its unchanged weights do not count as lost."""
        self._gradient_sample = None

    def count_lost_updates(self) -> tuple[Any, Any]:
        """After the update: how many sampled values had a gradient, and how many stood still."""
        gradient, before, after = (
            self._gradient_sample,
            self._before,
            _sample(readable(self.parameter)),
        )
        if gradient is None or before is None or after is None:
            return 0, 0
        # With offloading, the gradient and the weights may be on different devices.
        if len({(type(each), each.shape) for each in (gradient, before, after)}) > 1:
            return 0, 0
        tried = gradient != 0
        return _count(tried), _count(tried & (after == before))


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    main = getattr(parameter, "main_grad", None)
    return main if isinstance(main, torch.Tensor) else parameter.grad


def _dense(gradient: torch.Tensor) -> torch.Tensor | None:
    """Repeated indices of a sparse gradient are added up, as the optimizer will."""
    return readable(gradient if gradient.layout is torch.strided else gradient.to_dense())


def _array(values: torch.Tensor) -> Any:
    """On the CPU, a NumPy view: it compares several times faster, and costs less for each call."""
    if values.element_size() < 4:
        values = values.float()
    if not values.is_cpu:
        return values
    return np.from_dlpack(
        values.detach().resolve_conj() if values.requires_grad or values.is_complex() else values
    )


def _count(mask: Any) -> Any:
    return np.count_nonzero(mask) if isinstance(mask, np.ndarray) else mask.count_nonzero()


def _packed(flags: Any) -> Any:
    """Eight flags in each byte, as `np.packbits` has them."""
    if isinstance(flags, np.ndarray):
        return np.packbits(flags)
    bits = flags.view(torch.uint8)
    bits = torch.constant_pad_nd(bits, [0, -len(bits) % 8]) if len(bits) % 8 else bits
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=bits.device)
    return (bits.view(-1, 8) << shifts).sum(1, dtype=torch.uint8)


def _joined(parts: list[tuple[np.ndarray, int]]) -> bytes:
    """The packed flags of several pieces, each with its length, as one string of bits."""
    if all(length % 8 == 0 for _, length in parts[:-1]):
        return b"".join(packed.tobytes() for packed, _ in parts)
    flags = [np.unpackbits(packed, count=length) for packed, length in parts]
    return np.packbits(np.concatenate(flags)).tobytes()


def _count_at_most(flat: Any, bounds: Sequence[float]) -> list[Any]:
    """Count the values up to each bound, then all but NaN, and then all of them."""
    limits = _rounded_down(tuple(bounds), flat.itemsize)
    return [*(_count(flat <= limit) for limit in limits), len(flat)]


@lru_cache(maxsize=8)
def _rounded_down(bounds: tuple[float, ...], itemsize: int) -> list[float]:
    """The largest float at or under each bound, so that comparing in this precision is exact."""
    kind = np.dtype(f"f{itemsize}").type
    nearest = [kind(bound) for bound in bounds]
    return [
        float(near if float(near) <= bound else np.nextafter(near, kind(-np.inf)))
        for near, bound in zip(nearest, bounds, strict=True)
    ] + [np.inf]


def _sample(values: torch.Tensor | None) -> Any:
    if values is None or values.element_size() < 2:  # torch cannot index float8.
        return None
    positions = _positions(values.numel(), values.device)
    if values.is_cpu:
        return _array(values.take(positions))
    if values.is_contiguous():  # Apple's GPUs have no `take`.
        return _array(values.view(-1).index_select(0, positions))
    return _array(values[_indices(tuple(values.shape), values.device)])


@lru_cache(maxsize=512)
def _indices(shape: tuple[int, ...], device: torch.device) -> tuple[torch.Tensor, ...]:
    return torch.unravel_index(_positions(math.prod(shape), device), shape)


@lru_cache(maxsize=512)
def _positions(numel: int, device: torch.device) -> torch.Tensor:
    """Where to sample: spread over rows and columns alike, and using no random generator."""
    if numel <= SAMPLE_SIZE:
        return torch.arange(numel, device=device)
    starts = np.arange(SAMPLE_SIZE // SAMPLE_RUN) * _GOLDEN_RATIO % 1 * (numel - SAMPLE_RUN)
    positions = np.sort(starts).astype(np.int64)[:, None] + np.arange(SAMPLE_RUN)
    return torch.from_numpy(positions.ravel()).to(device)


class GradientTables:
    """Writes snapshots as rows of the tables `records` and `directions`."""

    def __init__(self, session: Session, options: Options, parameters: Parameters) -> None:
        level = session.settings.level
        with_shares = level in ("L2", "mix")
        self.detail = Detail(level != "L0", options.bounds if with_shares else None)
        self._session = session
        self._parameters = parameters
        self._columns = tables.RECORDS | (tables.SHARES if with_shares else {})
        self._records = session.table("records", self._columns)
        if self.detail.signs:
            self._directions = session.table("directions", tables.DIRECTIONS)
        self._waiting_bytes = 0
        self._seq = itertools.count()
        self._step = -1
        self._repeats: Counter[str] = Counter()

    def read(self, snapshot: Snapshot, gradient: torch.Tensor | None, scale: Any = None) -> bool:
        """False if the gradient cannot be read. A row would wrongly say that there was none."""
        if gradient is None or snapshot.read(gradient, self.detail, scale):
            return True
        self._session.note(f"A gradient of type {type(gradient).__name__} could not be read.")
        return False

    def write(self, snapshots: Sequence[Snapshot], step: int, **update: Any) -> None:
        """After the update. `update` holds the columns `op`, `optimizer` and `skipped`."""
        if step != self._step:
            self._step, self._repeats = step, Counter()
        precision = dtype_info(self._parameters.precision).name
        common = {"step": step, "phase": "optimizer", "slot": "grad", "precision": precision}
        details = self._session.readings.fetch(
            [(each.count_lost_updates(), each.signs, each.at_most) for each in snapshots]
        )
        begun = [each for one in snapshots for each in (one.weights, one.gradient) if each]
        summaries = iter(self._session.readings.finish(begun))
        for snapshot, (count, signs, at_most) in zip(snapshots, details, strict=True):
            snapshot.signs, snapshot.at_most = signs, at_most
            row = common | update | self._about(snapshot, next(summaries))
            row["update_tried"], row["update_lost"] = map(int, count)
            if snapshot.gradient is not None:
                self._add_gradient(row, snapshot, next(summaries))
            self._records.append([row.get(column) for column in self._columns])

    def _about(self, snapshot: Snapshot, weights: Summary) -> dict[str, Any]:
        entry = snapshot.entry
        self._repeats[entry.name] += 1
        return {
            "repeat": self._repeats[entry.name] - 1,
            "seq": next(self._seq),
            "name": entry.name,
            "module": entry.module,
            "device": weights.device,
            "dtype": weights.dtype,
            "shape": weights.shape,
            "numel": weights.numel,
            "has_grad": snapshot.gradient is not None,
            "called": self._parameters.was_called(entry),
            "partial": snapshot.partial,
            "lr": snapshot.lr,
            "weight_norm": weights.norm,
            "weight_hash": weights.hash,
            "weight_constant": weights.min == weights.max,
        }

    def _add_gradient(self, row: dict[str, Any], snapshot: Snapshot, gradient: Summary) -> None:
        row.update({column: getattr(gradient, column) for column in tables.STATISTICS})
        row["sketch"] = gradient.sketch
        if snapshot.at_most:
            *at_most, total = np.sum(snapshot.at_most, axis=0)
            row["shares"] = (np.diff([0, *at_most]) / total).tolist()
            row["zero_share"] = gradient.num_zero / gradient.numel
        if snapshot.signs is not None:
            key = (row["step"], row["repeat"], row["name"])
            signs = _joined(snapshot.signs)
            self._directions.append((*key, signs))
            self._waiting_bytes += len(signs)
            if self._waiting_bytes > MAX_WAITING_BYTES:
                self._directions.flush()
                self._waiting_bytes = 0
