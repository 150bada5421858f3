"""Fixtures for the tests of cli/, compose/ and launch/, whose conftest files import them."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from probe_runner.cli import main
from probe_runner.job import hooks

__all__ = ["composed", "eventually", "refused", "running", "start", "toy_tasks"]

TOYS = Path(__file__).parent / "toys"


@pytest.fixture(autouse=True)
def toy_tasks(monkeypatch):
    """Installs the tasks `offline`, `stopper` and `broken`, here and in every child."""
    monkeypatch.syspath_prepend(TOYS)
    monkeypatch.setenv("PYTHONPATH", str(TOYS), prepend=os.pathsep)
    hooks._entry_points.cache_clear()
    yield
    hooks._entry_points.cache_clear()


@pytest.fixture
def refused(capfd):
    """Run the command line here, check that it refuses and writes nothing, and give its message."""

    def run(*words):
        before = set(Path().rglob("*"))
        assert main(words) == 2
        out, err = capfd.readouterr()
        assert (out, err.count("\n")) == ("", 1), err
        assert set(Path().rglob("*")) == before
        return err

    return run


@pytest.fixture
def composed(capfd):
    def run(*words):
        code = main([*words, "--cfg", "job"])
        out, err = capfd.readouterr()
        assert code == 0, err
        return yaml.safe_load(out)

    return run


@pytest.fixture
def start():
    """Start the command line in the background. Whatever is left is killed after the test."""
    started = []

    def run(*words, **keywords):
        command = [sys.executable, "-m", "probe_runner", *map(str, words)]
        started.append(psutil.Popen(command, start_new_session=True, **keywords))
        return started[-1]

    yield run
    for process in started:
        with contextlib.suppress(psutil.Error, subprocess.SubprocessError):
            for each in [*process.children(recursive=True), process]:
                each.kill()


@pytest.fixture
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 180
        while not (result := condition()):
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.1)
        return result

    return wait


@pytest.fixture
def running():
    def check(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return check
