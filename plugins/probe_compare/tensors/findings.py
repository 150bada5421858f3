"""Chooses the findings: the causes of a step, and their order across ranks."""

from dataclasses import dataclass

import numpy as np

from probe_compare.inputs.saved_tensors import SavedTensors
from probe_compare.options import Options
from probe_compare.tensors.attribute import Attribution, attribute
from probe_compare.tensors.measure import Measures
from probe_compare.tensors.messages import Explainer
from probe_compare.tensors.suspects import Suspect
from probe_compare.tensors.weights import ParameterFault, Weights, missing_gradients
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
    """Judges the steps of one rank in turn, until the runs have parted."""

    def __init__(self, rank: int, options: Options, saved: SavedTensors | None) -> None:
        self._rank, self._options, self._saved = rank, options, saved
        self._weights = Weights(options)
        self._carried_over = 0.0
        self._said: set[str] = set()
        self.parted = False

    def step(self, measures: Measures) -> list[PlacedFinding]:
        explain = Explainer(measures, self._rank, self._saved, self._options.exact)
        at_start = self._weights.at_start(measures)
        attribution = attribute(
            measures, self._options, max(self._weights.drift, self._carried_over)
        )
        self._carried_over = attribution.forward_error
        causes = [(each.row, explain.cause(each)) for each in _independent(attribution, measures)]
        late = [self._weights.at_end(measures), missing_gradients(measures)]
        causes = _with_parameter_faults(causes, at_start, [each for each in late if each], explain)
        if self._options.exact and not causes:
            causes = [(row, explain.first_bit(row)) for row in _differing(measures)[:1].tolist()]
        self.parted = any(finding.reaches("high") for _, finding in causes)
        found = causes or self._remarks(attribution, measures, explain)
        return [PlacedFinding(finding, row / len(measures.error), row) for row, finding in found]

    def _remarks(
        self, attribution: Attribution, measures: Measures, explain: Explainer
    ) -> list[OnRow]:
        """Differences that are no fault. One of each kind is enough."""
        remarks = [(row, explain.reshaped(row)) for row in _reshaped(measures)[:1].tolist()]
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


def _with_parameter_faults(
    causes: list[OnRow],
    at_start: ParameterFault | None,
    late: list[ParameterFault],
    explain: Explainer,
) -> list[OnRow]:
    """Choose between the calls' causes and the faults in the parameters.

    Weights that differ at the step's start explain every cause except different data. A wrong
    update or a missing gradient counts only if no earlier cause can explain it.
    """
    if at_start:
        finding = explain.parameters(at_start)
        data = [cause for cause in causes if cause[1].kind == "input_data"][:1]
        return [(at_start.rows[0], finding), *(data if finding.reaches("high") else causes)]
    first = min(late, key=lambda fault: fault.rows[0], default=None)
    if first is None or any(row < first.rows[0] or f.phase == "forward" for row, f in causes):
        return causes
    return [(first.rows[0], explain.parameters(first))]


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
