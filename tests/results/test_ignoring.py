import pytest
import torch

from probe_runner import Finding, ProbeAbort, UsageError, load_run, probe
from probe_runner.cli import main
from probe_runner.results.ignoring import Ignores
from support import CASES, latest, probed
from support.recorder import observed_by

pytestmark = pytest.mark.usefixtures("warm")

LIBRARY = "/env/site-packages/lib/layer.py"
STACK = [(LIBRARY, 7, "forward"), ("/src/net/model.py", 12, "forward"), ("/src/run.py", 3, "main")]


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("probe_runner.report.page.write_page", lambda *_: None)


@pytest.mark.parametrize(
    ("entry", "matches"),
    [
        ("origin", True),
        ("origin@layer.py:7", True),
        (f"origin@{LIBRARY}:7", True),
        ("origin@./net/model.py:12", True),
        ("spike", False),
        ("origin@layer.py:8", False),
        ("origin@yer.py:7", False),
        ("origin@run.py:3", False),
    ],
)
def test_what_an_entry_matches(entry, matches):
    ignores = Ignores([entry])
    finding = Finding("high", "origin", "Bad.", file=LIBRARY, line=7, details={"stack": STACK})
    [after] = ignores.applied(ignores.applied([finding]))
    expected = ("info", "Ignored: Bad.", entry) if matches else ("high", "Bad.", None)
    assert (after.severity, after.message, after.details.get("ignored")) == expected
    assert bool(ignores.unmatched_notes()) != matches


@pytest.mark.parametrize("entry", ["", "origin@a.py", "origin@:3", "@a.py:3", "origin@a.py:x"])
def test_a_malformed_entry_is_refused(entry):
    with pytest.raises(UsageError, match="KIND@FILE:LINE"):
        probe(ignore=[entry])


def two_faults(reached):
    weight = torch.ones(2, requires_grad=True)
    (weight.sum() + torch.tensor(-1.0).log()).backward()
    reached.append("first")
    (weight.sum() + torch.tensor(-1.0).sqrt()).backward()
    reached.append("second")


FIRST_FAULT = f"test_ignoring.py:{two_faults.__code__.co_firstlineno + 2}"


def test_an_ignored_origin_neither_stops_the_run_nor_hides_the_next():
    reached = []
    ignore = [f"origin@{FIRST_FAULT}", "orign"]
    run = probed("overflow_check", lambda: two_faults(reached), ignore=ignore)
    assert reached == ["first"]
    assert [(each.op, each.severity) for each in run.findings] == [
        ("sqrt", "critical"),
        ("log", "info"),
    ]
    assert "orign matched nothing. Did you mean origin?" in run.notes[0]


def test_an_entry_at_the_wrong_line_is_told_the_right_one():
    run = probed("overflow_check", lambda: two_faults([]), ignore=["origin@test_ignoring.py:1"])
    assert run.notes[0].endswith(f"matched nothing. That kind was found at {FIRST_FAULT}.")


def test_an_ignored_finding_does_not_abort():
    reached = []
    with pytest.raises(ProbeAbort, match="sqrt"):
        options, ignore = {"mode": "abort"}, f"nan@{FIRST_FAULT}"
        probed("tensor_check", lambda: two_faults(reached), options, ignore=ignore)
    assert reached == ["first"]


def test_a_task_that_knows_nothing_of_ignore_stops_no_run():
    def subscribe(session):
        def after_backward():
            session.report(Finding("high", "odd", "Odd."))
            session.stop("Odd.")

        session.subscribe(after_backward=after_backward)

    assert observed_by([subscribe], lambda: two_faults([]), ignore=["odd"]).status == "finished"


def test_in_a_checkup_on_two_ranks_and_in_a_rebuilt_report():
    words = ["task=checkup", "task.tasks=[overflow_check,grad_probe]", "nproc=2", "ignore=[origin]"]
    assert main([*words, "--", str(CASES / "ranks" / "ddp_one_bad_rank.py")]) == 0
    run = latest("checkup")
    assert not run.report["stopped"] and "critical" not in run.report["summary"]
    assert run.findings[0].details["original_severity"] == "critical"
    assert main(["--report", str(run.path)]) == 0
    assert load_run(run.path).findings == run.findings
