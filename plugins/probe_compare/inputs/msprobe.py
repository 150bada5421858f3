"""Reads a statistics dump of msprobe into the columns of a tensor_check run."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from probe_compare.inputs.records import COUNTS, FLAGS, STATISTICS, TEXTS, Columns, joined
from probe_compare.options import msprobe_files
from probe_runner.plugin import UsageError, dtype_info, op_info, parse_record, parse_slot

Row = dict[str, Any]

MAX_NESTING = 8

_MODULE = re.compile(
    r"Module\.(?:(?P<path>.+)\.)?(?P<op>[^.]+)\.(?P<way>forward|backward|parameters_grad)(\.\d+)?"
)
_API = re.compile(r"[^.]+\.(?P<op>.+)\.\d+\.(?P<way>forward|backward)")
_FRAME = re.compile(r"File (.+), line (\d+), in ")
_LIBRARY = re.compile(r"(^|[/\\])(torch|torch_npu|msprobe)[/\\]")
_ROLES = {
    "input_args": "input", "input": "input", "input_kwargs": "input",
    "parameters": "parameter", "output": "output",
}  # fmt: skip
# The API calls whose arguments after the first are weights.
_HAS_WEIGHTS = re.compile(r"linear|embedding|conv.*|.*norm")


class Dump:
    """`against_ours` leaves out the tensors that mean something else in a tensor_check run."""

    statistics_only = True

    def __init__(self, path: Path, against_ours: bool) -> None:
        self.path = path
        self._against_ours = against_ours
        self._files = _by_rank_and_step(msprobe_files(path))
        self.ranks = sorted(self._files)
        self.step_count = max(steps[-1][0] for steps in self._files.values()) + 1
        first = _read(self._files[self.ranks[0]][0][1])
        self._header = {key: first.get(key) for key in ("task", "level", "framework")}
        by_level = {"L0": {"module"}, "L1": {"api"}}
        self.kinds = by_level.get(str(first.get("level")), {"module", "api"})

    def steps(self, rank: int) -> Iterator[Columns]:
        for step, file in self._files[rank]:
            try:
                rows = _StepReader(file, self._against_ours).rows()
                columns = _columns(rows, step)
            except UsageError:
                raise
            except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
                raise _damaged(file, f"{type(error).__name__}: {error}") from None
            if rows:
                yield joined([columns])

    def facts(self) -> dict[str, Any]:
        return {"recorded by": "msprobe", "level": self._header["level"], "msprobe": self._header}


def _by_rank_and_step(files: list[Path]) -> dict[int, list[tuple[int, Path]]]:
    """A process without a rank is named `rank` or `proc<pid>`, and counts as rank 0."""
    found: dict[int, dict[int, Path]] = {}
    for file in files:
        steps = found.setdefault(_number("rank", file.parent), {})
        if steps.setdefault(_number("step", file.parent.parent), file) != file:
            raise UsageError(
                f"{file.parent.parent} holds the dumps of several processes without a rank. "
                f"Name one, such as {file.parent}."
            )
    return {rank: sorted(steps.items()) for rank, steps in found.items()}


def _number(prefix: str, folder: Path) -> int:
    match = re.fullmatch(prefix + r"(\d+)", folder.name)
    return int(match[1]) if match else 0


def _read(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(file, str(error)) from None
    if not isinstance(content, dict):
        raise _damaged(file, "it holds no JSON object")
    return content


def _damaged(file: Path, reason: str) -> UsageError:
    return UsageError(
        f"{file} is damaged, or no msprobe statistics dump ({reason}). "
        "Restore it from a copy, or dump again."
    )


class _StepReader:
    def __init__(self, file: Path, against_ours: bool) -> None:
        self.data = _read(file)["data"]
        self.against_ours = against_ours
        construct, stack = file.with_name("construct.json"), file.with_name("stack.json")
        self.parents = _read(construct) if construct.exists() else {}
        self.sites = _sites(_read(stack)) if stack.exists() else {}
        self.gradients = self._parameter_gradients()

    def rows(self) -> list[Row]:
        rows = []
        for seq, (name, entry) in enumerate(self.data.items()):
            parts = _MODULE.fullmatch(name) or _API.fullmatch(name)
            if parts and parts["way"] != "parameters_grad":
                call = self._call(name, parts) | {"seq": seq}
                rows += [call | _tensor(*each) for each in self._slots(name, entry, call)]
        _mark_parameters(rows)
        return rows

    def _call(self, name: str, parts: re.Match[str]) -> Row:
        forward = parse_record(name).forward
        is_module = parts.re is _MODULE
        parent = self.parents.get(forward)
        owner = _MODULE.fullmatch(str(parent[0] if isinstance(parent, list) else parent))
        owner = parts if is_module else owner
        file, line = self.sites.get(forward, (None, 0))
        return {
            "name": name, "op": parts["op"], "phase": parts["way"], "file": file, "line": line,
            "kind": "module" if is_module else "api", "module": owner and (owner["path"] or ""),
        }  # fmt: skip

    def _slots(self, name: str, entry: Row, call: Row) -> Iterator[tuple[str, Row]]:
        # msprobe hooks only an API call's last autograd node, whose outputs are not the call's.
        partial = self.against_ours and call["kind"] == "api" and call["phase"] == "backward"
        for key, role in _ROLES.items():
            if not (partial and role == "output"):
                yield from _tensors(role, entry.get(key))
        if name.endswith(".backward.0"):
            for parameter, values in self.gradients.get(name.rsplit(".", 2)[0], {}).items():
                yield from _tensors("parameter_grad", {parameter: values[0]})

    def _parameter_gradients(self) -> dict[str, Row]:
        """The gradients of each module's parameters.

        msprobe records a parameter's whole gradient, and tensor_check each call's share of it. So
        against a tensor_check run, a parameter that several calls use is left out.
        """
        found = {}
        users = Counter(
            _identity(tensor)
            for entry in self.data.values()
            for _, tensor in _tensors("parameter", entry.get("parameters"))
            if tensor.get("Max") != tensor.get("Min")
        )
        for name, entry in self.data.items():
            owner, is_gradient, _ = name.partition(".parameters_grad")
            own = _tensors("parameter", self.data.get(f"{owner}.forward.0", {}).get("parameters"))
            shared = f"{owner}.forward.1" in self.data or any(
                users[_identity(t)] > 1 for _, t in own
            )
            if is_gradient and not (shared and self.against_ours):
                found[owner] = {key: values for key, values in entry.items() if values}
        return found


def _tensors(slot: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Row]]:
    if isinstance(value, dict) and "shape" in value and "dtype" in value:
        yield (slot if depth else f"{slot}.0"), value
    elif isinstance(value, dict | list) and depth < MAX_NESTING:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(f"{slot}.{key}", item, depth + 1)


def _identity(tensor: Row) -> str:
    """A dump has no hashes, so a tensor's statistics identify it from call to call."""
    keys = ("dtype", "Max", "Min", "Mean", "Norm")
    return repr([math.prod(tensor["shape"]), *(tensor.get(key) for key in keys)])


def _tensor(slot: str, tensor: Row) -> Row:
    given = {key: tensor.get(key.capitalize()) for key in STATISTICS}
    values = {key: math.nan if value is None else float(value) for key, value in given.items()}
    numel, extremes = math.prod(tensor["shape"]), [values["min"], values["max"]]
    has_nan = any(given[key] is not None and math.isnan(values[key]) for key in ("min", "max"))
    return {
        "slot": slot,
        "dtype": dtype_info(str(tensor["dtype"]).lower()).name,
        "shape": tuple(int(size) for size in tensor["shape"]),
        "numel": numel,
        "hash": _identity(tensor),
        "num_nan": has_nan,
        "num_inf": any(map(math.isinf, extremes)),
        "trained": tensor.get("requires_grad"),
        **{key: value if math.isfinite(value) else math.nan for key, value in values.items()},
    }


def _mark_parameters(rows: list[Row]) -> None:
    """Old versions list no parameters, and none marks them among an API call's inputs."""
    listed = {row["hash"] for row in rows if parse_slot(row["slot"]).role == "parameter"}
    forwards = (row for row in rows if row["phase"] == "forward")
    made = {row["hash"] for row in forwards if parse_slot(row["slot"]).is_result}
    for row in rows:
        takes_weights = row["kind"] == "api" and _HAS_WEIGHTS.fullmatch(row["op"])
        is_weight = takes_weights and row["slot"] != "input.0"
        is_leaf = row["trained"] and row["phase"] == "forward" and row["hash"] not in made
        row["parameter"] = parse_slot(row["slot"]).role == "parameter" or bool(
            is_leaf and (row["hash"] in listed or is_weight)
        )
        row["uninitialized"] = (
            op_info(row["op"], parse_record(row["name"]).family).role == "allocate"
        )


def _sites(stacks: Row) -> dict[str, tuple[str | None, int]]:
    """Old versions map a name to its frames, and new ones a number to [names, frames]."""
    sites = {}
    for key, value in stacks.items():
        names, frames = value if value and isinstance(value[0], list) else ([key], value or [])
        matches = filter(None, map(_FRAME.match, frames))
        own = next((frame for frame in matches if not _LIBRARY.search(frame[1])), None)
        sites.update(dict.fromkeys(names, (own[1], int(own[2])) if own else (None, 0)))
    return sites


def _columns(rows: list[Row], step: int) -> Columns:
    kinds = ((TEXTS, object, None), (COUNTS, np.int64, 0), (STATISTICS, float, 0), (FLAGS, bool, 0))
    columns = {
        key: np.array([row.get(key, blank) for row in rows], dtype)
        for keys, dtype, blank in kinds
        for key in keys
    }
    columns["shape"] = np.fromiter((row["shape"] for row in rows), object)
    columns["step"][:] = step
    return columns
