"""The example task, installed as a stranger would install it, beside a plugin that is broken."""

import os
import shutil
import subprocess
import sys

import pytest

from probe_runner import load_run
from support import ROOT, cli, latest, write_script

pytestmark = pytest.mark.usefixtures("warm")

EXAMPLE = ROOT / "examples" / "zero_check"

DEAD_RELU = """
    import torch

    class Net(torch.nn.Module):
        def forward(self, x):
            half = torch.relu(x - 4)
            dead = torch.relu(x - 99)
            return x + half + dead

    Net()(torch.arange(10.0) + torch.zeros(10))
"""
UNSUPPORTED_OPTION = """
    from dataclasses import dataclass
    from probe_runner.plugin import Task, hookimpl

    @dataclass
    class Options:
        phase: complex = 1j

    @hookimpl
    def probe_task():
        return Task("odd", Options)
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    source, site = shutil.copytree(EXAMPLE, folder / "source"), folder / "site"
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--disable-pip-version-check"]
    install = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", site]
    subprocess.run([*install, source], check=True)

    broken = site / "probe_broken-1.0.dist-info"
    broken.mkdir()
    (broken / "METADATA").write_text("Metadata-Version: 2.1\nName: probe-broken\nVersion: 1.0\n")
    (broken / "entry_points.txt").write_text("[probe_runner]\nbroken = probe_broken\nodd = odd\n")
    write_script(UNSUPPORTED_OPTION, site / "odd.py")
    (site / "probe_broken.py").write_text("import a_missing_library\n")
    return {**os.environ, "PYTHONPATH": str(site)}


def test_the_example_is_under_60_lines():
    files = [*EXAMPLE.glob("*.py"), EXAMPLE / "pyproject.toml"]
    assert sum(len(file.read_text().splitlines()) for file in files) < 60


def test_a_sweep_over_its_own_option_gives_a_report_for_each_job(environment):
    script = write_script(DEAD_RELU)
    done = cli("-m", "task=zero_check", "task.threshold=0.4,0.9", "--", script, env=environment)
    assert done.returncode == 1, done.stdout + done.stderr
    assert [each.line for each in load_run("outputs/zero_check/v001").findings] == [5, 6]
    run = latest("zero_check")
    assert [(each.name, each.line) for each in run.findings] == [("Torch.relu.1.forward", 6)]
    html = (run.path / "report.html").read_text(encoding="utf-8")
    assert "dead = torch.relu(x - 99)" in html and "<svg" in html
    assert "Torch.relu.1" in (run.path / "plots" / "share_of_zeros.svg").read_text()


def test_its_options_are_checked(environment):
    done = cli("task=zero_check", "task.treshold=1", env=environment)
    assert done.returncode == 2
    assert "task.threshold" in done.stderr


def test_a_broken_plugin_is_named_and_the_others_are_still_offered(environment):
    done = cli("task=broken", env=environment)
    assert done.returncode == 2
    assert "probe_broken" in done.stderr and "a_missing_library" in done.stderr
    assert "Traceback" not in done.stderr

    done = cli("--help", env=environment)
    assert done.returncode == 0
    assert "nearly all zero" in done.stdout and "overflow_check" in done.stdout
    assert "task broken" in done.stdout and "task odd" in done.stdout
