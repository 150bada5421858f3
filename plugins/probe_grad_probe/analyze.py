"""Turns the stored gradients into findings, notes and sections."""

from dataclasses import replace

import pandas as pd

from probe_grad_probe import sections
from probe_grad_probe.history import History
from probe_grad_probe.magnitudes import (
    FULL_HISTORY,
    applied_nonfinite,
    endless_skips,
    spikes,
    vanishing,
)
from probe_grad_probe.negligible import collapsed, only_noise
from probe_grad_probe.options import Options
from probe_grad_probe.replicas import Replicas
from probe_grad_probe.stalled import dead_gradients, lost_updates, never_updated, stale_tensors
from probe_grad_probe.tables import MANUAL
from probe_runner.plugin import Analysis, Finding, Patterns, Run, counted, listed, spans

MAX_OF_A_KIND = 12
NEAR_UNDERFLOW = 1e-30


def analyze(run: Run, options: Options) -> Analysis:
    history = History(run)
    notes = _pattern_notes(run, options, history.parameters)
    if not (history.local["has_grad"].any() or history.local["skipped"].any()):
        return Analysis(notes=notes, failure=_why_nothing(history))
    findings = _check(history, options)
    if history.local["rank"].nunique() > 1:
        replicas = Replicas(history, Patterns(options.rank_local))
        findings = replicas.findings() + findings
        notes += _replica_notes(replicas)
    elif history.several_ranks:
        notes.append("Only one rank was observed, so replicas were not compared.")
    findings = _without_flood(findings)
    return Analysis(
        findings,
        sections.build(run, history, options, findings),
        notes + _step_notes(history) + _parameter_notes(history),
        _summary(history),
    )


def _check(history: History, options: Options) -> list[Finding]:
    """By step, and within a step the causes first: vanishing leads to zeros and lost updates."""
    left_out = never_updated(history)
    # Nothing clears the gradients of such parameters, so their sizes mean nothing.
    ignored = _named(left_out)
    vanished = vanishing(history, options.vanishing_factor, ignored)
    noise = only_noise(history, _before(history, vanished))
    explained = _named(noise) | set(stale_tensors(history) if left_out else ())
    dead = dead_gradients(history, explained)
    findings = [
        *applied_nonfinite(history),
        *endless_skips(history),
        *left_out,
        *vanished,
        *spikes(history, options.spike_factor, ignored | explained),
        *collapsed(history),
        *(each for each in dead if not _underflowed(history, each, vanished)),
        *noise,
        *lost_updates(history, _named(vanished) | explained),
    ]
    return sorted(findings, key=lambda finding: finding.step or 0)


def _named(findings: list[Finding]) -> set[str]:
    return {name for finding in findings for name in finding.details["parameters"]}


def _before(history: History, vanished: list[Finding]) -> list[str]:
    """The parameters up to the last one whose gradient has vanished."""
    order = history.layers["order"]
    return list(order.index[order <= order[list(_named(vanished))].max()])


def _underflowed(history: History, dead: Finding, vanished: list[Finding]) -> bool:
    """Whether this gradient is zero only because a vanishing gradient underflowed before it."""
    order = history.layers["order"]
    return dead.kind == "zero_gradient" and any(
        each.details["norm"] < NEAR_UNDERFLOW and order[dead.name] < order[each.name]
        for each in vanished
    )


def _without_flood(findings: list[Finding]) -> list[Finding]:
    """Keep the first of each kind, and let one more stand for the rest."""
    kinds: dict[tuple[str, str], list[int]] = {}
    for place, finding in enumerate(findings):
        kinds.setdefault((finding.kind, finding.severity), []).append(place)
    kept: dict[int, Finding] = {}
    for places in kinds.values():
        kept |= {place: findings[place] for place in places[: MAX_OF_A_KIND + 1]}
        if len(rest := places[MAX_OF_A_KIND:]) > 1:
            kept[rest[0]] = _for_all([findings[place] for place in rest])
    return [kept[place] for place in sorted(kept)]


def _for_all(findings: list[Finding]) -> Finding:
    first, *rest = findings
    others = listed(f"{each.name} at step {each.step}" for each in rest)
    modules = list(dict.fromkeys(each.module for each in findings))
    return replace(
        first,
        message=f"{first.message} Likewise: {others}.",
        details={**first.details, "modules": modules, "count": len(findings)},
    )


def _why_nothing(history: History) -> str:
    states = set(history.parameters.get("state", ()))
    if "unselected" in states and "watched" not in states:
        return "No trainable parameter is selected. Check task.params, include and exclude."
    if states == {"frozen"}:
        return "No gradient was observed: every parameter is frozen."
    return (
        "No gradient was observed. In the chosen steps the script ran no backward pass, never "
        "stepped its optimizer, or cleared the gradients before that step."
    )


def _pattern_notes(run: Run, options: Options, parameters: pd.DataFrame) -> list[str]:
    names = set(parameters.get("name", ()))
    keys = {
        "task.params": options.params,
        "task.rank_local": options.rank_local,
        "include": run.settings.include,
        "exclude": run.settings.exclude,
    }
    notes = [f"Only what task.params=[{','.join(options.params)}] selects was observed."]
    notes = notes if options.params else []
    for key, values in keys.items():
        patterns = Patterns(values)
        for name in names:
            patterns.matches(name)
        notes += [f"{key}: {each!r} matched no parameter's name." for each in patterns.unmatched()]
    return notes


def _replica_notes(replicas: Replicas) -> list[str]:
    notes = _about(
        replicas.unpaired,
        "share neither their first weights nor their first gradient with another rank, and were "
        "not compared between ranks",
    )
    notes += _about(replicas.averaged, "part between ranks and are joined again, as in local SGD")
    if replicas.uneven:
        notes.append("The ranks took different numbers of steps, so those may not be aligned.")
    return notes


def _step_notes(history: History) -> list[str]:
    rows, notes = history.distinct, []
    if rows["skipped"].any():
        skipped = spans(rows.loc[rows["skipped"], "step"].unique())
        notes.append(f"Step {skipped} was skipped: its gradients were not judged.")
    if len(history.applied) < (~rows["skipped"]).sum():
        notes.append("Steps after the first non-finite gradient are kept, but were not judged.")
    elif len(history.applied.drop_duplicates(["step", "repeat"])) <= FULL_HISTORY:
        notes.append(f"Spikes may have been missed: judging them takes {FULL_HISTORY + 1} steps.")
    return notes


def _parameter_notes(history: History) -> list[str]:
    rows, parameters = history.distinct, history.parameters
    names = rows.groupby("name", sort=False).agg(
        optimizer=("optimizer", "max"), lr=("lr", "max"), partial=("partial", "any")
    )
    unheld = names.index[names["optimizer"] == MANUAL]
    unseen = parameters[~parameters["name"].isin(names.index)]
    return [
        *_about(
            unseen.loc[unseen["state"] == "watched", "name"],
            "were not observed, since their optimizer took no step",
        ),
        *_about(
            unheld if len(unheld) < len(names) else [],
            "are trainable but in no optimizer, and were read after the backward pass",
        ),
        *_about(names.index[names["lr"] == 0], "had a learning rate of 0 in every step"),
        *_about(
            names.index[names["partial"]],
            "had gradients that were not yet reduced over their mesh: those figures are one rank's",
        ),
        *_about(
            rows.loc[rows["shards_seen"] < rows["shards"], "name"],
            "have shards on ranks or in steps that were not observed: figures cover the rest",
        ),
        *_about(
            unseen.loc[unseen["state"] == "unreadable", "name"],
            "are of a tensor type that cannot be read, and were not observed",
        ),
    ]


def _about(names: pd.Series | list[str], text: str) -> list[str]:
    return [f"Parameters that {text}: {listed(names)}."] if len(names) else []


def _summary(history: History) -> str:
    rows, parameters = history.local, history.parameters
    frozen = len(set(parameters.loc[parameters["state"] == "frozen", "name"]) - set(rows["name"]))
    ranks = f" on {counted(rows['rank'].nunique(), 'rank')}" if history.several_ranks else ""
    return (
        f"Checked the gradients of {rows['name'].nunique()} parameters over "
        f"{counted(rows['step'].nunique(), 'step')}{ranks}."
    ) + (f" {frozen} more are frozen." if frozen else "")
