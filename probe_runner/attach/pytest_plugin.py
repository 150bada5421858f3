"""Loaded when the command is pytest, so that a stop fails one test and the others still run."""

import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from probe_runner.attach import RUN_VARIABLE
from probe_runner.job.environment import TEST_VARIABLE
from probe_runner.store import files

# Looked up and not imported: the probe starts only once a test has imported torch.
_CHILD = "probe_runner.attach.child"


def pytest_runtest_logstart(nodeid: str) -> None:
    os.environ[TEST_VARIABLE] = nodeid


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    yield
    if _CHILD in sys.modules and (observation := sys.modules[_CHILD].current()):
        observation.end_test()


def pytest_runtest_logreport() -> None:
    """This follows each of a test's set-up, call and teardown."""
    if _CHILD in sys.modules:
        sys.modules[_CHILD].restart_if_stopped()


def pytest_runtest_logfinish() -> None:
    os.environ.pop(TEST_VARIABLE, None)
    # Ranks that the test started ask each other to stop through this file.
    Path(os.environ[RUN_VARIABLE], files.STOP).unlink(missing_ok=True)
