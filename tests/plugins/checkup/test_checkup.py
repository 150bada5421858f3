import json
import os
from pathlib import Path

import pytest
import torch

from probe_runner import UsageError, load_run, probe
from probe_runner.cli import main
from probe_runner.job import hooks
from support import CASES, ROOT, latest, probed, run_script

pytestmark = pytest.mark.usefixtures("warm")

TRUTH = json.loads((CASES / "nonfinite" / "truth.json").read_text())
DETACHED = CASES / "gradients" / "detached_branch.py"
UNSTABLE = CASES / "unstable" / "sensor_model.py"


@pytest.fixture
def strangers(monkeypatch):
    for folder in (Path(__file__).with_name("toys"), ROOT / "examples" / "zero_check"):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    hooks._entry_points.cache_clear()
    yield
    hooks._entry_points.cache_clear()


@pytest.fixture
def no_page(monkeypatch):
    """Drawing the charts takes longer than running a case."""
    monkeypatch.setattr("probe_runner.report.page.write_page", lambda *_: None)


def train(steps=3):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()


def said(findings):
    return {(each.task, each.kind, each.message) for each in findings}


def all_said(run):
    folded = [other for each in run.findings for other in each.details.get("also_found", [])]
    return said(run.findings) | {(each["task"], each["kind"], each["message"]) for each in folded}


@pytest.mark.parametrize("case", [case for case in TRUTH if case.startswith("faulty")])
def test_the_origin_of_a_nan_comes_first_and_once(case, no_page):
    run, truth = probed("checkup", CASES / "nonfinite" / case), TRUTH[case]
    first = run.findings[0]
    assert (first.task, first.kind) == ("overflow_check", "origin")
    assert (first.phase, first.step) == (truth["phase"], truth["step"])
    assert first.line in truth["lines"]
    assert [each.severity for each in run.findings].count("critical") == 1


@pytest.mark.parametrize("case", [case for case in TRUTH if case.startswith("healthy")])
def test_a_healthy_script_raises_no_alarm(case, no_page):
    run = probed("checkup", CASES / "nonfinite" / case)
    assert run.status in ("clean", "findings")
    assert not [each for each in run.findings if each.reaches("high")]


@pytest.mark.parametrize("level", ["L0", "L1", "L2"])
@pytest.mark.parametrize(
    "script", [DETACHED, UNSTABLE, CASES / "nonfinite/faulty/siamese_sqrt_at_zero.py"]
)
def test_members_find_what_they_find_alone_and_change_no_bit(script, level, capsys, no_page):
    run_script(script)
    bare = capsys.readouterr().out, torch.get_rng_state().tolist()
    options = {"overflow_check": {"stop": False}, "grad_probe": {}, "free_benchmark": {}}
    options["tensor_check"] = {}
    together = {"tasks": list(options), **options, "free_benchmark.steps": []}
    run = probed("checkup", script, together, level=level)
    assert (capsys.readouterr().out, torch.get_rng_state().tolist()) == bare
    alone = [probed(task, script, own, level=level) for task, own in options.items()]
    assert all_said(run) == said(each for single in alone for each in single.findings) != set()
    for single in alone:
        assert len(run.members[single.task].records) == len(single.records)


def test_a_dead_branch_and_an_unstable_op_need_no_option():
    assert probed("checkup", UNSTABLE).findings[0].line == 11
    run = probed("checkup", DETACHED)
    assert {each.module for each in run.findings if each.reaches("high")} == {"side", "gate"}
    page = (run.path / "report.html").read_text()
    assert all(f'<section class="part"><h2>{name}</h2>' in page for name in run.members)
    assert "grad_probe/gradients.csv" in page
    assert load_run(run.path / "grad_probe").findings == run.findings[:2]
    assert main(["--report", str(run.path)]) == 1
    assert load_run(run.path).findings == run.findings


@pytest.mark.parametrize(
    ("steps", "checked", "words"),
    [([], [0, 1, 2, 10], "steps 0-2, 10 of the run's 12"), ([3, "7-9"], [3, 7, 8], "steps 3, 7-8")],
)
def test_free_benchmark_checks_a_few_of_the_chosen_steps(steps, checked, words, no_page):
    run = probed("checkup", lambda: train(12), steps=steps)
    assert sorted(set(run.members["free_benchmark"].records.step)) == checked
    assert run.members["grad_probe"].records.step.nunique() == (4 if steps else 12)
    assert any(note.startswith("free_benchmark") and words in note for note in run.notes)


def test_a_member_with_nothing_to_check_gets_a_note():
    run = probed("checkup", lambda: torch.nn.Linear(4, 4)(torch.ones(4)))
    assert run.status == "clean"
    assert any(note.startswith("grad_probe: no verdict. No gradient") for note in run.notes)
    assert probed("checkup", lambda: None).status == "failed"


@pytest.mark.parametrize("place", ["start", "handler", "table", "analysis"])
def test_a_failing_member_stops_no_other(place, strangers, no_page):
    options = {"tasks": ["flaky", "grad_probe"], "flaky": {"fails_in": place}}
    run = probed("checkup", DETACHED, options)
    assert run.status == "failed" and run.report["error"].startswith("flaky failed")
    assert ("no number" if place == "table" else f"planted in the {place}") in run.report["error"]
    assert "all 6 observed" in run.findings[0].message


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("task.tasks=[grad_prob]", "Did you mean grad_probe?"),
        ("task.tasks=[compare]", "compare watches no script"),
        ("task.tasks=[checkup]", "cannot be a member"),
        ("task.tasks=[grad_probe,grad_probe]", "lists grad_probe twice"),
        ("task.tasks=[]", "task.tasks is empty"),
        ("task.grad_probe.bound=[0]", "Did you mean task.grad_probe.bounds?"),
        ("task.grad_probe.bounds=[1,0]", "task.grad_probe.bounds must be strictly ascending"),
        ("task.grad_probe=1", "task.grad_probe.OPTION"),
        ("task.tensor_check.mode=abort", "tensor_check is not a member"),
        ("task.free_benchmark.steps=[a]", "task.free_benchmark.steps: 'a'"),
    ],
)
def test_refusals(words, cause, capfd):
    assert main(["task=checkup", words]) == 2
    assert cause in capfd.readouterr().err
    assert not Path("outputs").exists()


def test_a_refusal_in_python():
    with pytest.raises(UsageError, match="task.overflow_check.max_findings"):
        probe("checkup", options={"overflow_check": {"max_findings": 0}})


def test_a_sweep_over_a_strangers_option(strangers, capfd):
    words = ["task=checkup", "task.tasks=[overflow_check,zero_check]"]
    words += ["task.zero_check.threshold=0,2", "task.overflow_check.max_findings=2"]
    assert main(["-m", *words, "demo=healthy", "steps=0"]) == 1
    first, second = load_run("outputs/checkup/v001"), load_run("outputs/checkup/v002")
    assert ({each.task for each in first.findings}, second.status) == ({"zero_check"}, "clean")
    capfd.readouterr()
    assert main(["--config-dir", str(second.path), "--config-name", "config", "--cfg", "job"]) == 0
    assert "threshold: 2.0" in capfd.readouterr().out


def test_the_rank_at_fault_is_named():
    script = CASES / "ranks" / "ddp_one_bad_rank.py"
    assert main(["task=checkup", "nproc=2", "--", str(script)]) == 1
    run = latest("checkup")
    first = run.findings[0]
    assert (first.rank, first.step, first.op, first.line) == (1, 2, "log", 10)
    assert [each.severity for each in run.findings].count("critical") == 1
    assert run.members["grad_probe"].ranks == [0, 1]
