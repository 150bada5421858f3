"""Times the candidate and the reference in turn, so that a drifting machine slows both alike."""

import contextlib
import math
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from probe_op_check.outcome import Outcome, skipped
from probe_op_check.worker.evaluate import Invocation, Placer, error_text, flatten, raised
from probe_op_check.worker.inputs import Inputs, describe
from probe_op_check.worker.load import Operator

WARM_UP_CALLS = 3
MIN_ROUNDS, MAX_ROUNDS = 5, 21
SAMPLE_SECONDS = 0.002
SECONDS_PER_ROW = 0.4


class _Leaves(Placer):
    """Passes the leaves themselves, so that backward times nothing but the operator."""

    def argument(self, name: str, leaf: torch.Tensor) -> torch.Tensor:
        return leaf


class _Stopwatch:
    def __init__(
        self, operator: Operator, inputs: Inputs, role: str, phase: str, ddp: bool
    ) -> None:
        self._call = Invocation(operator, _Leaves(inputs), role)
        self._phase = phase
        self._device = inputs.device
        self._upstream: dict[str, torch.Tensor] = {}
        if ddp and isinstance(self._call.function, nn.Module):
            self._call.function = nn.parallel.DistributedDataParallel(self._call.function)

    @property
    def has_work(self) -> bool:
        return self._phase == "forward" or bool(self._upstream)

    def warm_up(self) -> None:
        for _ in range(WARM_UP_CALLS):
            self.seconds(1)

    def seconds(self, calls: int) -> float:
        """The mean time of a call."""
        self._call.announce(self._phase)
        step: Callable[[], Any] = self._call if self._phase == "forward" else self._with_backward
        with torch.set_grad_enabled(self._phase == "backward"):
            start = self._now()
            for _ in range(calls):
                step()
            return (self._now() - start) / calls

    def _with_backward(self) -> None:
        outputs = flatten(self._call())
        ends = {k: v for k, v in outputs.items() if torch.is_tensor(v) and v.requires_grad}
        if not self._upstream:
            self._upstream = {k: self._call.placer.upstream(k, v) for k, v in ends.items()}
        torch.autograd.backward(list(ends.values()), list(self._upstream.values()))
        for leaf in self._call.leaves.values():
            leaf.grad = None

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()


def measure(inputs: Inputs, ddp: bool) -> Outcome:
    subject, outcome = inputs.subject, Outcome()
    operators = {"reference": subject.reference, "candidate": subject.candidate}
    for phase in ("forward", "backward") if subject.options.backward else ("forward",):
        watches = {}
        for role, operator in operators.items():
            try:
                if operator is not None:
                    watches[role] = _Stopwatch(operator, inputs, role, phase, ddp)
                    watches[role].warm_up()
            except Exception as error:
                if role == "candidate" and subject.reference is not None:
                    return raised(error, phase)
                reason = f"the {role} raises {error_text(error)}"
                outcome.gaps.append(f"backward was not timed, as {reason}")
                return outcome if outcome.timings else skipped(reason)
        if all(watch.has_work for watch in watches.values()):
            row = {"phase": phase, "case": describe(subject, inputs.case)}
            outcome.timings.append(row | _summary(_interleave(watches, ddp)))
    return outcome


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        name_of = getattr(torch.get_device_module(device), "get_device_name", str)
        return name_of(device)
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    threads = torch.get_num_threads()
    return f"{name} (CPU, {threads} thread{'s' * (threads > 1)})"


def _interleave(watches: dict[str, _Stopwatch], ddp: bool) -> dict[str, list[float]]:
    once = torch.tensor([watch.seconds(1) for watch in watches.values()])
    if ddp:  # Every rank must make the same number of calls.
        torch.distributed.all_reduce(once, torch.distributed.ReduceOp.MAX)
    calls = {k: math.ceil(SAMPLE_SECONDS / v) for k, v in zip(watches, once.tolist(), strict=True)}
    rounds = int(SECONDS_PER_ROW / once.clamp(min=SAMPLE_SECONDS).sum())
    samples: dict[str, list[float]] = {role: [] for role in watches}
    for index in range(min(max(rounds, MIN_ROUNDS), MAX_ROUNDS)):
        for role in sorted(watches, reverse=bool(index % 2)):
            samples[role].append(watches[role].seconds(calls[role]))
    return samples


def _summary(samples: dict[str, list[float]]) -> dict[str, float]:
    summary = {role: statistics.median(seconds) for role, seconds in samples.items()}
    if "reference" in samples:
        pairs = zip(samples["reference"], samples["candidate"], strict=True)
        quartiles = statistics.quantiles([a / b for a, b in pairs], method="inclusive")
        summary |= dict(zip(("low", "speedup", "high"), quartiles, strict=True))
    return summary
