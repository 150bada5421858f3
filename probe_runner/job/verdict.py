"""Turns what a job stored into its report and its exit code."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from probe_runner.errors import ExitCode, UsageError
from probe_runner.job import coverage
from probe_runner.job.hooks import Analysis
from probe_runner.job.planning import Job, stored_job
from probe_runner.progress import waiting
from probe_runner.results.findings import by_importance
from probe_runner.results.ignoring import Ignores
from probe_runner.store import files, folders
from probe_runner.store.run import Run


@dataclass
class Ending:
    """How the entrypoint ended: `finished`, `failed` or `interrupted`, and why."""

    status: str = "finished"
    reason: str | None = None
    notes: Sequence[str] = ()


def conclude(
    folder: Path, ending: Ending, analysis: Analysis | None = None
) -> tuple[Run, Analysis]:
    """Analyse what the folder holds and write its reports.

    A task without an entrypoint does its work here, so its UsageError passes to the caller.
    An `analysis` stands in for the task's own, when that was interrupted.
    """
    from probe_runner.report.page import write_page
    from probe_runner.report.terminal import report_text

    run = Run(folder)
    job = stored_job(run)
    # `--report` needs the ending, and the list lets it notice that a process's file is lost.
    written = sorted(str(path.relative_to(folder)) for path in folder.rglob("rank*/*.json"))
    files.write_json(folder / files.ENDING, {**vars(ending), "files": written})
    analysis = analysis or analyze(job, run)
    report = _report(job, run, analysis, ending)
    files.write_json(folder / files.REPORT, report, indent=2)
    run = Run(folder)
    try:
        with waiting("writing the report"):
            write_page(run, analysis.sections)
        files.write_text(folder / files.SUMMARY, report_text(run))
    finally:
        if folder.parent.name == run.task:  # A copy elsewhere gets no link beside it.
            folders.mark_latest(folder)
    return run, analysis


def exit_code(run: Run) -> ExitCode:
    if run.status in ("failed", "interrupted"):
        return ExitCode.FAILED
    fail_on = run.settings.fail_on
    if fail_on == "never":
        return ExitCode.CLEAN
    if run.report.get("stopped") or any(finding.reaches(fail_on) for finding in run.findings):
        return ExitCode.FINDINGS
    return ExitCode.CLEAN


def analyze(job: Job, run: Run) -> Analysis:
    ignores = Ignores(job.settings.ignore)
    try:
        with waiting(f"{run.task} is analysing"):
            analysis = _combined(job, run, ignores) if job.members else _own_analysis(job, run)
        findings = ignores.applied(analysis.findings)
        notes = [*ignores.unmatched_notes(), *analysis.notes]
        return replace(analysis, findings=findings, notes=notes)
    except Exception as error:
        if isinstance(error, UsageError) and not job.plugin.task.needs_entrypoint:
            raise
        return Analysis(failure=_analysis_failure(run, error))


def _own_analysis(job: Job, run: Run) -> Analysis:
    analysis = job.plugin.hooks.probe_analyze(run=run, options=job.options)
    analysis = analysis or Analysis(run.reported)
    return replace(analysis, findings=[replace(each, task=run.task) for each in analysis.findings])


def _analysis_failure(run: Run, error: Exception) -> str:
    if isinstance(error, UsageError):
        return str(error)
    failure = f"The probe failed in {run.task}'s analysis, through no fault of the script."
    return f"{failure}\n{''.join(traceback.format_exception(error))}"


def _combined(job: Job, run: Run, ignores: Ignores) -> Analysis:
    """A member that broke fails the job. One that had nothing to check only gets a note."""
    analyses, failures = {}, {}
    for name, member in run.members.items():
        try:
            analyses[name] = _member_analysis(job.members[name], member, run)
            analyses[name].findings = ignores.applied(analyses[name].findings)
        except Exception as error:
            analyses[name], failures[name] = Analysis(), _analysis_failure(member, error)
        if failure := coverage.probe_failure(member) or failures.get(name):
            failures[name] = analyses[name].failure = failure
    combined = job.plugin.hooks.probe_combine(run=run, options=job.options, members=analyses)
    if failures:
        lines = [
            f"{name} failed, and the other tasks went on. {why}" for name, why in failures.items()
        ]
        combined.failure = "\n".join(lines)
    return combined


def _member_analysis(job: Job, member: Run, whole: Run) -> Analysis:
    analysis = _own_analysis(job, member)
    if not coverage.has_observed(member):
        analysis.failure = analysis.failure or coverage.why_nothing(member, None)
    notes = [*coverage.member_notes(member, whole), *analysis.notes]
    return replace(analysis, notes=notes)


def _report(job: Job, run: Run, analysis: Analysis, ending: Ending) -> dict[str, Any]:
    findings = [replace(each, task=each.task or run.task) for each in analysis.findings]
    findings = Ignores(job.settings.ignore).applied(findings)  # A stand-in skipped `analyze`.
    stopped = any(process.state.status == "stopped" for process in run.all_processes)
    if job.plugin.task.needs_entrypoint:
        status, error = coverage.failure_of(
            run, ending.status, ending.reason, stopped, analysis.failure
        )
        notes = coverage.coverage_notes(run)
    else:
        status, error, notes = ending.status, ending.reason, []
    if status == "finished" and analysis.failure:
        status, error = "failed", analysis.failure
    elif analysis.failure and analysis.failure not in (error or ""):
        notes.append(analysis.failure)
    if status == "finished":
        status = "findings" if any(each.reaches("medium") for each in findings) else "clean"
    return {
        "format": files.FORMAT,
        "task": run.task,
        "level": run.level,
        "status": status,
        "summary": analysis.summary,
        "error": error,
        "stopped": stopped,
        "findings": by_importance(findings),
        "notes": list(dict.fromkeys([*ending.notes, *notes, *analysis.notes])),
    }
