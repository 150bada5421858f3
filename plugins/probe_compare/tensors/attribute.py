"""Walks through one step, and tells the error that a call introduced from what it inherited."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from os.path import commonprefix

import numpy as np

from probe_compare.inputs.records import scalars
from probe_compare.options import Options
from probe_compare.tensors.align import Match
from probe_compare.tensors.measure import SHAPE, Measures
from probe_compare.tensors.propagation import Flow, Inheritance, follow
from probe_compare.tensors.suspects import CLEAN, Suspect, Suspects, Taint
from probe_compare.tensors.tolerance import NOISE_MARGIN, Allowance, Context, floors
from probe_compare.tensors.traits import is_offset

# The most calls without a partner that one finding lists.
MAX_CHAIN = 50


@dataclass
class Attribution:
    """`causes` are in execution order. `cleared` suspects turned out to be harmless.

    `amplified` rows exceed plain rounding, but cancellation or a flipped tie explains them.
    """

    causes: list[Suspect] = field(default_factory=list)
    cleared: list[Suspect] = field(default_factory=list)
    amplified: list[int] = field(default_factory=list)
    forward_error: float = 0.0


def attribute(measures: Measures, options: Options, drift: float) -> Attribution:
    """`drift` is the error that weights and state bring along from earlier steps."""
    if not (measures.error > 0).any():
        return Attribution()
    return _Walk(measures, options, drift).run()


class _Walk:
    def __init__(self, measures: Measures, options: Options, drift: float) -> None:
        self.measures, self.alignment = measures, measures.alignment
        self.allowance, self.flow = Allowance(measures, options), follow(measures)
        self.inheritance = Inheritance(measures, self.allowance, drift)
        self.suspects = Suspects(measures, self.allowance, self.flow)
        self.blame = Blame(measures, self.allowance, self.flow)
        self.error = scalars(measures.error.copy())
        self.result = Attribution()

    def run(self) -> Attribution:
        for match, plain_error in zip(self.alignment.matches, self._plain_errors(), strict=True):
            if match.call.phase == "optimizer":
                self._visit_optimizer(match)
            elif math.isnan(plain_error) or self._near_a_suspect(match):
                self._visit(match)
            elif plain_error > self.inheritance.ambient:
                self.inheritance.ambient = plain_error
            if match.call.phase == "forward":
                self.inheritance.forward_error = self.inheritance.ambient
        return self._verdicts()

    def _plain_errors(self) -> list[float]:
        """Each call's largest error if plain rounding explains it, and otherwise NaN.

        Most calls are within rounding, and this spares them a visit in Python.
        """
        measures = self.measures
        tolerance = floors(measures.eps, self.allowance.options)
        settled = ~self.alignment.is_output & (measures.parameter | np.asarray(self.flow.repeated))
        plain = ((measures.error <= tolerance) | settled) & ~measures.masked
        spread = np.where(self.inheritance.spreads & ~settled, measures.error, 0)
        errors = np.where(plain & ~np.isnan(measures.error), spread, math.nan)
        starts = [match.inputs.start for match in self.alignment.matches]
        return np.maximum.reduceat(errors, starts).tolist()

    def _near_a_suspect(self, match: Match) -> bool:
        if not self.suspects.taint:
            return False
        sources = [source for row in match.rows for source in self.flow.sources(row)]
        return bool(self.suspects.behind([*sources, *(match.forward or match).rows]))

    def _verdicts(self) -> Attribution:
        is_explained = any(suspect.confirmed for suspect in self.suspects.all)
        reordering = self.suspects.reordering_modules()
        for suspect in self.suspects.all:
            in_setup = self.suspects.in_setup(suspect.row)
            # Two constructors draw other numbers, which the loaded weights then replace.
            if in_setup and is_explained and not suspect.confirmed:
                continue
            if self.suspects.stands(suspect) and not _is_inside(suspect.place, reordering):
                self.result.causes.append(suspect)
            elif not in_setup:
                self.result.cleared.append(suspect)
        self.result.forward_error = self.inheritance.forward_error
        return self.result

    def _visit_optimizer(self, match: Match) -> None:
        """Adam magnifies any noise, so judge only ops that scale or have identical inputs."""
        if match.rewritten or not match.inputs:
            return
        scales = len(match.inputs) == 1 and match.call.op == "mul"
        if not scales and not all(self.measures.identical[row] for row in match.inputs):
            return
        context = Context(match, self.error[match.inputs.start], 0.0, match.inputs, opaque=False)
        if math.isnan(context.inherited):
            return
        for row in match.outputs:
            if self._exceeds(row, context):
                self._suspect(Suspect(row, match, "call", confirmed=True), context)

    def _visit(self, match: Match) -> None:
        if match.call.is_backward and self._follows_harmless_difference(match):
            for row in match.rows:
                self.error[row], self.inheritance.hidden[row] = math.nan, True
        for row in match.inputs:
            self._arrive(match, row)
        context, taint = self.inheritance.of_call(match), self.suspects.behind(match.inputs)
        for row in match.outputs:
            self._leave(row, context, taint)

    def _follows_harmless_difference(self, backward: Match) -> bool:
        """Whether the forward had an intermediate result that differed harmlessly.

        The gradients of that result differ too, so they are not compared.
        """
        saved = (source for row in backward.inputs for source in self.flow.sources(row))
        behind = self.suspects.behind(backward.forward.rows if backward.forward else saved)
        return any(not each.confirmed and not each.place.call.is_backward for each in behind)

    def _arrive(self, match: Match, row: int) -> None:
        """Judge an input, unless it was judged as the output of an earlier pair of calls."""
        lone = math.isnan(self.error[row])
        if self.measures.parameter[row] and not lone:
            return
        sources = self.flow.sources(row)
        taint = self.suspects.behind(sources)
        if self.inheritance.hidden[row]:
            self.inheritance.carried[row] = self.inheritance.upstream(sources)
        if lone:
            self.blame.lone_input(row, sources)
            self._pass_on(row, taint)
        elif taint:
            self._follow(row, taint, self.inheritance.of_arrival(match, row, sources))
        elif self.error[row] and not self.flow.repeated[row] and self._matters(match, row):
            context = self.inheritance.of_arrival(match, row, sources)
            if self._exceeds(row, context):
                self._suspect(self.blame.for_input(row, sources, context), context)
            else:
                self.inheritance.accept(row)

    def _matters(self, match: Match, row: int) -> bool:
        call, slot = match.call, self.alignment.either_at(row, "slot")
        # A running mean is often zero but for rounding. If it is wrong, the result shows that.
        is_statistic = not call.custom and "norm" in call.op and is_offset(call, slot)
        reads_shape_only = call.info.role in ("factory", "allocate")
        return not (reads_shape_only or is_statistic)

    def _leave(self, row: int, context: Context, taint: Taint) -> None:
        match, repeated = context.match, self.flow.repeated[row]
        # At level mix a module returns what an op has made, and that op has been judged.
        sources = self.flow.sources(row) if match.call.kind == "module" else []
        if sources:
            unjudged = all(math.isnan(self.error[source]) for source in sources)
            taint = self.suspects.behind(sources) | (taint if unjudged else CLEAN)
        elif repeated and self.error[row]:
            taint |= self.suspects.behind(self.flow.sources(row))
        if self.inheritance.hidden[row]:
            self.inheritance.pass_through(row, context)
        if math.isnan(self.error[row]):
            self.blame.lone_output(match, row, sources)
            self._pass_on(row, taint)
        elif taint:
            self._follow(row, taint, context)
        elif repeated or not self._exceeds(row, context):
            self.inheritance.accept(row)
        else:
            suspect = self.blame.for_output(row, sources, context)
            suspect.confirmed = self.suspects.is_result(match, row)
            self._suspect(suspect, context)

    def _pass_on(self, row: int, taint: Taint) -> None:
        if taint:
            self.suspects.taint[row] = taint

    def _follow(self, row: int, taint: Taint, context: Context) -> None:
        self.suspects.follow(row, taint, context)
        if row not in self.suspects.taint:
            self.inheritance.accept(row)

    def _exceeds(self, row: int, context: Context) -> bool:
        if not self.error[row] > 0 or self.error[row] <= self.allowance.plain(row, context):
            return False
        if self.inheritance.flipped and self.measures.basis[row] == SHAPE:
            return False
        is_noise = self.error[row] <= NOISE_MARGIN * self.measures.noise[row]
        if not is_noise and not self.allowance.amplified(row, context):
            return True
        if self.inheritance.spreads[row] or not self.allowance.eps[row]:
            self.result.amplified.append(row)
        return False

    def _suspect(self, suspect: Suspect, context: Context) -> None:
        suspect.inherited = context.inherited
        suspect.allowed = self.allowance.plain(suspect.row, context)
        if self.suspects.in_setup(suspect.place.inputs.start):
            suspect.route = "data"
        self.suspects.add(suspect)
        if suspect.confirmed:
            self.inheritance.accept(suspect.row)


class Blame:
    """Finds where an error was made, when the call that shows it was only handed it."""

    def __init__(self, measures: Measures, allowance: Allowance, flow: Flow) -> None:
        self._measures, self._allowance, self._flow = measures, allowance, flow
        self._alignment = measures.alignment
        self._maker: dict[int, Match] = {}
        self._one_sided_gradient: Match | None = None

    def lone_input(self, row: int, sources: list[int]) -> None:
        if makers := self._makers(sources):
            self._maker[row] = makers[0]

    def lone_output(self, match: Match, row: int, sources: list[int]) -> None:
        """Remember which call computed a value. For a view or a copy, it is the earlier call."""
        if match.call.only_moves and match.inputs:
            sources = [match.inputs.start]
        self._maker[row] = next(iter(self._makers(sources)), match)
        if match.forward and match.forward.paired and not self._measures.parameter_gradient[row]:
            self._one_sided_gradient = match

    def for_input(self, row: int, sources: list[int], context: Context) -> Suspect:
        match = context.match
        if makers := self._makers(sources):
            return self._unpartnered(row, makers)
        if match.call.kind == "module":
            return self._caller(row, context)
        if match.call.is_backward and self._one_sided_gradient:
            # Autograd sums gradients without a record, and one side's sum lacks a term.
            return self._unpartnered(row, [self._one_sided_gradient])
        is_data = not sources and match.call.phase == "forward"
        return Suspect(row, match, "data" if is_data else "unseen")

    def for_output(self, row: int, sources: list[int], context: Context) -> Suspect:
        call = context.match.call
        if makers := self._makers(sources):
            return self._unpartnered(row, makers)
        if call.module is None and not call.inputs and call.info.random:
            return Suspect(row, context.match, "data")
        return Suspect(row, context.match, "own code" if context.composite else "call")

    def _makers(self, rows: list[int] | range) -> list[Match]:
        return [self._maker[row] for row in rows if row in self._maker]

    def _unpartnered(self, row: int, makers: list[Match]) -> Suspect:
        found, waiting = set(makers), list(makers)
        while waiting and len(found) < MAX_CHAIN:
            unchecked = [each for each in waiting.pop().inputs if not self._is_checked[each]]
            earlier = [each for each in self._makers(unchecked) if each not in found]
            found.update(earlier)
            waiting += earlier
        chain = sorted(found, key=lambda maker: maker.inputs.start)
        # The fault is more often the candidate's, and in a computation than in a view.
        last = min(makers, key=lambda maker: (maker.call.only_moves, maker.b is None))
        return Suspect(row, _in_common_module(last, chain), "unpartnered", chain=chain)

    @cached_property
    def _is_checked(self) -> np.ndarray:
        """Rows that hold a weight, or a value that is compared somewhere in the step."""
        compared = ~np.isnan(self._measures.error)
        a, b = (np.isin(ids, ids[compared & (ids >= 0)]) for ids in self._measures.value_ids)
        return a | b | self._measures.parameter

    def _caller(self, row: int, context: Context) -> Suspect:
        """A module's input went wrong in the nearest enclosing module whose own inputs agree."""
        outer = context.match
        for outer in self._alignment.enclosing(context.match):
            arrivals = (each for each in outer.inputs if not self._measures.parameter[each])
            if not any(self._holds_the_error(each, row, context) for each in arrivals):
                return Suspect(row, outer, "own code")
        return Suspect(row, outer, "data" if outer.call.phase == "forward" else "unseen")

    def _holds_the_error(self, outer: int, inner: int, context: Context) -> bool:
        same = all(ids[outer] == ids[inner] for ids in self._measures.value_ids)
        fresh = same or all(source >= inner for source in self._flow.sources(outer))
        return fresh and self._measures.error[outer] > self._allowance.plain(outer, context)


def _is_inside(match: Match, modules: set[str]) -> bool:
    path = match.call.module
    return path is not None and any(
        not each or f"{path}.".startswith(f"{each}.") for each in modules
    )


def _in_common_module(last: Match, chain: list[Match]) -> Match:
    """If a chain runs through several modules, take the last computation of the one around them.

    One call of torch's attention may stand against the candidate's projections and its own code
    between them. The output projection is then the last call, but no more at fault than the others.
    """
    own = [each for each in chain if each.b and last.b and each.call.module is not None]
    around = ".".join(commonprefix([str(each.call.module).split(".") for each in own]))
    if around == last.call.module or last.call.is_backward:
        return last
    direct = [each for each in own if each.call.module == around and not each.call.only_moves]
    return direct[-1] if direct else last
