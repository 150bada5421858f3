"""Spares a test's Python processes the four seconds that importing torch and its compiler takes.

Under the fixture `warm`, each new Python process is a real one, but hands its command line,
environment and open files to a server that has imported all that. The server forks to run the
command. Tests of start-up, of signals and of the process tree should not use it.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def warm_environment():
    """The variables that make a process warm."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := os.path.join(folder, "warm"))
        listener.listen(64)
        command = [sys.executable, "-u", HERE / "server.py", str(listener.fileno())]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
        listener.close()
        yield {"WARM_SERVER": address, "PYTHONPATH": str(HERE / "site")}
        server.communicate()


@pytest.fixture(scope="module")
def warm(warm_environment):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARM_SERVER", warm_environment["WARM_SERVER"])
        patch.setenv("PYTHONPATH", warm_environment["PYTHONPATH"], prepend=os.pathsep)
        yield


@pytest.fixture
def cold(monkeypatch):
    """For one test of a warm file that must start Python from nothing."""
    monkeypatch.delenv("WARM_SERVER", raising=False)
