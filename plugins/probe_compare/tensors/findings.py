"""Chooses the findings: the causes of a step, and their order across ranks."""

from dataclasses import dataclass

import numpy as np

from probe_compare.inputs.saved_tensors import SavedTensors
from probe_compare.outcome.judge import Fault, OutcomeJudge, StepVerdict
from probe_compare.tensors.attribute import Attribution, attribute
from probe_compare.tensors.measure import SHAPE, Measures
from probe_compare.tensors.messages import Explainer
from probe_compare.tensors.suspects import Suspect
from probe_compare.tensors.traits import is_offset
from probe_runner.plugin import Finding, merge_by_site

# After the first cause, a later call counts as another cause only if its error is this many times
# larger, or if its inputs were not affected by the first.
STANDS_OUT = 30
MAX_CAUSES = 50
MAX_FINDINGS = 10

OnRow = tuple[int, Finding]


@dataclass(eq=False)
class PlacedFinding:
    """A finding, and how far through its step it was made, from 0 to 1."""

    finding: Finding
    progress: float
    row: int


class RankJudge:
    """Looks for the calls that explain the outcome, in one rank's steps, until the runs part."""

    def __init__(self, rank: int, outcome: OutcomeJudge, saved: SavedTensors | None) -> None:
        self._rank, self._outcome, self._saved = rank, outcome, saved
        self._options = outcome.options
        self._carried_over = 0.0
        self._said: set[str] = set()
        self.parted = False

    def step(self, measures: Measures) -> list[PlacedFinding]:
        step, fault = measures.alignment.b.number, self._outcome.fault
        fault = fault if fault and fault.step <= step else None
        explain = Explainer(measures, self._rank, self._saved, self._options.exact)
        drift = max(_error_of_weights(measures), self._carried_over)
        attribution = attribute(measures, self._options, drift)
        self._carried_over = attribution.forward_error
        suspects = _independent(attribution, measures)
        verdict = self._outcome.verdict(step)
        if not (fault or verdict.forward_differs or "forward" in verdict.unseen):
            # A call with another size changes what the model returns, or it is only other code.
            suspects = [each for each in suspects if not _is_resized_input(each, measures)]
        causes = [(each.row, explain.cause(each)) for each in suspects]
        causes = [cause for cause in causes if self._counts(cause[1], verdict, fault)]
        if self._options.exact and not causes and not (fault and fault.kind == "weights"):
            causes = [(row, explain.first_bit(row)) for row in _differing(measures)[:1].tolist()]
        self.parted = bool(fault) or any(finding.reaches("high") for _, finding in causes)
        found = causes or ([] if fault else self._remarks(attribution, measures, explain))
        return [PlacedFinding(finding, row / len(measures.error), row) for row, finding in found]

    def _counts(self, cause: Finding, verdict: StepVerdict, fault: Fault | None) -> bool:
        """Whether a call's error explains a difference in the outcome."""
        if fault and fault.kind == "weights":
            return cause.kind == "input_data"
        if fault and fault.kind == "state" and cause.kind == "input_data":
            return False  # To a single step, a tensor that an earlier step wrote looks like data.
        if fault and fault.kind == "missing" and cause.phase != "forward":
            return False
        if fault and fault.kind == "update" and cause.phase == "optimizer":
            return self._options.exact
        if self._options.exact or cause.kind == "random" or cause.phase in verdict.unseen:
            return True
        # Without a backward, what a script computes from its model's outputs is a result too.
        return verdict.differs or cause.module is None and not verdict.trains

    def _remarks(
        self, attribution: Attribution, measures: Measures, explain: Explainer
    ) -> list[OnRow]:
        """Differences that are no fault. One of each kind is enough."""
        remarks = [(row, explain.reshaped(row)) for row in _reshaped(measures)[:1].tolist()]
        remarks += [(each.row, explain.harmless(each)) for each in attribution.causes[:1]]
        remarks += [(each.row, explain.cleared(each)) for each in attribution.cleared[:1]]
        remarks += [(row, explain.amplified(row)) for row in attribution.amplified[:1]]
        new = [remark for remark in remarks if remark[1].kind not in self._said]
        self._said.update(finding.kind for _, finding in new)
        return new


def in_order(found: list[PlacedFinding]) -> list[Finding]:
    """Put the earliest cause first. Drop other ranks' later causes, which are its effects."""
    causes = [each for each in found if each.finding.reaches("high")]
    remarks = [each.finding for each in found if not each.finding.reaches("high")]
    if not causes:
        return _merged(remarks)
    first = min(causes, key=lambda each: (each.finding.moment, each.progress))
    own = [each for each in causes if each.finding.rank == first.finding.rank]
    others = [
        each for each in causes if each not in own and each.finding.moment == first.finding.moment
    ]
    warnings = [finding for finding in remarks if finding.reaches("medium")]
    return _merged([each.finding for each in own + others]) + _merged(warnings)


def _merged(findings: list[Finding]) -> list[Finding]:
    """One finding for each line of source, whatever the number of layers and ranks that run it."""

    def key(finding: Finding) -> object:
        # Once one dropout has drawn other numbers, all the later ones do too.
        return "random" if finding.kind == "random" else (finding.kind, finding.site)

    return merge_by_site(findings, key)[:MAX_FINDINGS]


def _independent(attribution: Attribution, measures: Measures) -> list[Suspect]:
    """The first cause, and the later ones that cannot be its effects."""
    kept = attribution.causes[:1]
    for suspect in attribution.causes[1:]:
        repeats = suspect.place is kept[-1].place or suspect.route == kept[-1].route == "data"
        if repeats or len(kept) == MAX_CAUSES:
            continue
        untouched = suspect.route == "call" and suspect.inherited <= kept[0].inherited
        before = max(suspect.inherited, *(measures.error[each.row] for each in kept))
        if untouched or measures.error[suspect.row] > STANDS_OUT * before:
            kept.append(suspect)
    return kept


def _is_resized_input(suspect: Suspect, measures: Measures) -> bool:
    return measures.basis[suspect.row] == SHAPE and not measures.alignment.is_output[suspect.row]


def _error_of_weights(measures: Measures) -> float:
    """The largest error of a weight. Biases start at zero, which inflates their errors."""
    alignment, slots = measures.alignment, measures.alignment.either("slot")
    used = measures.parameter & (alignment.either("phase") == "forward") & ~alignment.is_output
    used &= (measures.error > 0) & (measures.basis != SHAPE)
    used[: alignment.model_start] = False
    rows = np.flatnonzero(used).tolist()
    weights = [row for row in rows if not is_offset(alignment.match_of(row).call, slots[row])]
    return float(measures.error[weights].max(initial=0))


def _differing(measures: Measures) -> np.ndarray:
    rows = np.flatnonzero(measures.error > 0)
    return rows[rows >= measures.alignment.model_start]


def _reshaped(measures: Measures) -> np.ndarray:
    alignment = measures.alignment
    differs = np.not_equal(*alignment.both("shape")) & alignment.is_output & (measures.error < 0.1)
    if not differs.any():
        return np.flatnonzero(differs)
    alike = alignment.per_row(
        lambda match: not match.rewritten and match.call.phase == "forward", bool
    )
    return np.flatnonzero(differs & alike & ~measures.parameter)
