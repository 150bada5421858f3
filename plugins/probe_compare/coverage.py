"""Says what a comparison could not see, and refuses one that could see nothing."""

from collections.abc import Iterator
from pathlib import Path

from probe_compare.inputs.resuming import shift_notes
from probe_compare.inputs.sides import Sides
from probe_compare.inputs.stored_run import StoredRun
from probe_compare.options import NAMES
from probe_compare.outcome.judge import OutcomeJudge
from probe_compare.outcome.limits import LEAP
from probe_compare.outcome.pairing import ENOUGH
from probe_compare.tensors import table
from probe_compare.tensors.comparison import RunComparison
from probe_runner.plugin import Finding, Run, UsageError, counted, listed, op_info, spans

# With this much error in a typical activation, a fault would no longer stand out.
BLURRED = 0.05

_KINDS = {"module": "modules (L0)", "api": "API calls (L1)", "kernel": "kernels (L2)"}
_NOTHING = "The two runs have nothing in common:"


def refuse_unlike_sides(sides: Sides) -> None:
    for name, side in zip(NAMES, sides.plain, strict=True):
        if not side.ranks:
            raise UsageError(f"task.{name}: {side.path} holds no records. See its report for why.")
    if not sides.kinds:
        a, b = (" and ".join(_KINDS[kind] for kind in sorted(side.kinds)) for side in sides.plain)
        raise UsageError(
            f"{_NOTHING} the baseline recorded {a}, and the candidate {b}. "
            "Record both at one level."
        )
    if not sides.ranks_of(0):
        a, b = (spans(side.ranks) for side in sides.plain)
        raise UsageError(
            f"{_NOTHING} the baseline has rank {a}, and the candidate rank {b}. "
            "Record the same ranks."
        )


def refuse_unlike_steps(comparison: RunComparison) -> None:
    if not comparison.totals.by_step and not comparison.outcome.steps:
        a, b = (spans(_lone_steps(comparison, side)) or "none" for side in (0, 1))
        raise UsageError(
            f"{_NOTHING} the baseline has step {a}, and the candidate step {b}. "
            "Record the same steps."
        )


def why_not_comparable(comparison: RunComparison) -> str | None:
    outcome, sides = comparison.outcome, comparison.sides
    if outcome.pairing.share < ENOUGH:
        a, b = (next(iter(side), "none") for side in outcome.pairing.lone)
        return (
            f"only {outcome.pairing.share:.0%} of the weights have a partner, by name or by values "
            f"(the baseline's {a} has none, nor has the candidate's {b}). Load the same weights "
            "into both, or as a last resort map the paths with 'task.rename={old:new}'."
        )
    if not sides.same_world and [len(side.ranks) for side in sides.plain] != sides.worlds:
        return "they have other numbers of ranks, and not all were recorded. Leave out ranks."
    regrouped = any(not each.alike for each in outcome.steps.values())
    if regrouped and outcome.fault and (dropout := _active_dropout(sides)):
        return (
            f"their batches are cut in other ways, so the dropout in {dropout} draws other "
            "masks. Turn dropout off in both."
        )
    has_figures = sides.stored and any(each.figures for each in outcome.steps.values())
    if has_figures or comparison.totals.comparable or outcome.fault:
        return None
    if regrouped:
        return "their models were given other inputs, or return nothing of the same width."
    return "no tensor has a partner of its size. Record one model twice, with the same filters."


def _active_dropout(sides: Sides) -> str | None:
    """The first module in which a dropout zeroed values."""
    for side in sides.plain:
        columns = next(side.steps(side.ranks[0]))
        drops = {op for op in set(columns["op"][:-1].tolist()) if op_info(op, "Functional").drops}
        for row, op in enumerate(columns["op"].tolist()):
            is_result = op in drops and columns["slot"][row] == "output.0"
            if is_result and columns["num_zero"][row] > columns["num_zero"][row - 1]:
                return str(columns["module"][row] or "the model")
    return None


def findings(comparison: RunComparison, parted: bool) -> list[Finding]:
    found = (
        []
        if parted
        else [*_unpaired(comparison), *_undecided(comparison.outcome), *_drift(comparison)]
    )
    found += _uncompiled(comparison.sides)
    if dtypes := comparison.totals.dtypes:
        changes = ", ".join(f"{a} to {b} ({count:,})" for (a, b), count in dtypes.most_common(3))
        message = f"Tensors changed dtype: {changes}. Tolerances follow the lower precision."
        found.append(Finding("info", "dtype", message))
    return found


def notes(comparison: RunComparison, first: Finding | None) -> list[str]:
    return [
        *_basis_notes(comparison),
        *_outcome_notes(comparison.outcome),
        *_unmatched_notes(comparison),
        *_limit_notes(comparison, first),
    ]


def is_unfinished(run: Run) -> bool:
    return run.status in ("failed", "interrupted")


def of_noise(noisy: list[Run | None]) -> list[str]:
    return [
        f"The {name}'s run with noise failed, so its rounding was not measured: see {run.path}."
        for name, run in zip(NAMES, noisy, strict=True)
        if run and is_unfinished(run)
    ]


def of_runs(*runs: Run | Path, recorded_here: bool) -> list[str]:
    """Repeat the recordings' own notes, since the comparison cannot see what they left out."""
    found, ours = [], {n: run for n, run in zip(NAMES, runs, strict=True) if isinstance(run, Run)}
    for name, run in ours.items():
        if is_unfinished(run):
            found.append(f"The {name}'s job ended as {run.status}: only what it wrote is compared.")
        for note in run.notes:
            in_both = len(ours) == 2 and all(note in each.notes for each in ours.values())
            found.append(f"Both runs: {note}" if in_both else f"The {name}: {note}")
    if recorded_here and any(run.report.get("stopped") for run in ours.values()):
        found.append("The script was ended after the compared steps. steps=0-99 compares more.")
    return found


def _lone_steps(comparison: RunComparison, side: int) -> list[int]:
    of_calls = [step for steps in comparison.lone_steps[side].values() for step in steps]
    steps = of_calls if comparison.ranks else comparison.outcome.lone_steps[side]
    return [step for step in steps if step not in comparison.outcome.pooled_steps]


def _unpaired(comparison: RunComparison) -> Iterator[Finding]:
    a, b = comparison.outcome.pairing.lone
    if a and b and comparison.sides.stored:
        message = (
            f"No partner was found for the baseline's {listed(a)}, nor for the candidate's "
            f"{listed(b)}. They were not compared."
        )
        remedy = "Load the same weights into both, or map the paths with 'task.rename={old:new}'."
        yield Finding("medium", "unpaired", message, details={"remedy": remedy})


def _undecided(outcome: OutcomeJudge) -> Iterator[Finding]:
    """Without a noise floor, a large error that no call explains may or may not be rounding."""
    if outcome.sides.measured or outcome.fault or outcome.other_weights or outcome.skipped:
        return
    verdict = outcome.verdict(0)
    # If the outputs differ too, a steep function has magnified the rounding of the forward.
    error = 0.0 if verdict.forward_differs else verdict.figures.get("gradient", (0.0, 0.0))[0]
    if outcome.sides.stored and error > max(LEAP * outcome.limits.rounding, BLURRED):
        message = (
            f"The gradients of step 0 differ by {error:.2g} (relative). That is much for rounding, "
            "but no call explains it."
        )
        remedy = "Let compare run both sides with task.vary, so that it measures their rounding."
        yield Finding("medium", "undecided", message, step=0, details={"remedy": remedy})


def _uncompiled(sides: Sides) -> Iterator[Finding]:
    """If only one side calls torch.compile, that is probably what the user wants to compare."""
    notes = [[note for note in run.notes if "torch.compile" in note] for run in sides.runs]
    for name, own, other in zip(NAMES, notes, notes[::-1], strict=False):
        if not other and any("switched off" in note for note in own):
            message = (
                f"Only the {name} calls torch.compile, which was switched off. So its compiled "
                "code was not compared."
            )
            details = {"remedy": "Add compile=keep."}
            yield Finding("medium", "undecided", message, details=details)


def _drift(comparison: RunComparison) -> Iterator[Finding]:
    by_step = comparison.totals.by_step
    if (step := _first_blurred_step(comparison)) is not None:
        message = (
            f"From step {step} on, a typical activation differs by {by_step[step]:.2g} or more, "
            "and no call was found to introduce that. Small differences grow in training."
        )
        yield Finding("info", "drift", message, step=step)


def _first_blurred_step(comparison: RunComparison) -> int | None:
    by_step = comparison.totals.by_step
    return min((step for step, error in by_step.items() if error > BLURRED), default=None)


def _basis_notes(comparison: RunComparison) -> Iterator[str]:
    sides = comparison.sides
    if sides.statistics_only:
        yield (
            "This comparison rests on statistics alone (min, max, mean, norm), as an msprobe dump "
            "holds no more: it cannot see values that changed places, nor prove tensors identical."
        )
    if scale := comparison.loss_scale:
        yield f"One run scales its loss by {scale:g}, so its gradients were divided by that."
    if sides.plain[0].kinds != sides.plain[1].kinds:
        yield f"The levels differ, so only {_KINDS[min(sides.kinds)]} were compared."
    yield from shift_notes([side.shift for side in sides.plain if isinstance(side, StoredRun)])


def _outcome_notes(outcome: OutcomeJudge) -> Iterator[str]:
    if steps := [step for step, each in outcome.steps.items() if not each.alike]:
        yield (
            f"In step {spans(steps)} the data is cut into other ranks, batches or lengths, or a "
            "model is compiled. So only the outcome was compared, and outputs row by row."
        )
    idle = [s for s in steps if not outcome.steps[s].figures and s not in outcome.pooled_steps]
    if idle:
        yield f"Nothing of step {spans(idle)} could be compared: the models got other inputs."
    if any(outcome.steps[step].trains for step in steps):
        yield "Buffers and moving averages were not compared in those steps."
    elif outcome.sides.kinds == {"module"} and any(each.trains for each in outcome.steps.values()):
        yield "At level L0 a tensor outside the models, such as a moving average, is not compared."
    if count := len(outcome.by_statistics):
        yield (
            f"One run has {counted(count, 'gradient')} sharded, transposed or split. These were "
            "compared on statistics, which do not show values that changed places."
        )
    for name, lone in zip(NAMES, outcome.pairing.lone, strict=True):
        if lone:
            yield f"The {name} has {counted(len(lone), 'unpaired parameter')}: {listed(lone)}."
    if any(outcome.sides.noisy) and not outcome.sides.measured:
        yield "Noise reached no weight, so the limits follow the dtypes and were not measured."
    elif outcome.sides.measured and not outcome.limits.measured:
        yield (
            "A flipped tie, or the steps before the first, moved the runs further apart than noise "
            "did. From there on the limits follow the dtypes."
        )


def _unmatched_notes(comparison: RunComparison) -> Iterator[str]:
    totals, sides = comparison.totals, comparison.sides
    for index, (name, side) in enumerate(zip(NAMES, sides.plain, strict=True)):
        if ranks := set(side.ranks) - set(sides.ranks_of(index)):
            yield f"Only the {name} has rank {spans(ranks)}, which was not compared."
        if steps := _lone_steps(comparison, index):
            ranks = set(comparison.lone_steps[index])
            where = "" if ranks == set(comparison.ranks) else f" on rank {spans(ranks)}"
            yield f"Only the {name} has step {spans(steps)}{where}, which was not compared."
        for phase in sorted(totals.phases[index] - totals.phases[1 - index]):
            yield f"Only the {name} has records of the {phase} phase."
    if totals.lone_calls:
        yield f"{totals.lone_calls:,} calls have no partner. The report and {table.FILE} list them."
    paths = comparison.outcome.pairing.baseline_names | totals.modules[0]
    for old, new in comparison.options.rename.items():
        if new and not any(f".{each}." in f".{path}." for path in paths for each in (old, new)):
            yield f"task.rename: {old} matched no module path of the baseline."


def _limit_notes(comparison: RunComparison, first: Finding | None) -> Iterator[str]:
    steps = comparison.outcome.steps
    last = max([*steps, *comparison.totals.by_step])
    if first is not None and (first.step or 0) < last:
        yield "No further cause was sought in the steps after the runs had parted."
    if first is None and (step := _first_blurred_step(comparison)) is not None:
        yield f"From step {step} on the runs are far enough apart to hide a fault."
    opening = next(iter(steps.values()), None)
    if (
        first is None
        and opening
        and opening.forward_differs
        and not comparison.outcome.limits.measured
    ):
        yield (
            "Some results differ by more than one rounding, and no call was found to explain it. "
            "Given the command and task.vary, compare measures how far rounding moves them."
        )
    figures = comparison.outcome.verdict(last).figures
    if first is None and "gradient" in figures and "update" not in figures:
        yield f"The weights after step {last} have no record, so no update of it was compared."
