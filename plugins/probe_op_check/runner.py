"""Takes one suite through its cases: runs them, shrinks each cause of failure, and times it."""

import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from probe_op_check.cases.case import Case
from probe_op_check.options import Options
from probe_op_check.outcome import Outcome, skipped
from probe_op_check.pool import Pool, WorkerLost

# Once one case has hung for the whole timeout, the others get less, so that the job ends.
SHORT_TIMEOUT = 2.0
SHRINK_SECONDS = 15.0
MAX_SHRUNK_CAUSES = 20
# Larger default sizes are left out after one whose call takes this long.
SLOW_CALL_SECONDS = 0.1


@dataclass
class CaseResult:
    label: str
    case: Case
    outcome: Outcome


@dataclass
class FailureGroup:
    """Failures that look alike, and the smallest case that fails in their way."""

    failures: list[CaseResult]
    smallest: CaseResult
    description: dict[str, Any]


@dataclass
class SuiteResult:
    """A suite's description, which a worker gives, and the results of its cases."""

    name: str
    suite: str | None
    has_reference: bool
    site: tuple[str | None, int | None]
    device: str
    grid_size: int
    tried: list[CaseResult] = field(default_factory=list)
    timed: list[CaseResult] = field(default_factory=list)
    causes: list[FailureGroup] = field(default_factory=list)

    @property
    def unsharded(self) -> list[CaseResult]:
        return [each for each in self.tried if not each.case.mesh]

    @property
    def sharded(self) -> list[CaseResult]:
        return [each for each in self.tried if each.case.mesh]


def check_all(pool: Pool, options: Options) -> list[SuiteResult]:
    plans = pool.ask(0, options.timeout + 60, do="plan")[0]
    return [_Checker(pool, options, index, plan).run() for index, plan in enumerate(plans)]


class _Checker:
    def __init__(self, pool: Pool, options: Options, index: int, plan: dict[str, Any]) -> None:
        self._pool = pool
        self._options = options
        self._index = index
        self._cases: dict[str, str] = plan.pop("cases")
        self._timed: list[str] = plan.pop("timed")
        self._checked = SuiteResult(**plan)
        self._hung: set[str] = set()
        self._outcomes: dict[str, Outcome] = {}

    def run(self) -> SuiteResult:
        checked = self._checked
        checked.tried = [self._try(label, Case.parse(x)) for x, label in self._cases.items()]
        for rank, failures in enumerate(self._groups()):
            smallest = min(failures, key=lambda each: each.case.weight)
            if rank < MAX_SHRUNK_CAUSES and not self._options.case:
                smallest = self._shrink(smallest)
            checked.causes.append(self._cause(failures, smallest))
        self._time()
        return checked

    def _try(self, label: str, case: Case) -> CaseResult:
        if label in self._hung:
            return CaseResult(label, case, skipped("a case of the same kind hung"))
        outcome = self._check(case)
        if outcome.kind == "hang":
            self._hung.add(label)
        return CaseResult(label, case, outcome)

    def _check(self, case: Case) -> Outcome:
        if str(case) not in self._outcomes:
            self._outcomes[str(case)] = self._ask("check", case, case.ranks)
        return self._outcomes[str(case)]

    def _ask(self, request: str, case: Case, ranks: int) -> Outcome:
        timeout = self._options.timeout
        if self._hung and request == "check":
            timeout = min(timeout, max(SHORT_TIMEOUT, 5 * self._pool.slowest_call))
        try:
            answers = self._pool.ask(
                ranks, timeout, do=request, subject=self._index, case=str(case)
            )
        except WorkerLost as lost:
            return _outcome_of(lost)
        outcomes = {rank: Outcome(**answer) for rank, answer in enumerate(answers) if answer}
        rank = max(outcomes, key=lambda each: outcomes[each].failed)
        # Ranks that disagree may be out of step, and an error can leave a GPU's context unusable.
        disagree = len({each.cause for each in outcomes.values()}) > 1
        if disagree or (outcomes[rank].kind == "error" and self._options.device != "cpu"):
            self._pool.dismiss(ranks)
        return replace(outcomes[rank], rank=rank if disagree or None in answers else None)

    def _groups(self) -> list[list[CaseResult]]:
        """Group the failures by cause. Fewer ranks come first, and forward before backward."""
        failures = [each for each in self._checked.tried if each.outcome.failed]
        wrong = {x.outcome.signature for x in failures if x.outcome.kind == "wrong_gradient"}
        groups = defaultdict(list)
        for each in failures:
            if each.outcome.kind == "half_overflow" and each.outcome.signature in wrong:
                continue  # An effect of the wrong gradient.
            # A failure that goes away on contiguous inputs has a cause of its own.
            contiguous = self._outcomes.get(str(each.case.without(".layout")), each.outcome)
            groups[bool(each.case.mesh), each.outcome.cause, contiguous.failed].append(each)
        return sorted(
            groups.values(), key=lambda x: (x[0].case.ranks, x[0].outcome.phase != "forward")
        )

    def _shrink(self, failure: CaseResult) -> CaseResult:
        deadline = time.monotonic() + SHRINK_SECONDS
        simpler = failure.case.simpler()
        while time.monotonic() < deadline and (case := next(simpler, None)):
            outcome = self._check(case)
            if outcome.failed and outcome.cause == failure.outcome.cause:
                failure, simpler = CaseResult(failure.label, case, outcome), case.simpler()
        return failure

    def _cause(self, failures: list[CaseResult], smallest: CaseResult) -> FailureGroup:
        request = {"do": "describe", "subject": self._index, "case": str(smallest.case)}
        return FailureGroup(
            failures, smallest, self._pool.ask(0, self._options.timeout + 60, **request)[0]
        )

    def _time(self) -> None:
        checked, reason = self._checked, None
        if all(
            each.outcome.status == "skip" or each.outcome.kind == "hang" for each in checked.tried
        ):
            reason = "no case ran to its end"
        for case in map(Case.parse, self._timed):
            outcome = (
                skipped(reason) if reason else self._ask("time", case, self._options.ddp_ranks)
            )
            timed = CaseResult("timed sizes", case, outcome)
            checked.timed.append(timed)
            if outcome.failed and not checked.causes:  # An earlier cause would explain it.
                checked.causes.append(self._cause([timed], timed))
            if not self._options.sizes and _is_slow(outcome):
                reason = "a smaller size was already slow (task.sizes times any size)"


def _outcome_of(lost: WorkerLost) -> Outcome:
    if lost.role != "candidate":
        return Outcome("skip", lost.kind, message=f"the process {lost.ending} in the {lost.role}")
    verb = "crashes" if lost.kind == "crash" else "hangs"
    signature = f"{lost.ending} {lost.site}" if lost.kind == "crash" else ""
    message = f"{verb}: the process {lost.ending}"
    return Outcome("fail", lost.kind, lost.phase, message, signature, *lost.site)


def _is_slow(outcome: Outcome) -> bool:
    seconds = [row.get(role, 0) for row in outcome.timings for role in ("candidate", "reference")]
    return outcome.kind == "hang" or max(seconds, default=0) > SLOW_CALL_SECONDS
