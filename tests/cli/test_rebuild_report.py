"""`--report` on a job that has a report loses nothing of it."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from probe_runner import load_run
from probe_runner.cli import main
from support import CASES, ROOT, cli, probed

pytestmark = pytest.mark.usefixtures("warm")


def test_damaged_data_leaves_the_report_as_it_is(capfd):
    run = probed("grad_probe", CASES / "gradients" / "detached_branch.py")
    data = run.path / "rank0" / "records.arrow"
    data.write_bytes(data.read_bytes()[:-100])
    assert main(["--report", str(run.path)]) == 2
    assert "truncated" in capfd.readouterr().err
    assert load_run(run.path).findings == run.findings != []


def test_findings_quote_the_script_as_it_was_when_it_ran():
    script = Path(shutil.copy(CASES / "gradients" / "detached_branch.py", "train.py")).absolute()
    run = probed("grad_probe", script)
    script.write_text("\n" * 4 + script.read_text())
    assert cli("--report", run.path).returncode == 1
    assert "detach()" in load_run(run.path).findings[0].details["source"]


def nan_loss():
    torch.nn.Linear(2, 2)(torch.ones(2)).sub(9).log().sum().backward()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("task", "lost"),
    [
        ("overflow_check", "rank0/findings.json"),
        ("overflow_check", "rank0/state.json"),
        ("checkup", "overflow_check/rank0/findings.json"),
        ("checkup", "grad_probe/rank0/records.arrow"),
        ("guard", "rank0/history.json"),
    ],
)
def test_a_lost_file_is_named_and_nothing_changes(task, lost, capfd):
    run = probed(task, nan_loss)
    (run.path / lost).unlink()
    before = contents(run.path)
    assert main(["--report", str(run.path)]) == 2
    assert lost in capfd.readouterr().err and contents(run.path) == before


def test_a_released_run_that_lost_its_findings_is_refused_too(capfd):
    stored = ROOT / "tests" / "contract" / "stored_runs"
    (found,) = stored.glob("**/overflow_check*/**/rank0/findings.json")
    folder = Path(shutil.copytree(found.parents[1], "run"))
    (folder / "rank0" / "findings.json").unlink()
    assert main(["--report", "run"]) == 2
    assert "findings.json" in capfd.readouterr().err


def test_only_our_own_latest_is_replaced():
    run = probed("overflow_check", nan_loss)
    for copy in ("a/copy", "b/overflow_check/v001", "c/overflow_check/v001"):
        shutil.copytree(run.path, copy)
    Path("b/overflow_check/latest").write_text("mine")
    Path("c/overflow_check/latest").symlink_to("checkpoint-7")
    for report in Path().glob("[abc]/**/report.json"):
        assert main(["--report", str(report.parent)]) == 1
    assert os.listdir("a") == ["copy"]
    assert Path("b/overflow_check/latest").read_text() == "mine"
    assert os.readlink("c/overflow_check/latest") == "checkpoint-7"
