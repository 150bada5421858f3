"""At the budget the recording stops, the report says so, and the script goes on."""

import pytest
import torch

from probe_runner import UsageError, probe
from probe_runner.launch.size_forecast import SizeForecast
from probe_runner.store import tables
from support import probed


def train(steps=40, bad_step=None):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        output = model(torch.ones(4))
        optimizer.zero_grad()
        ((output - 9).log() if step == bad_step else output).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("task", ["grad_probe", "tensor_check"])
def test_whole_steps_are_kept_up_to_the_budget(task, capfd):
    run = probed(task, train, disk_budget_mb=0.06, level="L0")
    rows = run.records.groupby("step").size()
    assert run.processes[0].state.steps == 40 and 1 < len(rows) < 40 and rows.nunique() == 1
    assert any(f"stopped after step {rows.index[-1]}." in note for note in run.notes)
    assert (run.path / "rank0" / "records.arrow").stat().st_size < 60_000
    SizeForecast(run.path).say_when_known()
    said = capfd.readouterr().err
    assert 0.5 < int(said.split("after about ")[1].split()[0]) / len(rows) < 2


@pytest.mark.parametrize(("task", "named"), [("checkup", ["grad_probe"]), ("train_check", [])])
def test_one_forecast_names_the_task_whose_data_grows(task, named, capfd):
    forecast = SizeForecast(probed(task, lambda: train(steps=2)).path)
    capfd.readouterr()
    forecast.say_when_known()
    forecast.say_when_known(now=True)
    assert [line.split()[1] for line in capfd.readouterr().err.splitlines()] == named


def test_a_step_that_never_ends_is_cut(monkeypatch):
    monkeypatch.setattr(tables, "BATCH_ROWS", 50)
    run = probed("tensor_check", train, disk_budget_mb=0.02, step_on="manual")
    assert any("in the middle of step 0" in note for note in run.notes)
    assert 0 < len(run.records) < 300


def test_in_a_checkup_the_other_tasks_go_on():
    members = {"tasks": ["overflow_check", "grad_probe"]}
    run = probed("checkup", lambda: train(bad_step=30), members, disk_budget_mb=0.03)
    assert (run.findings[0].kind, run.findings[0].step) == ("origin", 30)
    assert [note.split(":")[0] for note in run.notes if "disk_budget_mb" in note] == ["grad_probe"]


@pytest.mark.parametrize("budget", [0, -1, float("nan")])
def test_a_budget_must_be_positive(budget):
    with pytest.raises(UsageError, match="disk_budget_mb"):
        probe(disk_budget_mb=budget)
