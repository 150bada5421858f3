"""Loaded when the command is pytest, so that a stop fails one test and the others still run."""

import os
import sys
from collections.abc import Generator

import pytest

from probe_runner.attach import leave_test
from probe_runner.job.environment import TEST_VARIABLE

# Looked up and not imported: the probe starts only once a test has imported torch.
_CHILD = "probe_runner.attach.child"


def pytest_runtest_logstart(nodeid: str) -> None:
    os.environ[TEST_VARIABLE] = nodeid


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, None, None]:
    yield
    if _CHILD in sys.modules:
        sys.modules[_CHILD].end_test()


def pytest_runtest_logreport() -> None:
    """This follows each of a test's set-up, call and teardown."""
    if _CHILD in sys.modules:
        sys.modules[_CHILD].restart_if_stopped()


def pytest_runtest_logfinish() -> None:
    leave_test()
