"""Whole jobs, with real worker processes and ranks. Each imports torch, so tests share them."""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from probe_runner.cli import main
from probe_runner.job import planning, verdict
from probe_runner.plugin import BarChart, Matrix
from support import CASES, latest, write_script

pytestmark = pytest.mark.usefixtures("warm")

OPS = CASES / "operators" / "ops.py"
WRONG = Path(__file__).with_name("wrong_ops.py")
SHARDED = Path(__file__).with_name("sharded_ops.py")
QUICK = {"dtypes": ["float32"], "speed": False, "random_cases": 0, "timeout": 120}


def check(settings=None, **options):
    folder = planning.create_folder(planning.plan("op_check", settings or {}, QUICK | options), [])
    return verdict.conclude(folder, verdict.Ending())


def suites(text, folder=Path()):
    header = """
        import time, torch
        from probe_op_check.suite import Suite, Tensor
        ROWS = {"x": Tensor("B D")}
    """
    return str(write_script(header + text, folder / "suites.py"))


def findings_of(run, name):
    return [each for each in run.findings if each.name == name]


def verdicts(analysis):
    """Each operator's verdict, and its number of cases that passed."""
    return {name: (verdict, passed) for name, verdict, passed, *_ in analysis.sections[0].rows}


def test_the_bundled_suites_pass_when_nothing_is_named():
    run, analysis = check(dtypes=["bfloat16"])
    assert verdict.exit_code(run) == 0 and run.findings == []
    assert list(verdicts(analysis)) == ["cumprod", "where", "masked_fill", "skip_layer_norm"]


@pytest.fixture(scope="module")
def unsharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unsharded")
    cases = suites(f"""
        import runpy
        ops = runpy.run_path({str(OPS)!r})
        three = {{"x": Tensor("B D"), "skip": Tensor("B D"), "bias": Tensor("D")}}
        def suite(name, reference, inputs):
            return Suite(candidate=ops[name], reference=ops.get(reference), inputs=inputs)
        skip_norm = suite("skip_norm", "skip_norm_reference", three)
        without_alpha = suite("skip_norm_without_alpha", "skip_norm_reference", three)
        by_rows = suite("where_by_rows", "where_reference", ROWS)
        cumprod = suite("cumprod", None, ROWS)
        all_skipped = Suite(candidate=abs, reference=lambda x: x.dot(x), inputs=ROWS)
    """, folder)  # fmt: skip
    crashing = [f"{WRONG}:{name}" for name in ("segfault", "exits", "wrong_tail")]
    return check({"output_dir": folder}, suite=[*crashing, cases])


def test_the_verdicts_on_the_operator_cases(unsharded):
    run, analysis = unsharded
    assert verdicts(analysis)["skip_norm"][0] == verdicts(analysis)["cumprod"][0] == "passes"
    assert findings_of(run, "skip_norm") == findings_of(run, "cumprod") == []
    assert findings_of(run, "without_alpha")[0].kind == "wrong_value"
    [rows] = findings_of(run, "by_rows")
    assert (rows.kind, rows.phase, rows.file, rows.line) == ("error", "forward", str(OPS), 26)
    assert rows.details["case"]["shapes"] == [[0, 1]] and "empty" in rows.details["cause"]
    [matrix] = [x for x in analysis.sections if isinstance(x, Matrix) and "by_rows" in x.title]
    outcomes = {row: cells[0][0] for row, cells in zip(matrix.rows, matrix.cells, strict=True)}
    assert outcomes["B = 0"] == "fail" and outcomes["D = 0"] == "pass"


def test_crashes_are_findings_and_the_rest_go_on(unsharded):
    run, analysis = unsharded
    [segfault], [exits] = findings_of(run, "segfault"), findings_of(run, "exits")
    assert (segfault.kind, segfault.phase, segfault.severity) == ("crash", "forward", "critical")
    assert "SIGSEGV" in segfault.message and "# The crash." in segfault.details["source"]
    assert segfault.details["case"]["shapes"] == [[1, 1]]
    assert (exits.kind, exits.phase) == ("crash", "backward")
    assert all(verdicts(analysis)[name][1] > 15 for name in ("segfault", "exits"))


def test_a_failure_is_shrunk_to_its_smallest_case(unsharded):
    assert findings_of(unsharded[0], "wrong_tail")[0].details["case"]["shapes"] == [[1, 41]]


def test_skipping_every_case_is_an_error(unsharded):
    run, _ = unsharded
    [error] = run.report["error"].splitlines()
    assert verdict.exit_code(run) == 3 and "all_skipped" in error and "1D tensors expected" in error


def test_a_hang_is_a_finding_the_rest_go_on_and_a_command_shows_a_finding_again(tmp_path):
    folder = tmp_path / """it's a "${folder}", ü数=[1]\\n\\"""
    folder.mkdir()
    ops = write_script("""
        import time

        def reference(x):
            return x * 2

        def candidate(x):
            time.sleep(600 if x.shape == (3, 1) else 0)
            return x * (3 if x.shape == (8, 8) else 2)
    """, folder / "ops.py")  # fmt: skip
    names = {role: f"{ops}:{role}" for role in ("candidate", "reference")}
    run, analysis = check({"seed": 7}, **names, inputs=["B D"], timeout=6, backward=False)
    hang, wrong = run.findings
    assert hang.kind == "hang" and hang.details["case"]["shapes"] == [[3, 1]]
    assert (hang.file, hang.line) == (str(ops), 7)
    assert verdicts(analysis)["candidate"][1] > 15
    assert re.search(r"fails in forward \(\d of \d\d cases\)", analysis.summary)

    assert wrong.details["command"] in (run.path / "summary.md").read_text()
    words = shlex.split(wrong.details["command"])
    assert words[:3] == [sys.executable, "-m", "probe_runner"] and main(words[3:]) == 1
    [again] = latest("op_check").findings
    assert latest("op_check").path != run.path and again.message == wrong.message


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    return check({"output_dir": folder}, sharded=True, suite=[str(SHARDED)])


def test_sharding_tells_a_missing_rule_from_wrong_values(sharded):
    run, _ = sharded
    [no_rule] = findings_of(run, "no_rule")
    assert (no_rule.kind, no_rule.phase) == ("missing_sharding_rule", "backward")
    verdict = "passes unsharded; forward passes sharded; backward fails under every placement"
    assert no_rule.details["verdict"] == verdict
    wrong = findings_of(run, "local_relu")[0]
    assert (wrong.kind, wrong.details["case"]["mesh"]) == ("wrong_value", [2])
    assert wrong.details["case"]["placements"] == [["Partial()"]]


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="a fault of torch 2.13")
def test_torchs_cumprod_fails_sharded_and_the_bundled_one_passes(sharded):
    run, analysis = sharded
    [finding] = findings_of(run, "torch_cumprod")
    assert (finding.kind, finding.phase) == ("missing_sharding_rule", "backward")
    assert verdicts(analysis)["bundled_cumprod"][0] == "passes unsharded; passes sharded"
    [matrix] = [x for x in analysis.sections if x.title == "Placements of bundled_cumprod"]
    assert [column.split()[-1] for column in matrix.columns] == ["1", "2", "2x2"]
    assert {"Replicate", "Shard(size 2)", "uneven Shard(B)", "Partial"} <= set(matrix.rows)


def test_a_rank_that_raises_alone_does_not_hang_the_others(sharded):
    assert [(x.kind, x.rank) for x in findings_of(sharded[0], "one_rank")] == [("error", 1)]


def test_the_speed_gate_fails_only_the_slow_candidate():
    run, analysis = check(speed=True, sizes=["B=2", "B=4"], min_speedup=1, suite=suites("""
        def slowly(x):
            time.sleep(0.03 if x.shape in ((2, 5), (4, 5)) else 0)
            return x * 2

        slow = Suite(candidate=slowly, reference=lambda x: x * 2, inputs=ROWS)
        fast = Suite(candidate=lambda x: x * 2, reference=slowly, inputs=ROWS)
    """))  # fmt: skip
    [finding] = run.findings
    assert (finding.name, finding.kind, finding.details["count"]) == ("slow", "too_slow", 4)
    assert "CPU" in finding.details["device"] and "min_speedup" in finding.details["command"]
    assert [len(x.values) for x in analysis.sections if isinstance(x, BarChart)] == [4, 4]
    assert len((run.path / "speed.csv").read_text().splitlines()) == 9


def test_a_model_is_timed_by_batch_size_under_ddp():
    model = write_script("""
        import pathlib, torch

        torch.set_num_threads(2)

        class Model(torch.nn.Linear):
            def __init__(self):
                super().__init__(4, 2)

            def forward(self, x):
                pathlib.Path(f"batch{len(x)}-threads{torch.get_num_threads()}").touch()
                if torch.distributed.is_initialized():
                    pathlib.Path(f"rank{torch.distributed.get_rank()}-batch{len(x)}").touch()
                return super().forward(x)
    """)
    timing = {"speed": True, "sizes": ["B=2", "B=16"], "ddp_ranks": 2}
    run, analysis = check(candidate=f"{model}:Model", inputs=["B 4"], **timing)
    assert verdict.exit_code(run) == 0 and len(list(Path().glob("rank[01]-batch*"))) == 4
    assert len(analysis.sections[1].rows) == 4 and "DDP" in analysis.sections[1].caption
    # A small case is checked on one thread. A large one, and any timing, gets them all.
    assert all(map(os.path.exists, ["batch3-threads1", "batch2053-threads2", "batch16-threads2"]))


def test_a_name_that_cannot_be_imported_is_refused(capfd):
    assert main(["task=op_check", f"task.candidate={OPS}:absent", "task.inputs=[N]"]) == 2
    message = capfd.readouterr().err
    assert "cannot import absent" in message and "Traceback" not in message


@pytest.mark.usefixtures("cold")
def test_no_process_or_folder_outlives_a_killed_job(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = write_script("""
        import pathlib, subprocess, time

        def stuck(x):
            subprocess.Popen(["sleep", "600"])
            pathlib.Path("started").touch()
            time.sleep(600)
    """)
    words = [
        "task=op_check",
        f"task.candidate={script}:stuck",
        "task.inputs=[N]",
        "task.timeout=600",
    ]
    with subprocess.Popen([sys.executable, "-m", "probe_runner", *words]) as parent:
        while parent.poll() is None and not os.path.exists("started"):
            time.sleep(0.1)
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    _, alive = psutil.wait_procs(children, timeout=5)
    assert len(children) >= 3
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert not list(tmp_path.glob("op_check*"))
