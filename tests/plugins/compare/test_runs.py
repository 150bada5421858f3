"""What is paired, refused and reported."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from probe_runner import UsageError
from probe_runner.cli import main
from support import cli, latest, probed

pytestmark = pytest.mark.usefixtures("warm")


def copied(run, name="copy"):
    return Path(shutil.copytree(run, name))


def with_ranks(name, *runs):
    """One run whose ranks hold the records of these."""
    folder = copied(runs[0], name)
    for rank, run in enumerate(runs[1:], 1):
        state = copied(run / "rank0", folder / f"rank{rank}") / "state.json"
        state.write_text(json.dumps(json.loads(state.read_text()) | {"rank": rank}))
    return folder


def section(analysis, title):
    return next(each for each in analysis.sections if each.title == title)


def test_the_table_separates_introduced_from_inherited_error(record, compare):
    analysis = compare(record("cnn"), record("cnn", "padding"))
    rows = pd.read_csv(analysis.csv).query(
        "step == 0 and slot == 'output.0' and phase == 'forward'"
    )
    rows = rows.set_index("module")
    assert rows.grade["blocks.0"] == "identical"
    assert rows.origin[rows.origin == "introduced"].index.tolist() == ["blocks.1.conv"]
    assert (rows.grade["head"], rows.origin["head"]) == ("diverged", "inherited")


def test_the_chart_marks_the_first_divergence(record, compare):
    chart = section(compare(record("cnn"), record("cnn", "padding")), "Error along the model")
    x, errors = chart.series["forward"]
    at = x.index(chart.mark[0])
    assert "blocks.1.conv" in chart.mark[1] and "The forward peaks in" in chart.caption
    assert chart.x_names[chart.mark[0]] == "blocks.1.conv"
    assert max(errors[:at]) < 1e-8 and errors[at] > 0.1


def test_calls_without_a_partner_are_listed(record, compare):
    analysis = compare(record("transformer", "", "L1"), record("transformer", "fused", "L1"))
    rows = section(analysis, "Calls without a partner").rows
    lone = {(side, name.split(".")[1]) for side, _, _, name, _, _ in rows}
    assert {("baseline", "softmax"), ("candidate", "scaled_dot_product_attention")} <= lone
    assert not any(op == "linear" for _, op in lone)


def test_saved_tensors_give_exact_errors_that_the_sketches_estimate(record, compare):
    def row(**keywords):
        analysis = compare(record("cnn", **keywords), record("cnn", "bf16", **keywords))
        return pd.read_csv(analysis.csv).query("module == 'stem' and slot == 'output.0'").iloc[0]

    estimated, exact = row(), row(save=("stem",))
    assert (estimated.basis, exact.basis) == ("sketch", "saved tensors")
    assert estimated.error == pytest.approx(exact.error, rel=0.3)
    assert 0.9999 < exact.cosine < 1 and 0 < exact.largest_error < 0.1


def test_rename_pairs_two_implementations(record, compare):
    baseline, candidate = record("transformer"), record("transformer", "renamed tanh")
    analysis = compare(baseline, candidate, rename={"blocks": "layers", "typo": "other"})
    assert analysis.alarms[0].module == "layers.1.mlp.1"
    assert any("typo matched no module" in note for note in analysis.notes)


def test_ranks_are_paired_and_the_earliest_cause_leads(record, compare):
    healthy = record("cnn")
    baseline = with_ranks("a", healthy, healthy, healthy)
    analysis = compare(baseline, with_ranks("b", record("cnn", "lr"), record("cnn", "padding")))
    assert [(each.rank, each.module) for each in analysis.alarms] == [(1, "blocks.1.conv")]
    assert "Only the baseline has rank 2, which was not compared." in analysis.notes


@pytest.mark.parametrize(
    ("model", "words", "level", "kinds"),
    [
        ("cnn", "bf16", "L0", []),
        ("lstm", "native", "L2", []),
        ("cnn", "padding", "L0", ["introduced"]),
        ("cnn", "lr", "L0", ["optimizer"]),
        ("cnn", "frozen", "L0", ["missing_gradient"]),
        ("cnn", "seed", "L0", ["initial_weights"]),
    ],
)
def test_a_run_with_no_outcomes_is_judged_by_its_records(
    record, compare, model, words, level, kinds
):
    old = copied(record(model, "", level))
    state = json.loads((old / "rank0" / "state.json").read_text())
    del state["tables"]["outcomes"]
    (old / "rank0" / "state.json").write_text(json.dumps(state))
    assert [each.kind for each in compare(old, record(model, words, level)).alarms][:1] == kinds


def test_steps_without_a_partner_are_said(record, compare):
    notes = compare(record("cnn"), record("cnn", steps=2)).notes
    assert "Only the baseline has step 0-1, which was not compared." in notes


def test_a_last_op_without_a_partner_is_compared(compare):
    x = torch.linspace(-2, 2, 50)
    runs = [probed("tensor_check", lambda op=op: op(x * 2)).path for op in (torch.tanh, torch.erf)]
    assert [finding.op for finding in compare(*runs).alarms] == ["erf"]


@pytest.mark.parametrize(
    ("baseline", "candidate", "reason"),
    [
        ({"level": "L0"}, {"level": "L1"}, "one level"),
        ({"steps": 0}, {"steps": 2}, "same steps"),
    ],
)
def test_runs_with_nothing_in_common_are_refused(record, compare, baseline, candidate, reason):
    with pytest.raises(UsageError, match=f"nothing in common.*{reason}"):
        compare(*(record(**{"model": "cnn", **side}) for side in (baseline, candidate)))


def test_what_is_no_full_recording_is_refused(record, compare):
    def work():
        torch.ones(3).log()

    refusals = {
        Path(): "is not a run",
        probed("overflow_check", work).path: "run of overflow_check",
        probed("tensor_check", work, {"mode": "report"}).path: "task.mode=all",
    }
    for folder, message in refusals.items():
        with pytest.raises(UsageError, match=f"task.candidate: .*{message}"):
            compare(record("cnn"), folder)


def test_a_truncated_file_or_a_newer_format_is_refused(record, compare):
    copy = copied(record("cnn"))
    data = copy / "rank0" / "records.arrow"
    data.write_bytes(data.read_bytes()[:-100])
    with pytest.raises(UsageError, match="records.arrow is damaged"):
        compare(record("cnn"), copy)
    (copy / "job.json").write_text('{"format": 99}')
    with pytest.raises(UsageError, match="newer"):
        compare(record("cnn"), copy)


def test_a_report_made_again_compares_the_same_runs_after_latest_has_moved(record):
    link = Path("latest")
    link.symlink_to(record("cnn", "padding"))
    assert main(["task=compare", f"task.baseline={record('cnn')}", "task.candidate=latest"]) == 1
    link.unlink()
    link.symlink_to(record("cnn"))
    assert main(["--report", "outputs/compare/v001"]) == 1


def test_the_command_line_takes_odd_paths_and_shows_what_differs(record):
    copied(record("transformer"), "基线 lr=1")
    candidate = record("transformer", "renamed tanh", seed=0)
    done = cli(
        "task=compare", 'task.baseline="基线 lr=1"', f"task.candidate={candidate}",
        "task.rename={blocks:layers}",
    )  # fmt: skip
    assert done.returncode == 1, done.stderr
    run = latest("compare")
    assert run.findings[0].module == "layers.1.mlp.1"
    assert "Environment and config" in done.stdout and "seed" in done.stdout
    top, _, rest = (run.path / "report.html").read_text(encoding="utf-8").partition("</header>")
    assert "Only the candidate ran with: seed=0." in top
    assert ">layers.0." in rest.partition("Error along the model")[2].partition("</svg>")[0]
