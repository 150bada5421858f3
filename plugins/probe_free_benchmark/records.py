"""Writes the tables: a row for each check, and counts of what was skipped or fixed."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterator

from probe_free_benchmark.options import PHASES, Options
from probe_free_benchmark.subject import Subject, is_loss
from probe_free_benchmark.trials import Movement
from probe_runner.observing import (
    Call,
    Session,
    Skip,
    summarize,
)
from probe_runner.plugin import dtype_info, site_details

RECORDS = {
    "step": "int", "seq": "int", "phase": "str", "name": "str", "op": "str", "module": "str",
    "file": "str", "line": "int", "perturbation": "str", "dtype": "str", "bits_lost": "float",
    "relative_change": "float", "elements": "int", "set_aside": "str", "details": "str",
}  # fmt: skip
SKIPS = {"phase": "str", "op": "str", "perturbation": "str", "reason": "str", "calls": "int"}
FIXES = {"op": "str", "calls": "int"}

MAX_OPERANDS = 6

# A sum of many terms of ordinary size that is within a few bits of pure rounding noise is taken to
# be zero by construction, as that of normalised values is.
_MANY_TERMS = 8
_ORDINARY_SIZE = 100
_NOISE_BITS = 5


class CheckTables:
    def __init__(self, session: Session, options: Options) -> None:
        self._options = options
        self._records = session.table("records", RECORDS)
        self._skip_table = session.table("skips", SKIPS)
        self._fix_table = session.table("fixes", FIXES)
        self._skips: Counter[tuple[str, str, str | None, str]] = Counter()
        self._fixes: Counter[str] = Counter()
        self._last: Call | None = None
        self._seq = -1
        self._stable: set[object] = set()
        self._described: dict[object, float] = {}

    def add(self, call: Call, subject: Subject, perturbation: str, movement: Movement) -> None:
        if call is not self._last:
            self._last, self._seq = call, self._seq + 1
        change, site = movement.change, call.site
        bits = change.bits(subject.precision)
        phase = PHASES[call.is_backward]
        place = (site.file, site.line, call.op, call.module, phase, perturbation)
        set_aside = details = None
        if perturbation == "no_change" and change.error:
            details = self._details(call, subject, place, bits)
        elif bits < self._options.notable_from(subject.precision):
            self._stable.add(place)
        elif movement.is_zero:
            set_aside = "a result that is exactly zero"
        else:
            set_aside = _reason_to_set_aside(subject, phase, bits, place in self._stable)
            details = None if set_aside else self._details(call, subject, place, bits)
        relative = min(change.error / change.size, 1e30)
        self._records.append(
            (call.step, self._seq, phase, call.name, call.op, call.module, site.file, site.line)
            + (perturbation, subject.precision, bits, relative, change.elements, set_aside, details)
        )

    def _details(self, call: Call, subject: Subject, place: object, bits: float) -> str:
        """JSON of the enclosing calls, and of the operands if this is the site's worst check."""
        details: dict[str, object] = {"inside": _enclosing(call)}
        if bits > self._described.get(place, -1.0):
            self._described[place] = bits
            details |= site_details(*call.site)
            details["operands"] = _operands(subject)
        return json.dumps(details)

    def skip(self, call: Call, perturbation: str | None, reason: str) -> None:
        self._skips[call.phase, call.op, perturbation, reason] += 1

    @contextlib.contextmanager
    def skipping(self, call: Call, perturbation: str | None) -> Iterator[None]:
        """Count a Skip in the block. `perturbation` is None for the whole call, or `fix`."""
        try:
            yield
        except Skip as skip:
            self.skip(call, perturbation, str(skip))

    def fixed(self, call: Call) -> None:
        self._fixes[call.op] += 1

    def end_step(self, step: int) -> None:
        for key, calls in self._skips.items():
            self._skip_table.append((*key, calls))
        for row in self._fixes.items():
            self._fix_table.append(row)
        self._skips.clear()
        self._fixes.clear()
        self._last = None


def _enclosing(call: Call) -> list[str]:
    names = []
    while call.parent is not None:
        call = call.parent
        names.append(call.name)
    return names


def _operands(subject: Subject) -> list[dict[str, object]]:
    tensors = list(enumerate(subject.inputs))[:MAX_OPERANDS]
    return [
        {"slot": f"input.{number}", "summary": str(summarize(tensor, fused=False)), "bad": False}
        for number, tensor in tensors
    ]


def _reason_to_set_aside(subject: Subject, phase: str, bits: float, was_stable: bool) -> str | None:
    """Why a result that moved by much of its own size is still no fault, if there is a reason.

    `was_stable` tells whether an earlier call from the same line lost few bits.
    """
    info = subject.info
    adds_up = info.name == "add" or info.sums or info.multiplies
    if (is_loss(info) and not subject.composite) or (was_stable and subject.has_residual()):
        return "a loss or residual that training has brought close to zero"
    if subject.kind == "kernel" and phase == "backward" and adds_up:
        return "a gradient whose terms add up to zero"
    if phase == "forward" and subject.terms >= _MANY_TERMS:
        if info.averages:
            return "the mean of centred values"
        is_noise = bits >= dtype_info(subject.precision).fraction_bits - _NOISE_BITS
        if info.sums and is_noise and subject.inputs[0].abs().max() < _ORDINARY_SIZE:
            return "a sum of many terms that is zero to within rounding"
    return None
