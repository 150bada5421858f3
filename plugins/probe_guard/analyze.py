"""Joins the tracer's findings with what the guard knows, and plots the run up to them."""

import contextlib
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from probe_guard.options import TRACER
from probe_guard.sections import charts
from probe_runner.plugin import Analysis, Finding, Run, counted, merge_by_site


def combine(run: Run, tracer: Analysis) -> Analysis:
    reported = [each for each in run.reported if each.task != TRACER]
    own = [each for each in reported if each.kind != "replayed"]
    traced = [each for each in tracer.findings if each.kind in ("origin", "received")]
    lesser = [each for each in tracer.findings if _is_worth_showing(each)]
    _prefer_birth_to_data(traced, lesser)
    for replayed in (each for each in reported if each.kind == "replayed"):
        for finding in traced:
            is_same_test = finding.details.get("test") == replayed.details.get("test")
            if finding.rank == replayed.rank and is_same_test:
                _add(finding, replayed)
    if any(each.kind == "origin" for each in traced):
        # The other ranks got the bad gradients from that one, so their own replays were clean.
        origins = {each.rank for each in traced}
        own = [each for each in own if each.kind != "unreproduced" or each.rank in origins]
    findings = [replace(each, task="guard") for each in traced + lesser] + _merged(own)
    for finding in findings:
        _add_command(finding, run)
    notes = [
        note for each in run.members.values() for p in each.processes for note in p.state.notes
    ]
    return Analysis(findings, charts(run, findings), notes, _summary(run))


def _is_worth_showing(finding: Finding) -> bool:
    """A replay may end before a GradScaler's skip, so a gradient's fate in it means nothing."""
    is_lesser = finding.kind not in ("origin", "received") and finding.reaches("medium")
    return is_lesser and finding.phase in ("forward", "data")


def _prefer_birth_to_data(traced: list[Finding], lesser: list[Finding]) -> None:
    """A value from an earlier round looks like data. An earlier replay may have seen it born."""
    if not traced or traced[0].phase != "data":
        return
    data = traced[0]
    for birth in lesser:
        is_open = birth.kind == "absorbed" and "absorbed_by" not in birth.details
        if is_open and (birth.rank, birth.step, birth.phase) == (data.rank, data.step, "forward"):
            birth.severity, birth.kind = data.severity, data.kind
            birth.message = f"{birth.op} made a NaN or Inf, and it reached {data.details['sink']}."
            traced[0] = lesser.pop(lesser.index(birth))
            return


def _merged(findings: list[Finding]) -> list[Finding]:
    in_order = sorted(findings, key=lambda each: each.moment)
    return merge_by_site(in_order, key=lambda each: (each.kind, each.site))


def _add(finding: Finding, replayed: Finding) -> None:
    details = dict(replayed.details)
    finding.details.update(details)
    sentences = [finding.message, *_sentences(details)]
    finding.message = " ".join(sentences)


def _add_command(finding: Finding, run: Run) -> None:
    """It takes the place of the reproducer's command. That script stays under `repro`."""
    command = run.environment.get("command", [])
    # A script that starts the probe itself is given `replay` in its own call.
    if "capsule" in finding.details and command and not command[0].endswith(".py"):
        if Path(command[0]).name.startswith("python") and command[1:2] != ["-m"]:
            command = command[1:] if command[0] == sys.executable else command
        elif command[0] == sys.executable:
            command = ["python", *command[1:]]
        folder = Path(finding.details["capsule"]) if finding.kind == "spike" else run.path
        with contextlib.suppress(ValueError):
            folder = folder.relative_to(Path.cwd())
        words = ["probe-runner", f"task={TRACER}", f"replay={folder}", "--", *command]
        finding.details["command"] = shlex.join(words)


def _sentences(details: dict[str, Any]) -> list[str]:
    said = []
    if "skips" in details:
        said.append(f"A GradScaler skipped {details['skips']} steps in a row for it.")
    if "sample" in details:
        said.append(f"Sample {details['sample']} of {_batch(details)} is at fault.")
    if details.get("likely"):
        said.append(
            "The op is only likely: the update was tried again from the state that it left."
        )
    if "same_loss" in details:
        bits = "the same bits as" if details["same_loss"] else "other bits than"
        said.append(f"The replayed loss has {bits} the run's.")
    return said


def _batch(details: dict[str, Any]) -> str:
    if details["batches"] <= 1:
        return "the batch"
    which = f"batch {details['batch']}" if "batch" in details else "a batch"
    return f"{which} (of {details['batches']} in the step)"


def _summary(run: Run) -> str:
    steps = max((process.state.observed_steps for process in run.processes), default=0)
    return f"Checked {counted(steps, 'step')} for NaN and Inf."
