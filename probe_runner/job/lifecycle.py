"""A job from its checked config to its report. The command line and the Python API share it."""

import shutil
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from probe_runner.config import schema
from probe_runner.config.settings import Settings
from probe_runner.errors import ExitCode, UsageError
from probe_runner.job.coverage import coverage_notes, failure_of
from probe_runner.job.environment import describe_environment, without_secrets
from probe_runner.job.hooks import Analysis, Plugin, load_plugin
from probe_runner.results.findings import by_importance
from probe_runner.store import files, folders
from probe_runner.store.run import Run


@dataclass
class Job:
    plugin: Plugin
    settings: Settings
    options: Any

    @property
    def parent_folder(self) -> Path:
        return Path(self.settings.output_dir).expanduser().absolute() / self.plugin.task.name


@dataclass
class Ending:
    """How the entrypoint ended: `finished`, `failed` or `interrupted`, and why."""

    status: str = "finished"
    reason: str | None = None
    notes: Sequence[str] = ()


def plan(task: str, settings: Mapping[str, Any], options: Mapping[str, Any]) -> Job:
    """Check plain config values, or raise UsageError. Nothing is written."""
    plugin = load_plugin(task)
    job = Job(
        plugin,
        schema.build(Settings, settings),
        schema.build(plugin.task.options, options, "task."),
    )
    if len(job.settings.scope) not in (0, 2) and not plugin.task.scope_lists:
        raise UsageError(
            f"scope takes two record names, not {len(job.settings.scope)}. "
            "Write 'scope=[first,last]', or use include for a pattern."
        )
    if plugin.task.check is not None:
        plugin.task.check(job.options, job.settings)
    return job


def create_folder(job: Job, command: Sequence[str]) -> Path:
    """Allocate the job's version, and write what is known before it runs."""
    folder = folders.allocate(job.parent_folder)
    name = job.plugin.task.name
    command = without_secrets(command)
    settings = replace(job.settings, args=without_secrets(job.settings.args))
    resolved = {"task": {"name": name, **vars(job.options)}, **vars(settings)}
    stored = {"task": name, "settings": settings, "options": job.options, "command": command}
    try:
        files.write_text(folder / files.CONFIG, OmegaConf.to_yaml(schema.escaped(resolved)))
        environment = describe_environment(job.settings, command)
        files.write_json(folder / files.ENVIRONMENT, environment, indent=2)
        files.write_json(folder / files.JOB, {"format": files.FORMAT, **stored}, indent=2)
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise folders.unwritable(folder.parent, error) from None
    return folder


def stored_job(run: Run) -> Job:
    plugin = load_plugin(run.task)
    return Job(plugin, run.settings, schema.build(plugin.task.options, run.options, "task."))


def conclude(
    folder: Path, ending: Ending, analysis: Analysis | None = None
) -> tuple[Run, Analysis]:
    """Analyse what the folder holds and write its reports.

    A task without an entrypoint does its work here, so its UsageError passes to the caller.
    An `analysis` stands in for the task's own, when that was interrupted.
    """
    from probe_runner.report.page import write_page

    run = Run(folder)
    job = stored_job(run)
    files.write_json(folder / files.ENDING, ending)  # For remaking the report.
    analysis = analysis or analyze(job, run)
    report = _report(job, run, analysis, ending)
    files.write_json(folder / files.REPORT, report, indent=2)
    run = Run(folder)
    try:
        write_page(run, analysis.sections)
    finally:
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
    try:
        analysis = job.plugin.hooks.probe_analyze(run=run, options=job.options)
    except UsageError as error:
        if not job.plugin.task.needs_entrypoint:
            raise
        return Analysis(failure=str(error))
    except Exception:
        failure = f"The probe failed in {run.task}'s analysis, through no fault of the script."
        return Analysis(failure=f"{failure}\n{traceback.format_exc()}")
    return analysis or Analysis(run.reported)


def _report(job: Job, run: Run, analysis: Analysis, ending: Ending) -> dict[str, Any]:
    findings = by_importance(analysis.findings)
    stopped = any(process.state.status == "stopped" for process in run.all_processes)
    if job.plugin.task.needs_entrypoint:
        status, error = failure_of(run, ending.status, ending.reason, stopped, analysis.failure)
        notes = coverage_notes(run)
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
        "findings": findings,
        "notes": list(dict.fromkeys([*ending.notes, *notes, *analysis.notes])),
    }
