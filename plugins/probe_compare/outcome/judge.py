"""Goes through the steps, and finds the first whose outcome differs by more than rounding."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from probe_compare.inputs.outcomes import Outcome, module_outputs, read_outcomes
from probe_compare.inputs.records import by_step
from probe_compare.inputs.sides import Sides
from probe_compare.inputs.values import Value, holds_copies, pooled, row_errors, statistics_error
from probe_compare.options import Options
from probe_compare.outcome import gaps as measuring
from probe_compare.outcome.gaps import Gap, Side
from probe_compare.outcome.limits import LEAP, Limits, by_role, overall, typical
from probe_compare.outcome.pairing import REORDERED, Group, Pairing
from probe_compare.tensors.tolerance import Rounding

# After this many steps that were not compared, weights may have drifted apart by rounding alone.
FEW_STEPS = 20
# The most steps of inference whose rows are looked for in each other.
MAX_POOLED_STEPS = 256

EVERY_PHASE = ("forward", "backward", "optimizer")


@dataclass
class Fault:
    """Tensors of one step that differ beyond doubt, the worst first, out of `total` of their role.

    `kind` is `weights`, `missing`, `data`, `results`, `update` or `state`. For a state, `history`
    has its error in each step, also after this one. `place` is the loss, or for `data` the input.
    `earlier` is the typical error before this step.
    """

    kind: str
    step: int
    gaps: list[Gap]
    total: int
    factor: float | None = None
    history: dict[int, float] = field(default_factory=dict)
    place: Value | None = None
    earlier: float = 0.0

    @property
    def is_scaled_gradient(self) -> bool:
        return self.kind == "results" and self.factor is not None


@dataclass
class StepVerdict:
    """`figures` has the error and the noise of each role.

    `differs` says that the outcome is further off than rounding usually puts it. `unseen` names
    the phases whose effects the outcome does not show, so that a call is judged by itself.
    """

    alike: bool
    figures: dict[str, tuple[float, float]]
    differs: bool = False
    forward_differs: bool = False
    same_data: bool = True
    unseen: tuple[str, ...] = ()
    trains: bool = False
    noise_share: float = 1.0


class OutcomeJudge:
    def __init__(self, sides: Sides, options: Options) -> None:
        self.sides, self.options = sides, options
        self.pairing = Pairing(options.renamed)
        self.limits = Limits(options, sides.eps, sides.measured)
        self.steps: dict[int, StepVerdict] = {}
        self.fault: Fault | None = None
        self.late_start: Fault | None = None
        self.other_weights: Fault | None = None
        self.unused_output: tuple[int, Gap] | None = None
        self.skipped: tuple[int, int] | None = None
        self.pooled_steps: set[int] = set()
        self.lone_steps: tuple[list[int], list[int]] = [], []
        self.by_statistics: set[str] = set()
        self._states = measuring.States()
        self._histories: dict[str, dict[int, float]] = defaultdict(dict)
        self._inference: tuple[list[Side], list[Side]] = [], []

    def verdict(self, step: int) -> StepVerdict:
        """A script with no outcome at all, such as one without models, is judged by its calls."""
        if step in self.steps:
            return self.steps[step]
        if self.sides.stored and self.steps:  # It is what follows the last update.
            return StepVerdict(self.sides.same_world, {}, trains=True)
        return StepVerdict(True, {}, unseen=EVERY_PHASE)

    def rows(self) -> Iterator[tuple[int, Gap, float]]:
        """Do the work, and yield each tensor's step, gap and limit."""
        for step, a, b in self._steps():
            for side, kept in zip((a, b), self._inference, strict=True):
                if side and not side.plain["loss"] and len(kept) < MAX_POOLED_STEPS:
                    kept.append(side)
            if a and b:
                yield from self._step(step, a, b)
            else:
                self.lone_steps[a is None].append(step)
        if any(not each.alike and not each.trains for each in self.steps.values()):
            yield from self._pooled_inference()

    def _steps(self) -> Iterator[tuple[int, Side | None, Side | None]]:
        sides = self.sides
        streams = [
            read_outcomes(side, sides.ranks_of(index % 2), sides.stored) if side else None
            for index, side in enumerate((*sides.plain, *sides.noisy))
        ]
        for step, found in by_step(streams, lambda each: each.step):
            a, b = (Side(found[i], found.get(i + 2)) if i in found else None for i in (0, 1))
            if a or b:
                yield step, a, b

    def _step(self, step: int, a: Side, b: Side) -> Iterator[tuple[int, Gap, float]]:
        at_start = self._pair(step, a, b)
        alike = self.sides.same_world and measuring.batches_alike(a.plain, b.plain)
        trains = bool(a.plain["loss"] and b.plain["loss"])
        gaps = measuring.of_step(a, b, self.pairing, alike) if alike or trains else []
        gaps += self._states.gaps(a, b, self.pairing) if alike else ()
        verdict = self.steps[step] = StepVerdict(alike, _figures(gaps), trains=trains)
        verdict.same_data = alike or self._same_data(a.plain, b.plain)
        verdict.unseen = _unseen(b.plain, gaps) if self.sides.stored else EVERY_PHASE
        if a.plain.skipped != b.plain.skipped and self.skipped is None and self.fault is None:
            self.skipped = step, int(b.plain.skipped)
        judged = self.fault is None and self.skipped is None
        missing = self._missing(step, a, b) if judged else None
        yield from self._judge(step, gaps, verdict, (at_start or missing) if judged else None)
        if self.fault and self.fault.step == step:
            places = measuring.inputs(b.plain) if self.fault.kind == "data" else b.plain.all("loss")
            self.fault.place = next(iter(places), None)

    def _judge(
        self, step: int, gaps: list[Gap], verdict: StepVerdict, known: Fault | None
    ) -> Iterator[tuple[int, Gap, float]]:
        self.limits.begin_step(gaps, verdict.alike)
        verdict.noise_share = self.limits.noise_share
        limits = [self.limits.of(gap) for gap in gaps]
        # One small gradient proves nothing while all of them together agree to the last digit.
        calm = verdict.figures.get("gradient", (0.0, 0.0))[0] < self.limits.eps
        roles = ("output", "loss") if calm else ("output", "loss", "gradient")
        for gap, (low, high) in zip(gaps, limits, strict=True):
            verdict.differs |= gap.decides and gap.error > low and gap.role in roles
            verdict.forward_differs |= gap.role == "output" and gap.error > low
            if gap.role == "state":
                self._histories[gap.value.name][step] = gap.error
            if gap.role == "gradient" and not gap.in_order and self.sides.stored:
                self.by_statistics.add(gap.value.name)
            yield step, gap, high
        excess = [
            (g.error / (high or 1), g)
            for g, (_, high) in zip(gaps, limits, strict=True)
            if g.error > high
        ]
        beyond = [gap for _, gap in sorted(excess, key=lambda each: -each[0])]
        if self.skipped is not None:
            verdict.differs, verdict.unseen = False, ()
        elif self.fault is None:
            self.fault = self._fault(step, gaps, beyond, verdict)
            self._weigh(known, step, gaps, verdict)
            verdict.differs |= self.fault is not None
            unused = (gap for gap in beyond if gap.role == "output" and gap.eps and verdict.alike)
            self.unused_output = self.unused_output or next(((step, gap) for gap in unused), None)
        if self.fault is None:
            self.limits.end_step(gaps)

    def _weigh(self, known: Fault | None, step: int, gaps: list[Gap], verdict: StepVerdict) -> None:
        """Other initial weights are the fault only once a result differs.

        They may be the same function in another form, as when a norm is folded into a convolution.
        """
        if known and (known.kind != "weights" or step or self.options.exact):
            self.fault = known
        elif weights := known or self.other_weights:
            outputs = by_role(gaps)["output"]
            agree = all(
                g.error <= max(self.limits.of(g).low, self.limits.rounding) for g in outputs
            )
            if self.fault or not agree or known and not outputs:
                self.fault = replace(weights, step=step)
            else:
                self.other_weights, verdict.differs = weights, False

    def _fault(
        self, step: int, gaps: list[Gap], beyond: list[Gap], verdict: StepVerdict
    ) -> Fault | None:
        limits, roles = self.limits, by_role(gaps)
        gradients, updates = roles["gradient"], roles["update"]
        odd = by_role([gap for gap in beyond if gap.decides])
        if self.sides.stored:  # Records hold each call's share of a gradient, and not their sum.
            factor = None if verdict.forward_differs else limits.common_factor(gradients)
            results = odd["output"] + odd["gradient"] + odd["loss"]
            if results or factor or limits.are_far_off(gradients, verdict.forward_differs):
                kind, results = "results" if verdict.same_data else "data", results or gradients
                return Fault(kind, step, results, len(gradients), factor, earlier=limits.earlier)
        if moved := limits.odd_updates(updates, gradients):
            return Fault("update", step, moved, len(updates), limits.common_factor(updates))
        if states := odd["state"]:
            history = self._histories[states[0].value.name]
            return Fault("state", step, states, len(self._histories), history=history)
        return None

    def _pair(self, step: int, a: Side, b: Side) -> Fault | None:
        """Pair the new parameters, and judge the values that they start from."""
        groups = self.pairing.extend(a.plain, b.plain)
        if not self.steps and (self.pairing.renames or self.sides.paths_differ):
            self.pairing.pair_modules(
                *(
                    module_outputs(side, self.sides.ranks_of(index)[:1], {step})
                    for index, side in enumerate(self.sides.plain)
                )
            )
        gaps = [gap for each in groups if (gap := measuring.of_parameter("weight", each, a, b))]
        odd = [gap for gap in gaps if gap.error > self._initial_limit(gap, step)]
        unrelated = [gap for gap in odd if gap.error > REORDERED and len(gap.value.axes) > 1]
        if step and not self.options.exact:
            if not self.steps and any(gap.error > gap.eps for gap in gaps):
                # Noise that is added only now cannot show what rounding has done before.
                self.limits.measured, self.limits.earlier = False, LEAP * typical(gaps)
            odd = odd if not self.steps and 2 * len(odd) > len(gaps) else unrelated
        self.limits.identical &= not any(gap.error for gap in gaps)
        fault = Fault("weights", step, odd, len(gaps)) if odd else None
        if fault and step > FEW_STEPS and not self.options.exact:
            self.late_start = self.late_start or fault
            return None
        return fault

    def _initial_limit(self, gap: Gap, step: int) -> float:
        if self.options.exact:
            return 0.0
        eps = self.sides.eps if step else gap.eps
        return Rounding.of(eps, self.options.tolerance).floor

    def _missing(self, step: int, a: Side, b: Side) -> Fault | None:
        """Parameters that get a gradient on one side only: frozen, or cut off by a detach."""
        if not (a.plain["gradient"] and b.plain["gradient"]) or self.sides.statistics_only:
            return None
        gaps = [gap for group in self.pairing.groups if (gap := _one_sided(group, a, b))]
        return Fault("missing", step, gaps, len(self.pairing.groups)) if gaps else None

    def _same_data(self, a: Outcome, b: Outcome) -> bool:
        x, y = measuring.inputs(a), measuring.inputs(b)
        if not x or not y:
            return True
        whole = pooled(x), pooled(y)
        return holds_copies(*whole) and statistics_error(*whole) <= self.limits.rounding

    def _pooled_inference(self) -> Iterator[tuple[int, Gap, float]]:
        """A cache or a batch may spread the same rows over other steps, so all steps are one."""
        a, b = self._inference
        x, y = ([v for side in sides for v in measuring.inputs(side.plain)] for sides in (a, b))
        if not x or not y:
            return
        whole, errors = (pooled(x), pooled(y)), row_errors(x, y)
        same = holds_copies(*whole) and statistics_error(*whole) <= self.limits.rounding
        shared = errors is not None and 2 * (errors <= self.limits.rounding).sum() >= len(errors)
        if not (same or shared) or not (gaps := list(measuring.by_rows(a, b))):
            return
        self.pooled_steps = {side.plain.step for side in (*a, *b)}
        step = min(step for step, each in self.steps.items() if not each.alike and not each.trains)
        verdict = self.steps[step]
        verdict.figures, verdict.same_data = _figures(gaps), True
        yield from self._judge(step, gaps, verdict, None)
        verdict.same_data = same


def _figures(gaps: list[Gap]) -> dict[str, tuple[float, float]]:
    roles = by_role(gaps)
    present = [role for role in measuring.ROLES if role in roles]
    return {role: (overall(roles[role]), overall(roles[role], "noise")) for role in present}


def _unseen(outcome: Outcome, gaps: list[Gap]) -> tuple[str, ...]:
    roles = {gap.role for gap in gaps}
    if not roles & {"output", "gradient"} and not roles >= {"loss", "update"}:
        return EVERY_PHASE
    # The gradient of a model's input is a result too, as when a kernel is tested by itself.
    wants_input_gradient = any(each.requires_grad for each in measuring.inputs(outcome))
    return ("backward", "optimizer") if wants_input_gradient or "gradient" not in roles else ()


def _one_sided(group: Group, a: Side, b: Side) -> Gap | None:
    x, y = (
        [value for name in names for value in side.plain["gradient"].get(name, ())]
        for side, names in ((a, group.a), (b, group.b))
    )
    weights: list[Value] = b.pieces("weight", group.b)
    others = a.pieces("weight", group.a)
    if bool(x) == bool(y) or not weights or not others:
        return None
    # A side may not have called the module at all, as when an expert's only token went elsewhere.
    if (weights[0].site[0] is None) != (others[0].site[0] is None) and weights[0].module:
        return None
    norm = pooled(x or y).norm
    return Gap("gradient", weights[0], 1.0, norm, float("inf") if y else 0.0) if norm else None
