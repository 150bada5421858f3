"""Excuses the NaN and Inf that one of torch's own formulas makes and then removes.

One call from the user's code, such as `torch.masked.amin`, may have many records, and so may its
backward. Together they are a formula. Its values are judged once it has ended, by whether they
came out of it.
"""

from collections.abc import Hashable

from probe_runner.observing import Call, Session
from probe_tensor_check.records import CallRecord, Operand


def formula_of(call: Call, session: Session) -> Hashable | None:
    """What the records of one formula have in common. None for the user's own code.

    An optimizer's step does not count, because it keeps its values as state.
    """
    if call.kind == "module" or call.custom or call.phase == "optimizer":
        return None
    forward = call.forward
    if forward is not None and call.site is forward.site:
        return forward.memo and (forward.memo.formula, "backward")
    return session.instruction(), call.module


class Formulas:
    """Holds back the records of a formula from the first bad value that it makes."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._held: list[CallRecord] = []
        # A backward reads what its forward saved, so the hashes of excused values are kept.
        self._excused: set[str] = set()

    @property
    def first_held(self) -> Call | None:
        return self._held[0].call if self._held else None

    def release_before(self, call: Call, formula: Hashable | None) -> list[CallRecord]:
        """The held records, unless their formula goes on with this call."""
        if not self._held:
            return []
        first = self._held[0]
        # For a constant, the rest of its line counts as the formula, as in `where(ok, x, inf)`.
        same_line = first.call.info.role == "factory" and call.site is first.call.site
        return (
            [] if same_line or formula is not None and formula == first.formula else self.release()
        )

    def release(self) -> list[CallRecord]:
        records, self._held = self._held, []
        self._excuse_removed(records)
        return records

    def add(self, record: CallRecord) -> list[CallRecord]:
        """Take a record with a flagged tensor, and return those that can be judged now."""
        call = record.call
        for operand in _non_finite(record.inputs) if call.phase == "backward" else ():
            operand.excused = operand.summary.hash in self._excused
        # Attention pads what it saves for its backward with Inf, and CTC loss writes only a part.
        info = call.info
        if call.kind == "kernel" and info.side_results and (info.contracts or info.is_loss):
            for operand in _non_finite(record.outputs[1:]):
                self._excuse(operand)
        makes = _non_finite(record.outputs) and not _given(record)
        if self._held or makes and (record.formula is not None or call.info.role == "factory"):
            self._held.append(record)
            return []
        return [record]

    def end_step(self) -> None:
        self._excused.clear()

    def _excuse_removed(self, records: list[CallRecord]) -> None:
        """Go back from the end. A value is removed if it is read, and none of it goes further."""
        readers: dict[str, list[tuple[Operand, list[Operand]]]] = {}
        for record in reversed(records):
            for made in _non_finite(record.outputs):
                uses = readers.get(made.summary.hash, [])
                if uses and not any(_goes_on(made, results) for _, results in uses):
                    wrapped = record.inputs if record.call.info.role == "import" else []
                    for operand in (made, *wrapped, *(given for given, _ in uses)):
                        self._excuse(operand)
            for given in _given(record):
                readers.setdefault(given.summary.hash, []).append((given, record.outputs))

    def _excuse(self, operand: Operand) -> None:
        operand.excused = True
        self._excused.add(operand.summary.hash)
        self._session.note(
            "NaN and Inf that stayed inside one of torch's own formulas have rows, but no finding."
        )


def _goes_on(made: Operand, results: list[Operand]) -> bool:
    """An Inf may turn into NaN, but a NaN never turns into Inf."""
    left = _non_finite(results)
    return any(each.summary.num_nan or made.summary.num_inf for each in left)


def _given(record: CallRecord) -> list[Operand]:
    """The kernel behind `torch.tensor(inf)` takes the very tensor that it makes."""
    return [] if record.call.info.role == "import" else _non_finite(record.inputs)


def _non_finite(operands: list[Operand]) -> list[Operand]:
    return [each for each in operands if each.is_non_finite]
