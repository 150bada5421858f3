"""Find the operation, source line and step where a PyTorch script's numbers went wrong."""

from probe_runner.api import Probe, probe, run_task, step
from probe_runner.errors import ProbeAbort, ProbeError, UsageError
from probe_runner.results.findings import Finding
from probe_runner.store.run import Run, load_run
from probe_runner.tensors import summarize

__all__ = [
    "Finding",
    "Probe",
    "ProbeAbort",
    "ProbeError",
    "Run",
    "UsageError",
    "load_run",
    "probe",
    "run_task",
    "step",
    "summarize",
]
