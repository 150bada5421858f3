"""The tables and charts of compare's report."""

import os
import shlex
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from probe_compare.options import NAMES
from probe_compare.tensors import table
from probe_compare.tensors.totals import MAX_LONE, Profile, Totals
from probe_runner.plugin import Finding, LineChart, Run, Section, Settings, Table

# These differ between any two runs, and change no number.
_INCIDENTAL = (
    "started",
    "output_dir",
    "fail_on",
    "stack_depth",
    "variables.SLURM_JOB_ID",
    "task.max_steps",
)
_TELLING_KEYS = ("nproc", "compile", "seed", "deterministic", "first_step")


def sections(totals: Totals, first: Finding | None) -> Iterator[Section]:
    if not totals.profiles:
        return
    profile = next(iter(totals.profiles.values()))
    if first is not None:
        # An update's effect shows in the step after it.
        of_rank = (
            each for each in totals.profiles.values() if each.rank == first.rank and each.mark
        )
        profile = next(of_rank, profile)
    yield _along_the_model(profile)
    counts = [
        [name, int(count)] for name, count in zip(table.GRADES, totals.grades, strict=True) if count
    ]
    yield Table(
        "Tensors by grade", ["grade", "tensors"], counts, f"Every tensor is in {table.FILE}."
    )
    yield _closer_look(profile)
    if totals.lone:
        yield _without_partner(totals)
    if totals.dtypes:
        rows = [[*dtypes, count] for dtypes, count in totals.dtypes.most_common()]
        yield Table("Changes of dtype", ["baseline", "candidate", "tensors"], rows)


def how_commands_differ(baseline: Run, candidate: Run) -> str:
    """A sentence with the words and the keys that only one side was run with."""
    a, b = _words(baseline), _words(candidate)
    changes = [each for each in SequenceMatcher(None, a, b).get_opcodes() if each[0] != "equal"]
    own = (
        [word for _, start, stop, _, _ in changes for word in a[start:stop]],
        [word for _, _, _, start, stop in changes for word in b[start:stop]],
    )
    sides = zip(NAMES, own, strict=True)
    return " ".join(
        f"Only the {name} ran with: {shlex.join(only)}." for name, only in sides if only
    )


def _words(run: Run) -> list[str]:
    """Its command, without the launcher that `nproc` puts first, and its keys that change a run."""
    command = run.command[run.command.index("--") + 1 :] if run.settings.nproc > 1 else run.command
    values = {key: getattr(run.settings, key) for key in _TELLING_KEYS}
    changed = {key: value for key, value in values.items() if value != getattr(Settings(), key)}
    return [*command, *(f"{key}={value}" for key, value in changed.items())]


def differences_table(baseline: Mapping[str, Any], candidate: Mapping[str, Any]) -> Table:
    """What differs in two environments and configs: a key and both values."""
    a, b = dict(_flat(baseline)), dict(_flat(candidate))
    keys = [key for key in {**a, **b} if key not in _INCIDENTAL and a.get(key) != b.get(key)]
    keys.sort(key=lambda key: key != "command")
    rows = [[key, a.get(key, "unset"), b.get(key, "unset")] for key in keys]
    caption = "" if rows else "Nothing that was recorded differs."
    columns = ["key", "baseline", "candidate"]
    return Table("Environment and config", columns, rows, caption, in_terminal=True)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value:
            yield prefix + key, " ".join(map(str, value))
        elif value is not None and value != []:
            yield prefix + key, str(value)


def _along_the_model(profile: Profile) -> LineChart:
    peaks = "".join(f" The {phase} peaks in {place}." for phase, place in profile.peaks.items())
    return LineChart(
        "Error along the model",
        profile.series,
        "module, in execution order",
        "relative error",
        log_y=True,
        mark=profile.mark,
        x_names={at: name for at, name in profile.names.items() if name},
        caption=f"Rank {profile.rank}, step {profile.step}: the outputs' largest error.{peaks}",
    )


def _closer_look(profile: Profile) -> Table:
    title = "Around the first divergence" if profile.mark else "Largest errors"
    columns = ["record", "module", "slot", "grade", "origin", "error", "measured on"]
    return Table(title, columns, profile.rows, f"Rank {profile.rank}, step {profile.step}.")


def _without_partner(totals: Totals) -> Table:
    rows = [
        [side, phase, module, name, f"{os.path.basename(file)}:{line}" if file else None, count]
        for (side, phase, module, _, (file, line)), (name, count) in totals.lone.items()
    ]
    cut = f" Only the first {MAX_LONE} places are listed." if len(rows) == MAX_LONE else ""
    columns = ["only in", "phase", "module", "first record", "called at", "calls"]
    caption = f"What these calls compute is judged where it reaches a call that has a partner.{cut}"
    return Table("Calls without a partner", columns, rows, caption)
