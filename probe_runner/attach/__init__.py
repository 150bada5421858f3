"""Gets the probe into every Python process of an unmodified command."""

import os
import sys
from pathlib import Path

from probe_runner.job.environment import TEST_VARIABLE
from probe_runner.results.findings import is_installed
from probe_runner.store import files

# DeepSpeed's launcher passes a variable on to other nodes only if its name starts with PYTHON or
# one of a few other words.
RUN_VARIABLE = "PYTHON_PROBE_RUN"

# Because of the probe's small allocations, the top of glibc's heap is free after each backward.
# glibc would return that memory to the system and fault it in again, which doubles a step's page
# faults. A high trim threshold prevents that. Setting it also stops glibc from raising its mmap
# threshold as needed, so the mmap threshold is set to the value that it would have reached.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(256 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


def child_environment(folder: Path) -> dict[str, str]:
    """This process's environment, plus what makes a command write into the run at `folder`."""
    site = str(Path(__file__).parent / "site")
    search_path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
    attached = {**os.environ, "PYTHONPATH": search_path, RUN_VARIABLE: str(folder.absolute())}
    attached["PYTHON_PROBE_HOME"] = _home()
    return attached if _tunes_allocator() else {**attached, **ALLOCATOR}


def leave_test() -> None:
    os.environ.pop(TEST_VARIABLE, None)
    # Ranks that the test started ask each other to stop through this file.
    Path(os.environ[RUN_VARIABLE], files.STOP).unlink(missing_ok=True)


def _home() -> str:
    """This Python's version and packages, for a command that runs in an environment without us."""
    installed = [path for path in sys.path if is_installed(path)]
    checkout = Path(__file__).parents[2]  # An editable install is not among the packages.
    folders = [*installed, str(checkout), str(checkout / "plugins")]
    return os.pathsep.join([sys.implementation.cache_tag, *folders])


def _tunes_allocator() -> bool:
    named = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    return named or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
