"""compare runs the user's command itself."""

from pathlib import Path

import pytest

from probe_compare.options import Options
from probe_compare.recording import subjobs
from probe_runner import UsageError, run_task
from probe_runner.cli import main
from probe_runner.plugin import Settings
from support import CASES, latest, write_script

RANKS = CASES / "pairs" / "one_against_ranks.py"


def test_one_process_against_fsdp_with_a_loss_that_is_divided_twice():
    vary = "task.vary={nproc:2,args:[--parallel,fsdp,--divide,--hf-token,abc]}"
    assert main(["task=compare", vary, "task.noise=false", "--", str(RANKS)]) == 1
    run = latest("compare")
    assert "every gradient is 0.500 times the baseline's" in run.findings[0].message
    assert run.findings[0].details["source"] == "loss.backward()"
    assert list(run.subjobs) == ["baseline", "candidate"]
    assert run.subjobs["candidate"].ranks == [0, 1]
    assert set(run.subjobs["baseline"].records["step"]) == set(range(5))
    assert "abc" not in (run.path / "config.yaml").read_text()
    assert main(["--report", str(run.path)]) == 1


def test_the_demo_names_the_line_of_its_planted_fault(warm, capfd):
    port = ["task=compare", "task.vary={args:[--port]}", "task.noise=false"]
    assert main(port) == 1
    assert "scale=self.scale" in latest("compare").findings[0].details["source"]
    assert "disk_budget_mb" not in capfd.readouterr().err
    assert main([*port, "demo=healthy"]) == 0


def test_a_side_that_crashes_fails_the_job_with_its_log():
    run = run_task("compare", write_script("raise SystemExit('no data here')"))
    assert run.status == "failed" and list(run.subjobs) == ["baseline"]
    assert "no data here" in run.report["error"] and "entrypoint.log" in run.report["error"]
    with pytest.raises(AssertionError, match="The baseline did not finish"):
        run.raise_for_findings()


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        ("task.vary={nprocs:2}", "Did you mean nproc"),
        ("task.vary={nproc:0}", "starts no rank"),
        ("task.vary={compile:maybe}", "compile: 'maybe' is not known"),
        ("task.vary={args:{lr:1}}", "list of words"),
        ("task.vary={output_dir:other}", "'output_dir' is not known"),
        ("task.vary={entrypoint:missing.py}", "missing.py does not exist"),
        ("task.vary=bf16", "task.vary"),
        ("task.baseline=somewhere", "task.candidate is required"),
    ],
)
def test_a_bad_key_is_refused_before_anything_runs(capsys, word, reason):
    assert main(["task=compare", word, "--", str(RANKS)]) == 2
    assert reason in capsys.readouterr().err
    assert not Path("outputs").exists()


def test_it_needs_a_command_or_two_folders_and_not_both(record):
    with pytest.raises(UsageError, match="script after --.*task.baseline"):
        run_task("compare")
    folders = {"baseline": record("loop"), "candidate": record("loop")}
    with pytest.raises(UsageError, match="runs no script with these options"):
        run_task("compare", RANKS, options=folders)
    run_task("compare", options=folders).raise_for_findings("info")


def test_both_sides_get_one_seed_and_the_steps_that_a_resumed_run_has():
    options = Options(vary={"args": ["--resume"], "first_step": 300})
    baseline, candidate = subjobs(options, Settings(args=["--lr", "1"]), {})
    assert baseline.settings["steps"] == ["300-304"] and "args" not in baseline.settings
    assert candidate.settings["args"] == ["--lr", "1", "--resume"]
    assert baseline.settings["seed"] == candidate.settings["seed"] == 0
