"""What a plugin may import without loading torch. `probe_runner.observing` has the rest."""

from probe_runner.capture.user_files import is_user_file
from probe_runner.config.patterns import Patterns
from probe_runner.config.schema import escaped, one_of
from probe_runner.config.settings import Settings
from probe_runner.errors import UsageError
from probe_runner.job.coverage import spans
from probe_runner.job.hooks import Analysis, Subjob, Task, hookimpl
from probe_runner.ops.dtypes import dtype_info, is_mask_constant
from probe_runner.ops.info import OpInfo, op_info
from probe_runner.ops.names import parse_record, parse_slot
from probe_runner.progress import waiting
from probe_runner.report.spreadsheet import write_csv
from probe_runner.report.text import counted, listed
from probe_runner.results.findings import Finding, is_installed, merge_by_site, site_details
from probe_runner.results.sections import (
    BarChart,
    Heading,
    Heatmap,
    LineChart,
    Matrix,
    Section,
    Table,
)
from probe_runner.store.run import Run, load_run

__all__ = [
    "Analysis",
    "BarChart",
    "Finding",
    "Heading",
    "Heatmap",
    "LineChart",
    "Matrix",
    "OpInfo",
    "Patterns",
    "Run",
    "Section",
    "Settings",
    "Subjob",
    "Table",
    "Task",
    "UsageError",
    "counted",
    "dtype_info",
    "escaped",
    "hookimpl",
    "is_installed",
    "is_mask_constant",
    "is_user_file",
    "listed",
    "load_run",
    "merge_by_site",
    "one_of",
    "op_info",
    "parse_record",
    "parse_slot",
    "site_details",
    "spans",
    "waiting",
    "write_csv",
]
