"""Records what a user gets from each step, at any level and whatever the filters.

compare decides by this table whether two runs differ. A row's `role` is one of:

input, output  the first input and the results of an outermost module's call
loss           a tensor that a backward starts from
weight         a parameter before the step's update, with its `gradient` as it is applied
updated        the same parameter after the update
state          a buffer at the step's end
skipped        no tensor: a GradScaler skipped the update
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from probe_runner.observing import Call, Session, Site, Summary, Update, readable, unobserved
from probe_tensor_check.records import COLUMNS as RECORD_COLUMNS

COLUMNS = {
    "step": "int", "role": "str", "name": "str", "module": "str", "file": "str", "line": "int",
    "requires_grad": "bool", "scale": "float", "rows": "bytes",
    **{name: RECORD_COLUMNS[name] for name in Summary._fields},
}  # fmt: skip

# `rows` has this many signed sums of each row, so that a row can be found in another batch.
ROW_SUMS = 8
MAX_ROWS = 8192
VALUES_AT_ONCE = 1 << 22


@dataclass
class _Reading:
    """`summary`, `rows` and `scale` may wait on a device until the step ends."""

    role: str
    name: str
    module: str | None
    site: Site | None
    requires_grad: bool
    summary: Any
    rows: torch.Tensor | None = None
    scale: Any = None


class Outcomes:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._table = session.table("outcomes", COLUMNS)
        self._readings: list[_Reading] = []
        self._after_backward: list[_Reading] = []
        self._first_weights: dict[str, _Reading | None] = {}
        self._models: set[str | None] = set()
        self._trained: set[str] = set()
        self._names: dict[int, str] = {}
        self._sites: dict[str | None, Site] = {}
        self._skipped_step: int | None = None
        session.subscribe(
            after_module=self._module_ran,
            before_backward=self._backward_begins,
            after_backward=self._backward_ended,
            before_update=self._update_begins,
            after_update=self._update_ended,
            step_end=self._step_ends,
        )

    def _module_ran(self, call: Call) -> None:
        self._sites.setdefault(call.module, call.site)
        if call.phase != "forward" or _is_inside_a_module(call):
            return
        self._read_new_model(call)
        arguments = [each for each in call.inputs if each[0].startswith("input")]
        if call.op == "GraphModule":  # torch.compile passes the weights in too, in its own order.
            arguments = []
        padding = call.kwargs.get("attention_mask")
        for role, slots in (("input", arguments[:1]), ("output", call.outputs)):
            for slot, tensor in slots:
                if (values := readable(tensor)) is None:
                    continue
                with unobserved():
                    values = _without_padding(values, padding)
                    rows = _row_sums(values)
                if reading := self._read(role, slot, values, call.module, call.site):
                    reading.rows, reading.requires_grad = rows, tensor.requires_grad
                    self._readings.append(reading)

    def _read_new_model(self, call: Call) -> None:
        """A script that only runs a model may free it before the step ends, as `main` returns."""
        if call.module not in self._models and not self._session.optimizers():
            self._models.add(call.module)
            for name, tensor in self._session.parameters().items():
                if name not in self._first_weights:
                    self._first_weights[name] = self._of_parameter("weight", name, tensor)

    def _backward_begins(self, roots: list[torch.Tensor]) -> None:
        site = self._session.site()
        self._readings += filter(None, [self._read("loss", "loss", r, None, site) for r in roots])

    def _backward_ended(self) -> None:
        """With no optimizer, the script may apply and clear these gradients by hand."""
        if not self._session.optimizers():
            self._after_backward = list(self._with_gradients(self._session.parameters(), None))

    def _update_begins(self, update: Update) -> None:
        self._after_backward = []
        if update.skipped:
            self._skipped_step = update.step
        else:
            self._readings += self._with_gradients(self._named(update), update.grad_scale)

    def _update_ended(self, update: Update) -> None:
        if update.skipped:
            return
        site = self._session.site()
        for name, tensor in self._named(update).items():
            if name in self._trained:
                self._readings += filter(None, [self._of_parameter("updated", name, tensor, site)])

    def _named(self, update: Update) -> dict[str, torch.Tensor]:
        """A tensor that is in no model is named by a number."""
        known = {id(tensor): name for name, tensor in self._session.parameters().items()}
        if unknown := [
            t for t in update.parameters() if id(t) not in known and id(t) not in self._names
        ]:
            # A compiled model has no calls to be known by.
            known = {id(tensor): name for name, tensor in self._session.parameters(unknown).items()}
        named = {}
        for tensor in update.parameters():
            name = known.get(id(tensor)) or self._names.get(id(tensor))
            if name is None:
                name = self._names[id(tensor)] = f"parameter{len(self._names)}"
            named[name] = tensor
        return named

    def _with_gradients(self, tensors: dict[str, Any], scale: Any) -> Iterator[_Reading]:
        scale = None if scale is None else self._session.readings.summary(scale)
        for name, tensor in tensors.items():
            if tensor.grad is None:
                continue
            self._trained.add(name)
            yield from filter(None, [self._of_parameter("weight", name, tensor)])
            # A gradient that the optimizer has yet to sum over ranks says nothing by itself.
            is_whole = getattr(tensor.grad, "placements", ()) == getattr(tensor, "placements", ())
            if is_whole and (gradient := self._of_parameter("gradient", name, tensor.grad)):
                gradient.scale = scale
                yield gradient

    def _step_ends(self, step: int) -> None:
        readings = self._readings + self._after_backward
        if readings:
            has_loss = any(each.role == "loss" for each in readings)
            readings += self._untrained(has_loss and self._skipped_step != step)
            read = {each.name for each in readings if each.role == "weight"}
            readings += [r for r in self._first_weights.values() if r and r.name not in read]
        self._readings, self._after_backward, self._trained = [], [], set()
        self._first_weights = {}
        self._sites.clear()
        scales = [each for each in readings if each.scale is not None]
        begun = [each.summary for each in readings] + [each.scale for each in scales]
        summaries = self._session.readings.finish(begun)
        for reading, scale in zip(scales, summaries[len(readings) :], strict=True):
            reading.scale = scale.max
        for reading, summary in zip(readings, summaries, strict=False):
            self._table.append((step, *_columns(reading), *summary))
        if self._skipped_step == step:
            self._table.append(dict.fromkeys(COLUMNS) | {"step": step, "role": "skipped"})

    def _untrained(self, wants_gradients: bool) -> Iterator[_Reading]:
        """The parameters that no update read, with any gradient that they hold, and the buffers."""
        rest = {n: p for n, p in self._session.parameters().items() if n not in self._trained}
        if wants_gradients and not self._trained:
            yield from self._with_gradients(rest, None)
        for name, tensor in rest.items():
            if name not in self._trained:
                yield from filter(None, [self._of_parameter("weight", name, tensor)])
        for path, module in self._session.modules():
            for name, buffer in module.named_buffers(path, recurse=False):
                if buffer.is_floating_point():
                    yield from filter(None, [self._of_parameter("state", name, buffer)])

    def _of_parameter(
        self, role: str, name: str, tensor: torch.Tensor, site: Site | None = None
    ) -> _Reading | None:
        module = None if id(tensor) in self._names else name.rpartition(".")[0]
        return self._read(role, name, tensor, module, site or self._sites.get(module))

    def _read(
        self, role: str, name: str, tensor: torch.Tensor, module: str | None, site: Site | None
    ) -> _Reading | None:
        summary = self._session.readings.summary(tensor)
        if summary is None:
            return None
        return _Reading(role, name, module, site, tensor.requires_grad, summary)


def _columns(reading: _Reading) -> tuple[Any, ...]:
    file, line = reading.site[:2] if reading.site else (None, None)
    with unobserved():
        rows = None if reading.rows is None else reading.rows.numpy().tobytes()
    place = reading.role, reading.name, reading.module, file, line
    return *place, reading.requires_grad, reading.scale, rows


def _is_inside_a_module(call: Call) -> bool:
    return call.parent is not None and call.parent.module is not None


def _without_padding(values: torch.Tensor, mask: Any) -> torch.Tensor:
    """Zero the positions that an `attention_mask` calls padding: what they hold is undefined."""
    mask = readable(mask) if isinstance(mask, torch.Tensor) else None
    if mask is None or mask.dim() != 2 or values.shape[:2] != mask.shape:
        return values
    if mask.is_floating_point() or mask.device != values.device:
        return values
    return values.masked_fill((mask == 0).view(*mask.shape, *[1] * (values.dim() - 2)), 0)


def _row_sums(values: torch.Tensor) -> torch.Tensor | None:
    """A row runs along the last axis. Each of a tensor's integers, such as tokens, is a row."""
    if not values.dim() or not values.numel() or values.is_complex():
        return None
    width = values.shape[-1] if values.is_floating_point() else 1
    if values.numel() > width * MAX_ROWS:
        return None
    pieces = values.detach().reshape(-1, width).split(max(VALUES_AT_ONCE // width, 1))
    sums = torch.cat([piece.float() @ _signs(width, values.device) for piece in pieces])
    return sums.to("cpu", non_blocking=True)  # The wait for the step's summaries covers this copy.


@lru_cache(maxsize=16)
def _signs(width: int, device: torch.device) -> torch.Tensor:
    """The same random-looking signs on every device, made without touching the script's RNG."""
    mixed = torch.arange(1, width * ROW_SUMS + 1, device=device).view(width, ROW_SUMS)
    for _ in range(3):
        mixed = (mixed * 48271 + mixed * mixed) % 2147483647
    return (mixed // 64 % 2 * 2 - 1).float() / ROW_SUMS**0.5
