"""Reads what each step of a side gave its user: outputs, losses, gradients, weights and state."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from probe_compare.inputs.records import Columns, Recording, by_step, mapped
from probe_compare.inputs.stored_run import StoredRun
from probe_compare.inputs.values import ROW_SUMS, Value
from probe_runner.plugin import op_info, parse_record, parse_slot

# Under each name, the tensors of every call and rank, in their order.
Named = dict[str, list[Value]]


@dataclass
class Outcome:
    """One step of one side. The roles are those of tensor_check's `outcomes` table."""

    step: int
    by_role: dict[str, Named] = field(default_factory=lambda: defaultdict(dict))
    skipped: bool = False

    def add(self, role: str, value: Value) -> None:
        self.by_role[role].setdefault(value.name, []).append(value)

    def __getitem__(self, role: str) -> Named:
        return self.by_role[role]

    def all(self, role: str) -> list[Value]:
        return [value for values in self[role].values() for value in values]


def has_outcomes(side: Recording) -> bool:
    """An msprobe dump and a run of the first release have records alone."""
    processes = side.run.processes if isinstance(side, StoredRun) else ()
    return any("outcomes" in process.state.tables for process in processes)


def read_outcomes(side: Recording, ranks: list[int], stored: bool) -> Iterator[Outcome]:
    """Each step in turn, with all these ranks. Without `stored`, the records stand in."""
    streams = [_of_rank(side, rank, stored, with_records=rank == ranks[0]) for rank in ranks]
    for step, parts in by_step(streams, lambda each: each.step):
        whole = Outcome(step)
        for part in parts.values():
            whole.skipped |= part.skipped
            for role in list(part.by_role):
                for value in part.all(role):
                    whole.add(role, value)
        yield whole


def _of_rank(side: Recording, rank: int, stored: bool, with_records: bool) -> Iterator[Outcome]:
    if not stored or not isinstance(side, StoredRun):
        return _with_next_weights(_from_records(each, rank) for each in side.steps(rank))
    outcomes = _from_table(side, rank)
    if with_records:
        outcomes = _with_records(outcomes, side.steps(rank), rank)
    return _with_next_weights(outcomes)


def _from_table(side: StoredRun, rank: int) -> Iterator[Outcome]:
    rows = (row for batch in side.run.batches("outcomes", rank=rank) for row in batch.to_pylist())
    for step, group in itertools.groupby(rows, lambda row: row["step"]):
        outcome = Outcome(step + side.shift)
        for row in group:
            if row["role"] == "skipped":
                outcome.skipped = True
            elif row["role"] in ("input", "output", "loss"):
                outcome.add(row["role"], _value(row))
            elif row["role"] != "weight" or row["name"] not in outcome["weight"]:
                # A second optimizer reopens the step. The first weight and the last update count.
                outcome[row["role"]][row["name"]] = [_value(row)]
        yield outcome


def _value(row: dict[str, Any]) -> Value:
    low, high, mean, norm = (row[key] or 0.0 for key in ("min", "max", "mean", "norm"))
    value = Value(
        row["name"], row["module"], (row["file"], row["line"]), row["dtype"], tuple(row["shape"]),
        row["numel"], row["num_nan"] + row["num_inf"] > row["num_neg_inf"], low, high, mean, norm,
        row["hash"], np.frombuffer(row["sketch"], "<f4").astype(float) * norm,
        np.frombuffer(row["rows"], "<f4").reshape(-1, ROW_SUMS) if row["rows"] else None,
        row["requires_grad"], row["rank"],
    )  # fmt: skip
    return value.divided(row["scale"]) if row["scale"] else value


def _with_next_weights(outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    """Where no update was recorded, the next step's weights show its result."""
    for outcome, following in itertools.pairwise(itertools.chain(outcomes, [None])):
        assert outcome is not None
        if following and following.step == outcome.step + 1 and not outcome["updated"]:
            for name in outcome["gradient"].keys() & following["weight"].keys():
                outcome["updated"][name] = following["weight"][name]
        yield outcome


def _with_records(
    outcomes: Iterator[Outcome], steps: Iterator[Columns], rank: int
) -> Iterator[Outcome]:
    """Add what only the records show: tensors that are in no module, and who writes a buffer."""
    pairs = itertools.pairwise(itertools.chain(steps, [None]))
    now, following = next(pairs, (None, None))
    for outcome in outcomes:
        while now is not None and now["step"][0] < outcome.step:
            now, following = next(pairs, (None, None))
        if now is not None and now["step"][0] == outcome.step and outcome["loss"]:
            if not outcome["weight"]:
                _add_updates_by_hand(outcome, now, rank)
            if following is not None:
                _add_carried(outcome, now, following, rank)
        yield outcome


def _is_result(columns: Columns) -> np.ndarray:
    return mapped(lambda slot: bool(slot) and parse_slot(slot).is_result, columns["slot"], bool)


def _first_rows(columns: Columns, wanted: np.ndarray) -> list[int]:
    """Those of the wanted rows on which a value appears for the first time in its step."""
    firsts = np.unique(pd.factorize(columns["hash"])[0], return_index=True)[1]
    return firsts[wanted[firsts]].tolist()


def _computes(op: str) -> bool:
    info = op_info(op, "Tensor")
    return info.in_place or info.name in ("add", "lerp")


def _add_carried(outcome: Outcome, now: Columns, following: Columns, rank: int) -> None:
    """Add the tensors that this step computes and the next one reads, such as a moving average."""
    read = {
        following["hash"][row]
        for row in _first_rows(following, following["phase"] == "forward")
        if not parse_slot(following["slot"][row]).is_result
    } - {each.hash for each in outcome.all("updated")}
    if not read:
        return
    known = {each.hash: each for role in ("state", "weight") for each in outcome.all(role)}
    holds = mapped(read.__contains__, now["hash"], bool) & (now["phase"] == "forward")
    first = set(_first_rows(now, holds))
    # A write may change no bit: that is how an average in half precision stalls.
    rows = [
        row
        for row in np.flatnonzero(holds).tolist()
        if parse_slot(now["slot"][row]).is_result
        and (row in first or now["kind"][row] != "module" and _computes(now["op"][row]))
    ]
    counts: Counter[object] = Counter()
    for index in {now["hash"][row]: row for row in rows}.values():
        value = Value.of_record(now, index, "", rank)
        if value.hash in known:
            known[value.hash].site = value.site
        elif value.eps:
            counts[value.shape] += 1
            value.name = f"tensor {counts[value.shape]} of shape {list(value.shape)}"
            outcome.add("carried", value)


def _add_updates_by_hand(outcome: Outcome, columns: Columns, rank: int) -> None:
    """Without Parameters, the weights are what the forward reads and an update adds to."""
    read = set(columns["hash"][columns["phase"] == "forward"].tolist())
    for number, (before, after) in enumerate(_writes(columns, read)):
        if op_info(columns["op"][before], "Tensor").name in ("add", "sub"):
            outcome.add("weight", Value.of_record(columns, before, f"parameter{number}", rank))
            outcome.add("updated", Value.of_record(columns, after, f"parameter{number}", rank))


def _writes(columns: Columns, hashes: set[str]) -> Iterator[tuple[int, int]]:
    """The rows before and after each of the optimizer's writes to these tensors, which may grow."""
    seq, slots = columns["seq"], columns["slot"]
    for before in np.flatnonzero((columns["phase"] == "optimizer") & (slots == "input.0")).tolist():
        if columns["hash"][before] in hashes and op_info(columns["op"][before], "Tensor").in_place:
            after = before + 1
            while seq[after] == seq[before] and slots[after] not in ("output.0", None):
                after += 1
            if seq[after] == seq[before] and slots[after]:
                yield before, after


def _from_records(columns: Columns, rank: int) -> Outcome:
    """The weights at their first use, the gradient of that use, and any recorded update."""
    outcome = Outcome(int(columns["step"][0]))
    uses = columns["parameter"] & (columns["phase"] == "forward") & ~_is_result(columns)
    of_modules = uses & (columns["kind"] == "module")
    wanted: dict[tuple[str, str], str] = {}
    for index in np.flatnonzero(of_modules if of_modules.any() else uses).tolist():
        slot, module = parse_slot(columns["slot"][index]), columns["module"][index]
        name = f"{module or ''}.{slot.key}".lstrip(".")
        if name not in outcome["weight"]:
            outcome.add("weight", Value.of_record(columns, index, name, rank))
            result = "parameter_grad" if slot.role == "parameter" else "output"
            wanted[parse_record(columns["name"][index]).backward, f"{result}.{slot.key}"] = name
    # A backward kernel is counted by itself, so its name does not say whose gradient it makes.
    backwards = (columns["phase"] == "backward") & (columns["kind"] != "kernel")
    for index in np.flatnonzero(backwards).tolist():
        if found := wanted.pop((columns["name"][index], columns["slot"][index]), None):
            outcome.add("gradient", Value.of_record(columns, index, found, rank))
    _follow_updates(outcome, columns, rank)
    if not outcome["weight"]:
        _add_updates_by_hand(outcome, columns, rank)
    return outcome


def _follow_updates(outcome: Outcome, columns: Columns, rank: int) -> None:
    """Follow each weight by its hash. Constant ones, such as new biases, cannot be told apart."""
    names = {each.hash: each.name for each in outcome.all("weight") if each.min != each.max}
    hashes = {str(each) for each in names}
    for before, after in _writes(columns, hashes):
        name = names[columns["hash"][after]] = names[columns["hash"][before]]
        hashes.add(columns["hash"][after])
        value = Value.of_record(columns, after, name, rank)
        outcome["updated"][name] = [replace(value, module=outcome["weight"][name][0].module)]


def module_outputs(side: Recording, ranks: list[int], steps: set[int]) -> dict[str, Named]:
    """By slot and then by path: each module's first input and output, in the order of finishing."""
    found: dict[str, Named] = {"input": {}, "output": {}}
    for rank in ranks:
        for columns in itertools.takewhile(lambda c: c["step"][0] <= max(steps), side.steps(rank)):
            if columns["step"][0] not in steps:
                continue
            rows = np.flatnonzero((columns["kind"] == "module") & (columns["phase"] == "forward"))
            seen = set()
            for index in rows.tolist():
                role, path = parse_slot(columns["slot"][index]).role, columns["module"][index]
                if role in found and (key := (columns["seq"][index], role)) not in seen:
                    seen.add(key)
                    value = Value.of_record(columns, index, columns["name"][index], rank)
                    found[role].setdefault(path, []).append(value)
    return found
