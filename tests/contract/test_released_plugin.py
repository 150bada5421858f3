"""A plugin that was written against the released API still works, alone and in a checkup."""

from pathlib import Path

import pytest
import torch

from probe_runner import UsageError
from probe_runner.job import hooks
from support import probed


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("released_plugin"))
    hooks._entry_points.cache_clear()
    yield
    hooks._entry_points.cache_clear()


def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    return model[0].weight.tolist()


def details(run):
    assert run.status == "findings", run.report["error"]
    return next(each.details for each in run.findings if each.kind == "facts")


def test_it_sees_what_it_saw_in_the_release_and_changes_no_bit():
    weights = []
    run = probed("released", lambda: weights.append(train()), exclude=["square"])
    assert weights == [train()]
    seen = details(run)
    expected = {
        "call": ["api", "linear", "0", "module"],
        "slots": ["input.0", "input.1", "input.2"],
        "rerun": [True, True],
        "dtypes": ["torch.float32"],
        "refusal": "it writes to a tensor that is not an argument",
        "parameters": ["0.weight", "0.bias"],
        "hideable": 0,  # A filter needs every call's name.
        "changed": 6,
        "backwards": 6,
        "unselected": 6,
        "modules": 9,
        "paths": ["", "0", "1"],
        "here": True,
        "crash": "None",
    }
    assert {key: seen[key] for key in expected} == expected
    assert seen["unrecorded"] > 0 and seen["writes"] > 0
    assert run.findings[0].details["source"].startswith("model(torch.randn(8, 4))")
    assert len(run.findings) == 1
    assert run.report["summary"] == "9 rows of steps 0-2 in 3 modules."
    assert {"Ran on 1 rank at level L1.", "Own note."} <= set(run.notes)
    assert (run.path / "rank0" / "own.txt").read_text() == r"\${x}"
    assert len((run.path / "norms.csv").read_text().splitlines()) == 10
    page = (run.path / "report.html").read_text()
    assert (page.count("<svg"), page.count("Caption."), "could not be" in page) == (3, 5, False)


@pytest.mark.parametrize("updates", ["hide", "show"])
def test_a_hidden_update_sends_it_no_calls_even_beside_a_task_that_watches_them(updates):
    alone = details(probed("released", train, {"updates": updates}))
    members = {"tasks": ["released", "overflow_check"], "released.updates": updates}
    for seen in (alone, details(probed("checkup", train, members))):
        assert (seen["hideable"], seen["changed"]) == (3, 6)
        assert seen.get("optimizer kernels", 0) == (6 if updates == "show" else 0)
        assert seen.get("optimizer calls", 0) == (6 if updates == "show" else 0)


def test_it_can_stop_the_run_and_refuse_a_config():
    run = probed("released", train, {"stop_at": 1})
    assert (run.report["stopped"], details(run)["changed"]) == (True, 4)
    with pytest.raises(UsageError, match="needs level=L1"):
        probed("released", train, level="L0")
