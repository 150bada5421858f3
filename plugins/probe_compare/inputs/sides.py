"""The recordings that a comparison reads, and what is known of them before it starts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from probe_compare.inputs.msprobe import Dump
from probe_compare.inputs.outcomes import has_outcomes
from probe_compare.inputs.records import Recording
from probe_compare.inputs.resuming import resumed_shifts
from probe_compare.inputs.stored_run import StoredRun
from probe_runner.plugin import Run, dtype_info, op_info

_FLOAT32, _FLOAT16 = dtype_info("float32").eps, dtype_info("float16").eps


@dataclass
class Sides:
    """`noisy` has each side's run with rounding-sized noise, where there is one."""

    plain: tuple[Recording, Recording]
    noisy: tuple[StoredRun | None, StoredRun | None] = (None, None)

    @classmethod
    def open(cls, a: Run | Path, b: Run | Path, noisy: list[Run | None]) -> "Sides":
        shifts = resumed_shifts(a, b) if isinstance(a, Run) and isinstance(b, Run) else (0, 0)
        x, y = (
            StoredRun(side, shift) if isinstance(side, Run) else Dump(side, isinstance(other, Run))
            for side, other, shift in zip((a, b), (b, a), shifts, strict=True)
        )
        noisy_x, noisy_y = (
            StoredRun(run, by) if run else None for run, by in zip(noisy, shifts, strict=True)
        )
        return cls((x, y), (noisy_x, noisy_y))

    @cached_property
    def runs(self) -> list[Run]:
        return [side.run for side in self.plain if isinstance(side, StoredRun)]

    @property
    def kinds(self) -> set[str]:
        return self.plain[0].kinds & self.plain[1].kinds

    @property
    def statistics_only(self) -> bool:
        return any(side.statistics_only for side in self.plain)

    @cached_property
    def stored(self) -> bool:
        """Whether both sides recorded their outcomes."""
        return all(map(has_outcomes, self.plain))

    @cached_property
    def measured(self) -> bool:
        """Whether noise reached a weight. It cannot in compiled code, or without modules."""
        pairs = zip(self.plain, self.noisy, strict=True)
        return any(
            noisy and isinstance(plain, StoredRun) and not same_outcomes(plain.run, noisy.run)
            for plain, noisy in pairs
        )

    @cached_property
    def worlds(self) -> list[int]:
        return [
            max((each.state.world_size for each in run.processes), default=1) for run in self.runs
        ]

    @property
    def same_world(self) -> bool:
        return not self.stored or self.worlds[0] == self.worlds[1]

    def ranks_of(self, side: int) -> list[int]:
        """Ranks pair by number if both runs have as many. Otherwise a side's ranks are joined."""
        if not self.same_world:
            return self.plain[side].ranks
        return sorted(set(self.plain[0].ranks) & set(self.plain[1].ranks))

    @property
    def paths_differ(self) -> bool:
        return len({frozenset(run.modules) for run in self.runs}) != 1 or self.statistics_only

    @cached_property
    def eps(self) -> float:
        dumps = (side for side in self.plain if isinstance(side, Dump))
        dtypes = {
            dtype
            for dump in dumps
            for dtype in next(dump.steps(dump.ranks[0]), {}).get("dtype", ())
        }
        return max([coarsest_eps(self.runs), *(dtype_info(each).eps for each in dtypes)])


def coarsest_eps(runs: list[Run]) -> float:
    """The epsilon of the narrowest dtype that these runs compute in."""
    return max((eps for run in runs for eps in _precisions(run)), default=0) or _FLOAT32


def _precisions(run: Run) -> Iterator[float]:
    calls = run.table("calls", ["op", "inputs", "outputs"]).drop_duplicates()
    for dtypes in {*calls["inputs"], *calls["outputs"]}:
        yield from (dtype_info(name).eps for name in dtypes.split(", "))
    if run.environment.get("device", "cpu") != "cpu":
        # A GPU may compute float32 products with float16's precision: cuDNN does so by default.
        convolves = run.level == "L0" or any(op_info(op, "Torch").convolves for op in calls["op"])
        if convolves or run.environment.get("matmul_precision", "highest") != "highest":
            yield _FLOAT16


def same_outcomes(a: Run, b: Run) -> bool:
    """Whether two runs gave the same bits, in every step."""
    x, y = (run.table("outcomes", ["step", "hash"]) for run in (a, b))
    return bool(x.equals(y))
