"""Says what a run did not observe, so that silence is never taken for an all-clear."""

from collections import Counter
from collections.abc import Iterable

from probe_runner.config.patterns import Ranges
from probe_runner.report.text import counted
from probe_runner.store import files
from probe_runner.store.run import Run

_NO_MODULES = "Level L0 watches modules, and the script called no module. Use level=L1."


def failure_of(
    run: Run, status: str, reason: str | None, stopped: bool, task_failure: str | None
) -> tuple[str, str | None]:
    """Combine how the command ended with what its processes and the task said of it."""
    by_status = {process.state.status: process.state for process in reversed(run.all_processes)}
    if failure := probe_failure(run):
        return "failed", failure
    if status == "interrupted":
        return status, reason
    if failed := by_status.get("replay_failed"):
        return "failed", failed.error
    if "replayed" in by_status:  # It ended the script, whose launcher may take that amiss.
        status, reason = "finished", None
    elif run.settings.replay and status != "failed":
        return "failed", "The script ended before a step that the saved one could replace."
    if stopped:  # The other ranks, and so the launcher, may well fail once one has left.
        return "finished", None
    if status == "failed":
        raised = by_status.get("raised")
        where = f"Rank {raised.rank}" if raised and raised.distributed else "It"
        return status, f"{reason} {where} raised {raised.error}" if raised else reason
    if not has_observed(run):
        return "failed", f"Nothing was observed. {why_nothing(run, task_failure)}"
    if incomplete := _incomplete_ranks(run):
        return "failed", f"The data of rank {spans(incomplete)} is missing or incomplete."
    return status, reason


def probe_failure(run: Run) -> str | None:
    for state in (process.state for process in run.all_processes):
        if state.status == "probe_failed":
            return f"The probe failed, through no fault of the script. {state.error}"
    return None


def _not_attached(run: Run) -> str:
    path = run.path / files.NOT_ATTACHED
    return path.read_text(errors="replace") if path.exists() else ""


def has_observed(run: Run) -> bool:
    observed = any(process.state.observed for process in run.processes)
    return observed and not (_no_modules_at_l0(run) and not run.reported)


def member_notes(member: Run, whole: Run) -> list[str]:
    """Notes on what one member task did not observe, without those that the whole job has."""
    if member.settings.steps == whole.settings.steps:
        return _task_notes(member)
    steps = _steps_run(member)
    own = Ranges("steps", member.settings.steps).resumed_at(steps.start)
    watched = [step for step in steps if step in own and step in Ranges("", whole.settings.steps)]
    which = f"step{'s' * (len(watched) > 1)} {spans(watched)}" if watched else "no step"
    note = f"It checked {which} of the run's {len(steps):,}."
    return [f"{note} task.{member.task}.steps chooses others.", *_task_notes(member)]


def _steps_run(run: Run) -> range:
    states = [process.state for process in run.processes]
    first = min((state.first_step for state in states), default=0)
    return range(first, max((state.steps for state in states), default=0))


def _task_notes(run: Run) -> list[str]:
    states = [process.state for process in run.processes]
    watched = [state for state in states if state.rank in Ranges("ranks", run.settings.ranks)]
    unmatched = Counter(note for state in watched for note in state.unmatched)
    notes = [note for note, count in unmatched.items() if count == len(watched)]
    notes += [note for state in states for note in state.notes]
    if _no_modules_at_l0(run):
        notes.append(_NO_MODULES)
    return notes


def coverage_notes(run: Run) -> list[str]:
    states, notes = [process.state for process in run.processes], _task_notes(run)
    if missing := _missing_ranks(run):
        notes.append(f"No data came from rank {spans(missing)}.")
    notes += [
        f"A process of rank {state.rank} ended without closing its data, which covers "
        f"{counted(state.steps - state.first_step, 'step')}."
        for state in states
        if state.status == "running"
    ]
    if len(states) > len(run.ranks):
        ranks = counted(len(run.ranks), "rank")
        notes.append(f"{len(states)} processes wrote as {ranks}: rows are joined.")
    if left_out := len(run.all_processes) - len(states):
        notes.append(f"Left out: {counted(left_out, 'process')} that used torch but ran no model.")
    if states and (unattached := _not_attached(run)):
        notes.append(f"A process was not observed. {unattached}")
    return notes + _filter_notes(run)


def spans(numbers: Iterable[int]) -> str:
    """Write numbers shortly, as in `0, 2-5`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)


def _filter_notes(run: Run) -> list[str]:
    keys = ("steps", "ranks", "scope", "include", "exclude")
    values = {key: getattr(run.settings, key) for key in keys}
    used = [f"{key}=[{','.join(map(str, value))}]" for key, value in values.items() if value]
    notes = [f"Only what {' '.join(used)} selects was observed."] if used else []
    for key, had in (("steps", _steps_run(run)), ("ranks", range(_world_size(run)))):
        end = max(had.stop, had.start + 1)
        chosen = Ranges(key, values[key]).spans
        if outside := [low for low, high in chosen if low >= end or high < had.start]:
            count = f"{len(had)}, from {had.start}" if had.start else len(had)
            notes.append(f"{key}: the run had {count}, so {spans(outside)} matched nothing.")
    return notes


def _world_size(run: Run) -> int:
    return max((process.state.world_size for process in run.processes), default=1)


def _missing_ranks(run: Run) -> list[int]:
    if not run.processes:
        return []
    wanted, present = Ranges("ranks", run.settings.ranks), set(run.ranks)
    return [rank for rank in range(_world_size(run)) if rank in wanted and rank not in present]


def _incomplete_ranks(run: Run) -> list[int]:
    closed = {each.state.rank for each in run.processes if each.state.status != "running"}
    return _missing_ranks(run) + [rank for rank in run.ranks if rank not in closed]


def _no_modules_at_l0(run: Run) -> bool:
    states = [process.state for process in run.processes]
    # A task that watches no calls, such as grad_probe, reads the level in its own way.
    watches_calls = any(state.watches_calls for state in states)
    return run.level == "L0" and watches_calls and not any(each.modules_called for each in states)


def why_nothing(run: Run, task_failure: str | None) -> str:
    if not run.processes and (unattached := _not_attached(run)):
        return unattached
    if not run.processes:
        idle = "No process called a module" if run.level == "L0" else "No process ran torch"
        advice = "If the script called no module, use level=L1. " if run.level == "L0" else ""
        return (
            f"{idle} in the chosen steps, or none ran a backward that this task needs. {advice}"
            "Python must start without -I, -E or -S, which keep the probe out."
        )
    if _no_modules_at_l0(run):
        return _NO_MODULES
    return f"{task_failure or ''} Check steps, ranks, scope, include and exclude.".strip()
