"""What a plugin may import without loading torch. `probe_runner.observing` has the rest."""

from probe_runner.config.patterns import Patterns
from probe_runner.config.schema import escaped, one_of
from probe_runner.config.settings import Settings
from probe_runner.errors import UsageError
from probe_runner.job.coverage import spans
from probe_runner.job.hooks import Analysis, Task, hookimpl
from probe_runner.report.spreadsheet import write_csv
from probe_runner.results.findings import Finding, site_details
from probe_runner.results.sections import BarChart, Heatmap, LineChart, Matrix, Section, Table
from probe_runner.store.run import Run, load_run

__all__ = [
    "Analysis",
    "BarChart",
    "Finding",
    "Heatmap",
    "LineChart",
    "Matrix",
    "Patterns",
    "Run",
    "Section",
    "Settings",
    "Table",
    "Task",
    "UsageError",
    "escaped",
    "hookimpl",
    "load_run",
    "one_of",
    "site_details",
    "spans",
    "write_csv",
]
