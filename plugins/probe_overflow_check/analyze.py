"""Joins the ranks' findings: one origin, and the ranks that only received its value."""

from probe_overflow_check.options import Options
from probe_overflow_check.sections import sections
from probe_runner.plugin import Analysis, Finding, Run, counted, merge_by_site, spans


def analyze(run: Run, options: Options) -> Analysis:
    findings = sorted(run.reported, key=_when_it_mattered)
    received = [finding for finding in findings if finding.kind == "received"]
    if received and not any(finding.kind == "origin" for finding in findings):
        _promote_sender(findings, received[0])
    origins = merge_by_site(finding for finding in findings if finding.kind == "origin")
    if origins and received:
        _list_receivers(origins[0], received)
    others = merge_by_site(each for each in findings if each.kind not in ("origin", "received"))
    # An overflow has lost a real value, while the log of zero may have been meant.
    others.sort(key=lambda finding: not finding.details.get("overflow"))
    findings = origins + received + others
    return Analysis(findings, sections(findings), summary=_summary(run))


def _when_it_mattered(finding: Finding) -> tuple[int, int]:
    """An origin sorts by the step in which it reached a sink, which may be after its birth."""
    step, phase = finding.moment
    return finding.details.get("sink_step", step), phase


def _promote_sender(findings: list[Finding], received: Finding) -> None:
    """Make an origin of the latest value that seemed harmless on its own rank, but was sent on.

    A rank can send a bad value and keep none of it, as in a reduce-scatter or a pipeline.
    """
    senders = [finding for finding in findings if finding.details.get("sent")]
    if senders:
        sender = max(senders, key=lambda finding: finding.step or 0)
        sender.severity, sender.kind = "critical", "origin"
        sink = f"{received.details['sink']} on rank {received.rank}"
        # Older stored runs have no `birth`.
        birth = sender.details.get("birth", f"{sender.op} made a non-finite value")
        sender.message = f"{birth}, and it reached {sink}."


def _list_receivers(origin: Finding, received: list[Finding]) -> None:
    ranks = sorted({finding.rank or 0 for finding in received} - {origin.rank or 0})
    if ranks:
        origin.details["received_by"] = ranks
        origin.message += f" It was born on rank {origin.rank}; rank {spans(ranks)} received it."
    for finding in received:
        finding.severity = "info"
        del finding.details["remedy"]


def _summary(run: Run) -> str:
    states = [process.state for process in run.processes]
    kernels = sum(state.observed for state in states)
    steps = max((state.observed_steps for state in states), default=0)
    return f"Screened {kernels:,} kernel calls in {counted(steps, 'step')} for NaN and Inf."
