"""Runs tests/gpu in a process of its own, because torch cannot forget a device once it has one."""

import os
import subprocess
import sys

import pytest

from gpu import stand_in
from support import ROOT


@pytest.mark.skipif(stand_in.COMPILER is None, reason=stand_in.NO_COMPILER)
def test_the_device_tests_pass_on_the_stand_in(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'gpu'}", "tests/gpu"]
    environment = {**os.environ, "TEST_DEVICE": "stand-in"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
