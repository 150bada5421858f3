"""Says what a comparison could not see, and refuses one that could see nothing."""

from collections.abc import Iterator
from pathlib import Path

from probe_compare.tensors import table
from probe_compare.tensors.comparison import RunComparison
from probe_runner.plugin import Finding, Run, UsageError, spans

SIDES = ("baseline", "candidate")

# With this much error in a typical activation, a fault would no longer stand out.
BLURRED = 0.05

_KINDS = {"module": "modules (L0)", "api": "API calls (L1)", "kernel": "kernels (L2)"}
_NOTHING = "The two runs have nothing in common:"


def refuse_unlike_sides(comparison: RunComparison) -> None:
    sides = comparison.baseline, comparison.candidate
    for name, side in zip(SIDES, sides, strict=True):
        if not side.ranks:
            raise UsageError(f"task.{name}: {side.path} holds no records. See its report for why.")
    if not comparison.kinds:
        a, b = (" and ".join(_KINDS[kind] for kind in sorted(side.kinds)) for side in sides)
        raise UsageError(
            f"{_NOTHING} the baseline recorded {a}, and the candidate {b}. "
            "Record both at one level."
        )
    if not comparison.ranks:
        raise UsageError(
            f"{_NOTHING} the baseline has rank {spans(sides[0].ranks)}, and the candidate "
            f"rank {spans(sides[1].ranks)}. Record the same ranks."
        )


def refuse_nothing_in_common(comparison: RunComparison) -> None:
    totals = comparison.totals
    if not totals.by_step:
        a, b = (spans(_lone_steps(comparison, side)) or "none" for side in SIDES)
        raise UsageError(
            f"{_NOTHING} the baseline has step {a}, and the candidate step {b}. "
            "Record the same steps."
        )
    paths_a, paths_b = _paths(comparison)
    if paths_a and paths_b and not paths_a & paths_b:
        raise UsageError(
            f"{_NOTHING} no module path is in both (the baseline has {min(paths_a)}, the candidate "
            f"{min(paths_b)}). If they are one model, map its paths with 'task.rename={{old:new}}'."
        )
    if not totals.comparable:
        raise UsageError(
            f"{_NOTHING} no tensor has a partner of its size. "
            "Record one model twice, with the same filters."
        )


def findings(comparison: RunComparison, parted: bool) -> list[Finding]:
    found = [] if parted else [*_unpaired_modules(comparison), *_drift(comparison)]
    if dtypes := comparison.totals.dtypes:
        changes = ", ".join(f"{a} to {b} ({count:,})" for (a, b), count in dtypes.most_common(3))
        message = f"Tensors changed dtype: {changes}. Tolerances follow the lower precision."
        found.append(Finding("info", "dtype", message))
    return found


def notes(comparison: RunComparison, first: Finding | None) -> list[str]:
    return [
        *_basis_notes(comparison),
        *_unmatched_notes(comparison),
        *_limit_notes(comparison, first),
    ]


def of_run(side: str, run: Run | Path) -> list[str]:
    """Repeat a recording's own notes, since the comparison cannot see what it left out."""
    if not isinstance(run, Run):
        return []
    unfinished = run.status in ("failed", "interrupted")
    ended = [f"The {side}'s job ended as {run.status}: only what it wrote by then is compared."]
    return ended * unfinished + [f"The {side}: {note}" for note in run.notes]


def _paths(comparison: RunComparison) -> tuple[set[str], set[str]]:
    a, b = ({path for path in paths if path} for paths in comparison.totals.modules)
    return a, b


def _lone_steps(comparison: RunComparison, side: str) -> list[int]:
    return [step for steps in comparison.lone_steps[side].values() for step in steps]


def _unpaired_modules(comparison: RunComparison) -> Iterator[Finding]:
    a, b = _paths(comparison)
    if a - b and b - a and 2 * len(a & b) < min(len(a), len(b)):
        message = (
            f"Only {len(a & b)} of the baseline's {len(a)} modules have a partner, so little was "
            f"compared. {min(a - b)} has none, nor has the candidate's {min(b - a)}."
        )
        remedy = "Map the module paths with 'task.rename={old:new}'."
        yield Finding("medium", "unpaired", message, details={"remedy": remedy})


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
    if comparison.statistics_only:
        yield (
            "This comparison rests on statistics alone (min, max, mean, norm), as an msprobe dump "
            "holds no more: it cannot see values that changed places, nor prove tensors identical."
        )
    if scale := comparison.loss_scale:
        yield f"One run scales its loss by {scale:g}, so its gradients were divided by that."
    if comparison.baseline.kinds != comparison.candidate.kinds:
        yield f"The levels differ, so only {_KINDS[min(comparison.kinds)]} were compared."


def _unmatched_notes(comparison: RunComparison) -> Iterator[str]:
    totals = comparison.totals
    for index, (name, side) in enumerate(
        zip(SIDES, (comparison.baseline, comparison.candidate), strict=True)
    ):
        if ranks := set(side.ranks) - set(comparison.ranks):
            yield f"Only the {name} has rank {spans(ranks)}, which was not compared."
        if steps := _lone_steps(comparison, name):
            ranks = set(comparison.lone_steps[name])
            where = "" if ranks == set(comparison.ranks) else f" on rank {spans(ranks)}"
            yield f"Only the {name} has step {spans(steps)}{where}, which was not compared."
        for phase in sorted(totals.phases[index] - totals.phases[1 - index]):
            yield f"Only the {name} has records of the {phase} phase."
    if totals.lone_calls:
        yield f"{totals.lone_calls:,} calls have no partner. The report and {table.FILE} list them."
    for old, new in comparison.options.rename.items():
        if new and not any(f".{new}." in f".{path}." for path in totals.modules[0]):
            yield f"task.rename: {old} matched no module path of the baseline."


def _limit_notes(comparison: RunComparison, first: Finding | None) -> Iterator[str]:
    steps = comparison.totals.by_step
    if first is not None and (first.step or 0) < max(steps):
        yield "No further cause was sought in the steps after the runs had parted."
    if first is None and (step := _first_blurred_step(comparison)) is not None:
        yield f"From step {step} on the runs are far enough apart to hide a fault."
    trained = all("backward" in phases for phases in comparison.totals.phases)
    if (
        first is None
        and trained
        and not all("optimizer" in each for each in comparison.totals.phases)
    ):
        yield f"The weights after step {max(steps)} have no record, so its update was not compared."
