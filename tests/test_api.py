"""The Python API, the stored run, and what a report says when little was seen."""

import json
import random
from pathlib import Path

import pytest
import torch
from torch import nn

import probe_runner
from probe_runner import ProbeError, UsageError, load_run, probe
from probe_runner.config.patterns import Patterns
from support import probed


def infer():
    model = nn.Linear(2, 2)
    for _ in range(3):
        model(torch.ones(2))


def test_start_and_stop_write_the_next_version():
    for version in ("v001", "v002"):
        running = probe("tensor_check", level="l0").start()
        infer()
        run = running.stop()
        assert run is running.run and run.path.name == version and run.level == "L0"
    assert load_run("outputs/tensor_check/latest").records.step.unique().tolist() == [0, 1, 2]
    stored = {path.name for path in run.path.iterdir()}
    assert {"report.json", "report.html", "config.yaml", "environment.json", "rank0"} <= stored


def test_a_disabled_probe_does_nothing():
    with probe(enabled=False) as running:
        infer()
        probe_runner.step()
    assert running.run is None and not Path("outputs").exists()


def test_one_probe_at_a_time():
    with probe(), pytest.raises(UsageError, match="already running"):
        probe().start()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"levl": "L1"}, "Did you mean level"),
        ({"level": "L3"}, "L0, L1, L2, mix"),
        ({"steps": "5-2"}, "runs backwards"),
        ({"ranks": -1}, "neither a number"),
        ({"seed": 2**32}, "out of range"),
        ({"seed": "x"}, "seed"),
        ({"scope": ["Torch.add.0.forward"]}, "two record names"),
        ({"scope": ["Module.a.Linear.forward.0"] * 2}, "not a record name of level L1"),
        ({"output_dir": __file__}, "Cannot write"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(UsageError, match=cause):
        probe(**settings).start()


def test_seed_and_determinism_apply_only_when_asked():
    def draw():
        draws.append((torch.rand(1).item(), random.random()))
        flags.append(torch.are_deterministic_algorithms_enabled())

    draws, flags = [], []
    for settings in ({"seed": 7, "deterministic": True}, {"seed": 7}, {}):
        probed("overflow_check", draw, **settings)
    assert draws[0] == draws[1] != draws[2] and flags == [True, False, False]


@pytest.mark.parametrize(
    ("work", "settings", "reason"),
    [
        (lambda: None, {}, "Nothing was observed"),
        (lambda: torch.ones(2) + 1, {"level": "L0"}, "called no module"),
        (infer, {"steps": 9}, "Check steps"),
        (infer, {"include": "absent"}, "include"),
    ],
)
def test_observing_nothing_is_a_failure(work, settings, reason):
    run = probed("tensor_check", work, **settings)
    assert run.status == "failed" and reason in run.report["error"]


def test_level_l0_without_modules_is_said_even_when_kernels_were_screened():
    run = probed("overflow_check", lambda: torch.ones(2) + 1, level="L0")
    assert run.status == "failed" and "called no module" in run.report["error"]


def test_an_error_in_the_probe_is_the_probes_and_the_script_goes_on():
    finished = []
    with pytest.raises(ProbeError, match="cannot write"), probe("tensor_check") as running:
        infer()
        (table,) = Path("outputs").rglob("records.arrow")
        table.unlink()
        table.symlink_to("/dev/full")
        infer()
        table.unlink()
        finished.append(True)
    assert finished and running.run.status == "failed"
    assert "No space left" in running.run.report["error"]
    assert "no fault of the script" in running.run.report["error"]


@pytest.mark.parametrize("damage", ["truncated", "checksum"])
def test_a_damaged_table_is_named(damage):
    run = probed("tensor_check", infer)
    path = run.path / "rank0" / "records.arrow"
    data = path.read_bytes()
    path.write_bytes(data[:-9] if damage == "truncated" else data[:-9] + b"123456789")
    with pytest.raises(UsageError, match=f"records.arrow is damaged.*{damage}"):
        len(load_run(run.path).records)


def test_a_newer_format_and_a_plain_folder_are_refused():
    report = probed("overflow_check", infer).path / "report.json"
    report.write_text(json.dumps({**json.loads(report.read_text()), "format": 2}))
    with pytest.raises(UsageError, match="Upgrade"):
        load_run(report.parent)
    with pytest.raises(UsageError, match="not a run"):
        load_run("outputs")


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [("h.1", True), ("h.1.attn", True), ("h", True), ("*tt*", True), ("h.*.Linear", True),
     ("h.10", False), ("1.at", False), ("Lin", False), ("h.[1]", False)],
)  # fmt: skip
def test_patterns_match_whole_segments(pattern, matches):
    assert Patterns([pattern]).matches("Module.h.1.attn.Linear.forward.0") is matches


def test_run_task_returns_the_run_and_raises_only_when_asked():
    run = probe_runner.run_task("overflow_check", demo="faulty")
    with pytest.raises(AssertionError, match=r"(?s)critical.*softmax.*report\.html"):
        run.raise_for_findings()
    run.raise_for_findings(fail_on="never")
    (run.path / "report.txt").unlink()
    with pytest.raises(AssertionError, match="critical: "):
        run.raise_for_findings()


def test_a_run_that_observed_nothing_raises_and_a_clean_one_does_not():
    with probe_runner.probe() as idle:
        pass
    with pytest.raises(AssertionError, match="Nothing was observed"):
        idle.run.raise_for_findings(fail_on="never")
    with probe_runner.probe() as clean:
        torch.ones(3).exp()
    clean.run.raise_for_findings(fail_on="info")
    with pytest.raises(probe_runner.UsageError, match="fail_on: 'hihg'"):
        clean.run.raise_for_findings("hihg")


def test_run_task_refuses_before_it_writes(tmp_path):
    with pytest.raises(probe_runner.UsageError, match="missing.py does not exist"):
        probe_runner.run_task("tensor_check", tmp_path / "missing.py")
    assert not (tmp_path / "outputs").exists()
