"""The public contract. Names may be added to these lists. None may leave them."""

import dataclasses
import inspect
import json
import re

import pytest
import torch

import probe_runner
from probe_op_check import suite
from probe_runner import observing, plugin
from probe_runner.compose.keys import common_defaults
from probe_runner.job.hooks import Hooks, load_plugin
from support import ROOT, probed

EXPORTS = {
    probe_runner: "Finding Probe ProbeAbort ProbeError Run UsageError load_run probe step "
    "summarize",
    plugin: "Analysis BarChart Finding Heatmap LineChart Matrix Patterns Run Section Settings "
    "Table Task UsageError escaped hookimpl load_run one_of site_details spans write_csv",
    observing: "Call Guard Session Site Summary Update begin_summary finish_summaries isolated "
    "readable summarize unobserved write_count",
    suite: "OMITTED Scalar Suite Tensor",
}
OPTIONS = {
    "overflow_check": "max_findings stop jump_threshold repro_budget_mb",
    "tensor_check": "mode target_dtype save_tensors save_budget_mb",
    "compare": "baseline candidate rename exact tolerance",
    "grad_probe": "params bounds spike_factor vanishing_factor rank_local",
    "free_benchmark": "perturb phases threshold fix",
    "guard": "stop capsule_budget_mb spike_factor capsule_on_spike verify_replay",
    "train_check": "experiment_budget_mb",
    "op_check": "candidate reference inputs suite dtypes device backward sharded tolerance "
    "random_cases timeout case speed sizes min_speedup ddp_ranks",
}


@pytest.mark.parametrize("module", EXPORTS, ids=lambda module: module.__name__)
def test_exports(module):
    assert set(module.__all__) >= set(EXPORTS[module].split())
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", manual)] == []


@pytest.mark.parametrize("task", OPTIONS)
def test_task_options(task):
    fields = dataclasses.fields(load_plugin(task).task.options)
    assert {field.name for field in fields} >= set(OPTIONS[task].split())


def test_common_keys_and_their_defaults():
    assert common_defaults() == {
        **{key: [] for key in ("args", "steps", "ranks", "scope", "include", "exclude")},
        **dict.fromkeys(("entrypoint", "seed", "run_id")),
        "level": "L1",
        "step_on": "auto",
        "deterministic": False,
        "compile": "eager",
        "stack_depth": 8,
        "nproc": 1,
        "output_dir": "outputs",
        "fail_on": "high",
        "ignore": [],
        "first_step": 0,
        "replay": None,
        "disk_budget_mb": 5000,
        "demo": "faulty",
    }


def test_hooks():
    hooks = inspect.getmembers(Hooks, inspect.isfunction)
    assert {name: list(inspect.signature(hook).parameters)[1:] for name, hook in hooks} == {
        "probe_task": [],
        "probe_observe": ["session", "options"],
        "probe_analyze": ["run", "options"],
        "probe_combine": ["run", "options", "members"],
    }


def test_report_fields_and_record_columns():
    run = probed("tensor_check", lambda: torch.zeros(2) / 0)
    report = json.loads((run.path / "report.json").read_text(), parse_constant=pytest.fail)
    assert " ".join(report) == "format task level status summary error stopped findings notes"
    fields = "severity kind message rank step phase name op module file line details task"
    assert " ".join(report["findings"][0]) == fields
    columns = "rank step seq phase name op module slot device dtype shape numel num_nan num_inf "
    assert set((columns + "num_zero min max mean norm hash").split()) <= set(run.records)
