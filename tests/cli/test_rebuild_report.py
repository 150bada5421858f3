"""`--report` on a job that has a report loses nothing of it."""

import shutil
from pathlib import Path

from probe_runner import load_run
from probe_runner.cli import main
from support import CASES, cli, probed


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
