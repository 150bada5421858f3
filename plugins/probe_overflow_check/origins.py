"""Keeps each birth until its fate is known, and reports it as an origin or as absorbed."""

import inspect
import shlex

from probe_overflow_check import messages
from probe_overflow_check.options import Options
from probe_overflow_check.trails import Birth, Kind, Labels, OpSite, Trail
from probe_runner.observing import Call, Session, unobserved
from probe_runner.plugin import Finding

_MAX_UNSETTLED = 10_000
# A GradScaler halves its scale at each skip. After this many in a row, the scale is not the cause.
_SKIPS_TO_BLAME = 30
# A lower scale cures only an overflow, so any other cause is blamed if a run ends on this many.
_SKIPS_TO_BLAME_AT_END = 5


class Origins:
    """Holds the births whose fate is open, and the findings about the others.

    unsettled       recent births, which are not yet counted as harmless
    found           the births that were reported as origins
    inference_only  whether the run has had no backward so far
    unabsorbed      in such a run, the settled accidents that no kernel had absorbed
    """

    def __init__(self, session: Session, options: Options, labels: Labels) -> None:
        self._session = session
        self._options = options
        self._labels = labels
        self._level = session.settings.level
        self.unsettled: list[Birth] = []
        self.found: dict[OpSite, Birth] = {}
        self._findings: dict[OpSite, Finding] = {}
        self._harmless: dict[OpSite, Finding] = {}
        self._harmful: set[OpSite] = set()
        self._skips = ScalerSkips(session)
        self.inference_only = True
        self.unabsorbed: dict[OpSite, Birth] = {}

    @property
    def awaits_absorption(self) -> bool:
        return bool(self.unsettled or self.inference_only and self.unabsorbed)

    @property
    def full(self) -> bool:
        return sum(map(self._counts, self._findings.values())) >= self._options.limit

    def _counts(self, finding: Finding) -> bool:
        if finding.kind == "received":  # Only the rank that sent it knows if its origin is ignored.
            kinds = [entry.partition("@")[0].strip() for entry in self._session.settings.ignore]
            return "origin" not in kinds
        return not self._session.ignores(finding)

    def born(self, birth: Birth) -> None:
        if len(self.unsettled) >= _MAX_UNSETTLED:  # In a script with no steps, nothing else does.
            self.settle()
        self.unsettled.append(birth)
        birth.in_model = self.inference_only and self._runs_in_model(birth.call)

    def _runs_in_model(self, call: Call) -> bool:
        """Whether a module is being called, or one of its methods, such as `model.encode`."""
        if call.module is not None or _is_compiled(call):
            return True
        kinds = {type(module) for _, module in self._session.modules()}
        for file, _, function in call.site.stack:
            methods = (inspect.unwrap(getattr(kind, function, len)) for kind in kinds)
            codes = (getattr(method, "__code__", None) for method in methods)
            if function != "__init__" and any(code and code.co_filename == file for code in codes):
                return True
        return False

    def origin_at(self, forward: Call) -> Birth | None:
        """The origin that this step's forward made at the site of `forward`, if there is one."""
        for birth in self.unsettled:
            if birth.reached_sink and birth.call.site is forward.site and birth.phase == "forward":
                return birth
        return None

    def suspects(self) -> list[Birth]:
        """This step's accidents that nothing has absorbed, from sites not known to be harmless."""
        return [
            birth
            for birth in self.unsettled
            if birth.kind is Kind.ACCIDENT
            and not (birth.routine or birth.absorbed_by)
            and birth.op_site not in self._labels.survived
        ]

    def has_harmed(self, birth: Birth) -> bool:
        return birth.op_site in self._harmful or birth.op_site in self.found

    def harmed(self, birth: Birth, what: str, share: float) -> None:
        """An overflow has vanished, and left this share of the values in `what` wrong."""
        if not self.has_harmed(birth):
            op_site = birth.op_site
            self._harmful.add(op_site)
            count = self._harmless[op_site].details["count"] if op_site in self._harmless else 0
            self._harmless[op_site] = messages.harmful(birth, what, share, self._level, count)
            self._session.report(self._harmless[op_site], op_site)

    def constant_in_output(self, birth: Birth) -> None:
        op_site = birth.op_site
        if birth.call.selected and op_site not in self.found:
            if op_site not in self._harmless:
                self._harmless[op_site] = messages.constant_in_output(birth, self._level)
            self._count(self._harmless, op_site)

    def reached(self, trails: list[Trail], sink: str) -> None:
        """Report the first of these ranked trails, and any other from an accident or data."""
        for index, trail in enumerate(trails):
            birth = trail.birth
            if birth.reached_sink or index and birth.kind > Kind.DATA:
                continue
            birth.reached_sink = True
            if not birth.call.selected:
                self._session.note(
                    f"A non-finite value reached {sink} from outside scope, include and exclude. "
                    "Run without them to find its origin."
                )
            elif birth.op_site in self.found:
                self._count(self._findings, birth.op_site)
            elif not self.full:
                self._add_origin(trail, sink)
            else:
                self._session.note(
                    "There were more origins. task.max_findings=unlimited lists all."
                )

    def _add_origin(self, trail: Trail, sink: str) -> None:
        birth, session = trail.birth, self._session
        finding = messages.origin(trail, sink, session.step, session.settings)
        self.found[birth.op_site], self._findings[birth.op_site] = birth, finding
        self._save_repro(birth, finding)
        self._harmless.pop(birth.op_site, None)
        session.retract(birth.op_site)
        session.report(finding, birth.op_site)
        if self.full and self._options.stop:
            session.stop(finding.message)

    def _save_repro(self, birth: Birth, finding: Finding) -> None:
        reproducer = birth.reproducer
        if reproducer is None:
            return
        if reproducer.why_missing:
            finding.details["no_repro"] = reproducer.why_missing
            return
        try:
            with unobserved():
                script = reproducer.write(self._session.folder() / f"origin{len(self.found)}")
        except Exception as error:  # A failed device, a full disk or an odd dtype.
            finding.details["no_repro"] = f"its inputs could not be saved: {error}"[:200]
            return
        finding.details.update(repro=str(script), command=f"python {shlex.quote(str(script))}")

    def _count(self, findings: dict[OpSite, Finding], op_site: OpSite) -> None:
        findings[op_site].details["count"] += 1
        self._session.report(findings[op_site], op_site)

    def updated(self, skipped: bool) -> None:
        step = self._session.step
        gradients = [each for each in self.unsettled if _is_gradient_of(each, step)]
        if skipped:
            self.unsettled = [each for each in self.unsettled if not _is_gradient_of(each, step)]
        self._blame_skips(self._skips.updated(skipped, gradients))

    def _blame_skips(self, culprit: Birth | None) -> None:
        if culprit is not None:
            sink = f"a GradScaler, which skipped {self._skips.in_a_row} steps in a row"
            self.reached([Trail(culprit)], sink)

    def settle(self, step: int | None = None) -> None:
        """At a step's end, whatever has reached no sink counts as harmless until it does.

        Births in this step's gradients stay open for another step, since a GradScaler may still
        skip the update of a second optimizer.
        """
        births = self.unsettled
        self.unsettled = [each for each in births if _is_gradient_of(each, step)]
        for birth in births:
            if not (birth.reached_sink or _is_gradient_of(birth, step)) and birth.call.selected:
                self._count_as_harmless(birth)

    def _count_as_harmless(self, birth: Birth) -> None:
        op_site = birth.op_site
        self._labels.survived.add(op_site)
        if op_site in self._harmful and op_site not in self.found:
            self._count(self._harmless, op_site)
            return
        if op_site in self.found or birth.internal and not birth.sent:
            return
        # A value that was sent may have harmed another rank. Keep the latest for `analyze`.
        if op_site not in self._harmless or birth.sent and birth.operands is not None:
            count = self._harmless[op_site].details["count"] if op_site in self._harmless else 0
            self._harmless[op_site] = messages.harmless(birth, self._level, count)
        self._count(self._harmless, op_site)
        if birth.absorbed_by is None and not birth.routine and self.inference_only:
            self.unabsorbed.setdefault(op_site, birth)

    def finish(self) -> None:
        self._blame_skips(self._skips.culprit_at_end())
        self.settle()


def _is_compiled(call: Call | None) -> bool:
    return call is not None and (call.family == "Compiled" or _is_compiled(call.parent))


def _is_gradient_of(birth: Birth, step: int | None) -> bool:
    return birth.call.step == step and birth.phase in ("backward", "optimizer")


class ScalerSkips:
    """Counts a GradScaler's skipped steps, which are harmless unless it never recovers."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._total = self._applied = self.in_a_row = 0
        self._suspect: Birth | None = None

    def updated(self, skipped: bool, births: list[Birth]) -> Birth | None:
        """Count one update. After too many skips in a row, return the birth that caused them."""
        if not skipped:
            self._applied += 1
            self.in_a_row, self._suspect = 0, None
            return None
        self._total += 1
        self.in_a_row += 1
        if not _is_incurable(self._suspect):
            self._suspect = next((each for each in births if not each.internal), self._suspect)
        self._session.report(messages.skips(self._total, self._session.step), "skips")
        return self._suspect if self.in_a_row == _SKIPS_TO_BLAME else None

    def culprit_at_end(self) -> Birth | None:
        if self._total and not self._applied:
            self._session.note(f"A GradScaler skipped all {self._total} steps: no update was seen.")
        stuck = not self._applied or self.in_a_row >= _SKIPS_TO_BLAME_AT_END
        return self._suspect if stuck and _is_incurable(self._suspect) else None


def _is_incurable(birth: Birth | None) -> bool:
    return bool(birth and birth.diagnosis and not birth.diagnosis.is_overflow)
