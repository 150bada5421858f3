import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from probe_runner import load_run
from probe_runner.cli import main
from support import cli, write_script

JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
SUBMITIT = ["hydra/launcher=submitit_local"]


def summary():
    with open("outputs/sweeps/latest/summary.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_every_job_runs_and_the_highest_code_wins(capfd):
    assert main(["task=offline", "-m", "task.act=crash,refuse,find,pass"]) == 3
    rows = summary()
    assert [row["status"] for row in rows] == ["failed", "refused", "findings", "clean"]
    assert [row["exit_code"] for row in rows] == ["3", "2", "1", "0"]
    assert rows[2]["overrides"] == "task=offline task.act=find"
    assert load_run(rows[2]["folder"]).findings[0].message in rows[2]["first_finding"]
    assert "outputs/offline/v002" in capfd.readouterr().out.split("Sweep")[1]
    assert os.listdir() == ["outputs"] and sorted(os.listdir("outputs")) == ["offline", "sweeps"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["level=L0,L9"], "L9"),
        (["task=offline,stopper", "task.act=find"], "task.act is not a key"),
        (["seed=range(0,1000000000)"], "1000 jobs"),
        (["hydra.job.name=a,b"], "cannot be swept"),
        (["hydra.sweeper._target_=other.Sweeper"], "Only hydra/sweeper=basic"),
        (["hydra/launcher=jobib"], "Did you mean joblib?"),
    ],
)
def test_one_bad_job_starts_none(refused, words, said):
    assert said in refused("-m", *words)


@pytest.mark.parametrize("launcher", [[], JOBLIB, SUBMITIT], ids=["basic", "joblib", "submitit"])
def test_the_scripts_arguments_can_be_swept(launcher):
    write_script("import json, sys; print(json.dumps(sys.argv[1:]))")
    words = ["-m", "task=stopper", "args=[--v,1.10],[--v,1.1]", *launcher]
    words += ["--", "train.py", "a,b", "${x}"]
    # joblib keeps its workers until the process that started them ends.
    assert (cli(*words).returncode if launcher is JOBLIB else main(words)) == 3
    logs = [Path(row["folder"], "entrypoint.log").read_text() for row in summary()]
    expected = [["a,b", "${x}", "--v", version] for version in ("1.10", "1.1")]
    assert list(map(json.loads, logs)) == expected
    assert sorted(os.listdir()) == ["outputs", "train.py"]


def test_no_file_of_a_sweep_holds_a_secret():
    main(["-m", "task=stopper", "args=[--hf-token,abc123]", *SUBMITIT, "--", "true"])
    assert not [x for x in Path().rglob("*") if x.is_file() and b"abc123" in x.read_bytes()]
    assert summary()[0]["overrides"] == "task=stopper args=[--hf-token,<hidden>]"


def test_a_preset_can_hold_the_sweep():
    Path("grid.yaml").write_text(
        "task: offline\nhydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n"
        "      task.text: 1.10,007\n      seed: range(2)\n"
    )
    assert main(["--config-dir", ".", "--config-name", "grid", "output_dir=outputs"]) == 0
    runs = [load_run(row["folder"]) for row in summary()]
    jobs = [(run.options["text"], run.settings.seed) for run in runs]
    assert jobs == [("1.10", 0), ("1.10", 1), ("007", 0), ("007", 1)]


def test_sixteen_jobs_at_once_get_a_version_each():
    # Forks start closer together than a launcher's workers do, and share their imports.
    script = write_script("""
        import multiprocessing, sys
        from probe_runner.cli import main

        def job(seed):
            together.wait()
            sys.exit(main(["task=offline", f"seed={seed}"]))

        main(["task=offline", "output_dir=warm_up"])
        context = multiprocessing.get_context("fork")
        together = context.Barrier(16)
        for seed in range(16):
            context.Process(target=job, args=[seed]).start()
    """)
    subprocess.run([sys.executable, script], check=True, timeout=300)
    runs = [load_run(path) for path in Path("outputs/offline").glob("v*")]
    assert sorted(run.settings.seed for run in runs) == list(range(16))
    assert {run.status for run in runs} == {"clean"}
    assert load_run("outputs/offline/latest").path.name == "v016"


def test_a_killed_submitit_job_does_not_end_the_rest():
    assert main(["-m", "task=offline", "task.act=die,slow", *SUBMITIT]) == 3
    rows = summary()
    assert [row["status"] for row in rows] == ["interrupted", "clean"]
    assert Path(rows[0]["folder"], "report.html").exists()


@pytest.mark.parametrize(("launcher", "at_once"), [([], 1), (["cluster=local"], 2)], ids=str)
def test_a_signal_interrupts_running_jobs_and_starts_no_more(start, eventually, launcher, at_once):
    sweep = start("-m", "task=offline", "task.act=wait", "task.text=a,b,c", *launcher)
    eventually(lambda: len(list(Path().glob("waiting*"))) == at_once)
    sweep.send_signal(signal.SIGTERM)
    assert sweep.wait(120) == 3
    expected = ["interrupted"] * at_once + ["not started"] * (3 - at_once)
    assert [row["status"] for row in summary()] == expected
