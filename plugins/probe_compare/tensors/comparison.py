"""Goes through two recordings rank by rank and step by step, and collects what is found."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from probe_compare.inputs.records import Columns, Step, by_step, with_calls
from probe_compare.inputs.saved_tensors import SavedTensors
from probe_compare.options import Options
from probe_compare.outcome.judge import OutcomeJudge
from probe_compare.outcome.pairing import nearest
from probe_compare.tensors import align, table
from probe_compare.tensors.findings import PlacedFinding, RankJudge
from probe_compare.tensors.measure import measure, undo_loss_scale
from probe_compare.tensors.noise import noise_of
from probe_compare.tensors.tolerance import allow_tf32
from probe_compare.tensors.totals import Totals


@dataclass
class RunComparison:
    """Compares the calls of the steps in which both sides cut their batch alike."""

    outcome: OutcomeJudge
    options: Options
    on_progress: Callable[[float], None]
    totals: Totals = field(default_factory=Totals)
    found: list[PlacedFinding] = field(default_factory=list)
    lone_steps: dict[int, dict[int, list[int]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )
    loss_scale: float | None = None

    def __post_init__(self) -> None:
        self.sides = self.outcome.sides
        baseline, candidate = self.sides.plain
        self.ranks = self.sides.ranks_of(0) if self.sides.same_world else []
        facts = baseline.facts(), candidate.facts()
        on_gpu = (each for each in facts if each.get("device", "cpu") != "cpu")
        self.gpu_precisions = {each.get("matmul_precision", "highest") for each in on_gpu}
        paths = baseline.path, candidate.path
        self.saved = None if self.sides.statistics_only else SavedTensors(*paths)

    def pieces(self) -> Iterator[Columns]:
        """Do the work, and yield the full table in pieces."""
        noisy = self.sides.noisy if self.outcome.limits.measured else ()
        for rank in self.ranks:
            judge = RankJudge(rank, self.outcome, self.saved)
            streams = [side.steps(rank) if side else None for side in (*self.sides.plain, *noisy)]
            for step, found in by_step(streams, lambda columns: int(columns["step"][0])):
                if (0 in found) != (1 in found):
                    self.lone_steps[int(1 in found)][rank].append(step)
                elif 0 in found and self.outcome.verdict(step).alike:
                    yield from self._compare_step(rank, found, judge)
                self._advance(rank, step)

    def _advance(self, rank: int, step: int) -> None:
        within_rank = min((step + 1) / max(self.sides.plain[1].step_count, 1), 1)
        self.on_progress((self.ranks.index(rank) + within_rank) / len(self.ranks))

    def _compare_step(
        self, rank: int, found: dict[int, Columns], judge: RankJudge
    ) -> Iterator[Columns]:
        noise = [noise_of(found[side], found.pop(side + 2, None)) for side in (0, 1)]
        a = with_calls(found[0], self.sides.kinds, self.outcome.pairing.path)
        b = with_calls(found[1], self.sides.kinds, str)
        if not a.calls and not b.calls:
            return
        alignment = align.align(a, b, self._scopes(a, b))
        alignment.homes = self._homes(a, b)
        self.loss_scale = undo_loss_scale(alignment) or self.loss_scale
        measures = measure(alignment, self.saved)
        measures.noise = np.maximum(noise[0][alignment.index_a], noise[1][alignment.index_b])
        measures.noise *= self.outcome.verdict(b.number).noise_share
        for precision in self.gpu_precisions:
            allow_tf32(measures, precision)
        parted_before = judge.parted
        new = [] if judge.parted else judge.step(measures)
        causes = [each.row for each in new if each.finding.reaches("high")]
        parted = parted_before or any(each.finding.kind == "random" for each in new)
        grades = table.grade(measures, self.options, causes, parted or judge.parted and not causes)
        self.found += new
        self.totals.add(rank, measures, grades, causes)
        yield from table.pieces(rank, measures, grades)

    def _homes(self, a: Step, b: Step) -> dict[str | None, str]:
        paths_a, paths_b = ({call.module or "" for call in step.calls} for step in (a, b))
        both = paths_a & paths_b
        return {path: nearest(path, both) for path in paths_a ^ paths_b}

    def _scopes(self, a: Step, b: Step) -> align.Token:
        if not self.sides.statistics_only:
            return align.by_module
        know_modules = all(any(call.module for call in step.calls) for step in (a, b))
        return align.by_submodule if know_modules else align.by_order
