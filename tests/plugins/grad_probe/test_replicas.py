"""Two real ranks over gloo. One launch trains a model for each case."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

import probe_runner
from probe_runner.job.hooks import load_plugin
from support import cli
from support.gradient_models import compared, mlp, train, verdicts, watch

pytestmark = pytest.mark.usefixtures("warm")

HEALTHY = ["ddp", "ignoring", "fsdp", "tp", "by_hand", "own", "local_sgd"]
FAULTY = ["tampered", "nudged", "forgotten"]


def bare(name):
    """Without the prefix that keeps several models of one class apart."""
    return re.sub(r"^Sequential\w*\.", "", name)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("spread.py")
    result = cli("task=grad_probe", "--", script, *HEALTHY, *FAULTY, cwd=folder)
    assert result.returncode == 1, result.stdout + result.stderr
    return probe_runner.load_run(folder / "outputs" / "grad_probe" / "latest")


def test_replicas_that_part_are_found_and_nothing_else(run):
    found = {
        (each.severity, each.kind, bare(each.name), each.step, each.rank) for each in run.findings
    }
    assert found == {
        ("high", "replica_weights", "nudged.0.bias", 1, 1),
        ("high", "replica_gradients", "tampered.2.weight", 1, 1),
        ("medium", "replica_gradients", "forgotten.0.weight", 0, 1),
    }
    named = {
        bare(name).split(".")[0] for each in run.findings for name in each.details["parameters"]
    }
    assert named == set(FAULTY)
    assert any("own.0.weight" in note and "not compared" in note for note in run.notes)
    assert any("local_sgd.0.weight" in note and "joined again" in note for note in run.notes)


def test_rank_local_silences_parameters(run):
    plugin = load_plugin("grad_probe")
    options = plugin.task.options(rank_local=FAULTY)
    assert plugin.hooks.probe_analyze(run=run, options=options).findings == []


def test_shards_add_up_to_the_whole_parameter(run):
    expected = json.loads((run.path.parents[2] / "norms.json").read_text())
    whole = pd.read_csv(run.path / "whole_gradients.csv").query("step == 2 and rank == 0")
    whole = whole.set_index(whole["name"].map(bare)).loc[list(expected)]
    assert whole["norm"].to_dict() == pytest.approx(expected, rel=1e-5)
    assert whole.loc[["fsdp.0.weight", "fsdp.2.weight", "tp.0.weight"], "numel"].tolist() == [
        24,
        6,
        24,
    ]


def test_compare_pairs_ranks(run):
    result = compared(run, run)
    assert verdicts(result) == []
    assert set(pd.read_csv(result.path / "gradient_agreement.csv")["rank"]) == {0, 1}


def test_compare_says_which_rank_has_no_partner(run):
    notes = compared(run, watch(lambda: train(mlp(), 1))).notes
    assert any("Only the baseline has rank 1" in note for note in notes)
