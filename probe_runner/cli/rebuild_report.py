"""Makes a stored job's report again."""

import contextlib
from pathlib import Path

from probe_runner.config.schema import known_fields
from probe_runner.errors import UsageError
from probe_runner.job import planning, verdict
from probe_runner.job.hooks import Analysis
from probe_runner.results.findings import Finding
from probe_runner.store import files
from probe_runner.store.run import Run, load_run

_NO_ENDING = verdict.Ending(
    "interrupted",
    "The job left no record of its end: it was killed, its disk was full, or it is still running.",
)


def rebuild_report(path: str) -> int:
    """What `--report` does. The old report stays unless a new one can be made."""
    from probe_runner.report.terminal import print_report

    folder = Path(path).expanduser().resolve()
    # load_run explains a wrong path well, but it also refuses a damaged report, which we replace.
    run = Run(folder) if (folder / files.JOB).is_file() else load_run(path)
    if run.is_member:
        raise UsageError(f"{path} is a part of the run in {folder.parent}. Name that folder.")
    try:
        run, analysis = conclude_again(run)
    except OSError as error:
        raise UsageError(
            f"Cannot write to {folder}: {error.strerror}. Copy it to a writable disk with room."
        ) from None
    print_report(run, analysis.sections)
    return verdict.exit_code(run)


def conclude_again(run: Run) -> tuple[Run, Analysis]:
    """Write a stored job's reports, keeping how it ended."""
    ending, reported = _stored_ending(run), (run.path / files.REPORT).exists()
    job = planning.stored_job(run)
    # A task that runs no script does all its work in the analysis. If that work was interrupted,
    # the report says so, and the work is not started again.
    if not job.plugin.task.needs_entrypoint:
        ending = ending if reported else _NO_ENDING
        if ending.status != "finished":
            return verdict.conclude(run.path, ending, Analysis())
    earlier = _earlier_verdict(run) if reported else None
    if earlier is None:
        return verdict.conclude(run.path, ending)
    try:
        analysis = _complete_analysis(job, run, earlier)
    except UsageError as error:
        raise UsageError(f"The report in {run.path} is kept as it is. {error}") from None
    _keep_quoted_source(earlier, analysis.findings)
    return verdict.conclude(run.path, ending, analysis)


def _complete_analysis(job: planning.Job, run: Run, earlier: list[Finding]) -> Analysis:
    """Analyse the run, or raise UsageError if it has lost data since its report was made."""
    run.verify()
    ending = run.path / files.ENDING
    for name in files.read_json(ending).get("files", ()) if ending.exists() else ():
        if not (run.path / name).is_file():
            raise files.damaged(run.path / name, "it is missing")
    analysis = verdict.analyze(job, run)
    if analysis.failure and not analysis.findings:
        raise UsageError(analysis.failure)
    # Release 0.1 did not count its findings, so only the old report shows that a file is lost.
    lost = {each.rank or 0 for each in earlier} if not analysis.findings else set()
    for process in run.processes:
        if process.state.findings is None and process.state.rank in lost:
            files.read_json(process.folder / files.FINDINGS, list)
    return analysis


def _earlier_verdict(run: Run) -> list[Finding] | None:
    """The old report's findings. None if it is damaged, or has none because the job failed."""
    with contextlib.suppress(UsageError):
        if run.findings or run.status == "clean":
            return run.findings
    return None


def _keep_quoted_source(earlier: list[Finding], findings: list[Finding]) -> None:
    """Keep the source lines that the old report quoted: the script may have been edited since."""
    quoted = {(each.file, each.line): each.details for each in earlier if "source" in each.details}
    for finding in findings:
        details = quoted.get((finding.file, finding.line), {})
        finding.details |= {key: details[key] for key in ("source", "excerpt") if key in details}


def _stored_ending(run: Run) -> verdict.Ending:
    path = run.path / files.ENDING
    if not path.exists():
        return verdict.Ending() if run.status in ("clean", "findings") else _NO_ENDING
    return verdict.Ending(**known_fields(verdict.Ending, files.read_json(path)))
