"""Goes through two recordings rank by rank and step by step, and collects what is found."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from probe_compare.inputs.records import Columns, Recording, Step, with_calls
from probe_compare.inputs.saved_tensors import SavedTensors
from probe_compare.options import Options
from probe_compare.tensors import align, table
from probe_compare.tensors.findings import PlacedFinding, RankJudge
from probe_compare.tensors.measure import measure, undo_loss_scale
from probe_compare.tensors.tolerance import allow_tf32
from probe_compare.tensors.totals import Totals


@dataclass
class RunComparison:
    baseline: Recording
    candidate: Recording
    options: Options
    on_progress: Callable[[float], None]
    totals: Totals = field(default_factory=Totals)
    found: list[PlacedFinding] = field(default_factory=list)
    lone_steps: dict[str, dict[int, list[int]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )
    loss_scale: float | None = None

    def __post_init__(self) -> None:
        self.statistics_only = self.baseline.statistics_only or self.candidate.statistics_only
        self.kinds = self.baseline.kinds & self.candidate.kinds
        self.ranks = sorted(set(self.baseline.ranks) & set(self.candidate.ranks))
        facts = self.baseline.facts(), self.candidate.facts()
        on_gpu = (each for each in facts if each.get("device", "cpu") != "cpu")
        self.gpu_precisions = {each.get("matmul_precision", "highest") for each in on_gpu}
        paths = self.baseline.path, self.candidate.path
        self.saved = None if self.statistics_only else SavedTensors(*paths)

    def pieces(self) -> Iterator[Columns]:
        """Do the work, and yield the full table in pieces."""
        for rank in self.ranks:
            judge = RankJudge(rank, self.options, self.saved)
            for a, b in self._common_steps(rank):
                yield from self._compare_step(rank, a, b, judge)

    def _common_steps(self, rank: int) -> Iterator[tuple[Step, Step]]:
        sides = self.baseline.steps(rank), self.candidate.steps(rank)
        a, b = next(sides[0], None), next(sides[1], None)
        while a is not None or b is not None:
            if b is None or (a is not None and _number(a) < _number(b)):
                self._skip("baseline", rank, a)
                a = next(sides[0], None)
            elif a is None or _number(b) < _number(a):
                self._skip("candidate", rank, b)
                b = next(sides[1], None)
            else:
                yield (
                    with_calls(a, self.kinds, self.options.renamed),
                    with_calls(b, self.kinds, str),
                )
                self._advance(rank, _number(b))
                a, b = next(sides[0], None), next(sides[1], None)

    def _skip(self, side: str, rank: int, columns: Columns | None) -> None:
        if columns is not None:
            self.lone_steps[side][rank].append(_number(columns))

    def _advance(self, rank: int, step: int) -> None:
        within_rank = min((step + 1) / max(self.candidate.step_count, 1), 1)
        self.on_progress((self.ranks.index(rank) + within_rank) / len(self.ranks))

    def _compare_step(self, rank: int, a: Step, b: Step, judge: RankJudge) -> Iterator[Columns]:
        if not a.calls and not b.calls:
            return
        alignment = align.align(a, b, self._scopes(a, b))
        self.loss_scale = undo_loss_scale(alignment) or self.loss_scale
        measures = measure(alignment, self.saved)
        for precision in self.gpu_precisions:
            allow_tf32(measures, precision)
        parted_before = judge.parted
        found = [] if judge.parted else judge.step(measures)
        causes = [each.row for each in found if each.finding.reaches("high")]
        grades = table.grade(measures, self.options, causes, parted_before or _blurred(found))
        self.found += found
        self.totals.add(rank, measures, grades, causes)
        yield from table.pieces(rank, measures, grades)

    def _scopes(self, a: Step, b: Step) -> align.Token:
        if not self.statistics_only:
            return align.by_module
        know_modules = all(any(call.module for call in step.calls) for step in (a, b))
        return align.by_submodule if know_modules else align.by_order


def _number(columns: Columns) -> int:
    return int(columns["step"][0])


def _blurred(found: list[PlacedFinding]) -> bool:
    return any(each.finding.kind == "random" for each in found)
