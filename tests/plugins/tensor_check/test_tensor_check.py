import ctypes
import itertools
import math

import pytest
import safetensors
import torch
from torch import nn

import probe_runner
from probe_runner import ProbeAbort, UsageError, summarize
from probe_runner.plugin import dtype_info, parse_record
from probe_tensor_check import reuse, saving, sections
from probe_tensor_check.options import Options
from probe_tensor_check.records import count_lost
from support import CASES, cli, latest, probed, write_script

pytestmark = pytest.mark.usefixtures("warm")

LEVELS = ["L0", "L1", "L2", "mix"]


def check(work, level="L1", **options):
    return probed("tensor_check", work, options, level=level)


def train(steps=2, last=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 2))
    model.append(last or nn.Identity())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()
    return model


class Root(nn.Module):
    def forward(self, x):
        return (x - 100).sqrt()


def row(run, name, slot, step=0):
    rows = run.records.query("name == @name and slot == @slot and step == @step")
    assert len(rows) == 1
    return rows.iloc[0]


def load_saved(run, place):
    file, _, key = place.partition("#")
    with safetensors.safe_open(run.path / file, "pt") as tensors:
        return tensors.get_tensor(key)


@pytest.mark.parametrize("level", LEVELS)
def test_a_healthy_run_is_unchanged_clean_and_recorded_alike_twice(level):
    models = []
    first, second = (check(lambda: models.append(train()), level) for _ in range(2))
    assert all(map(torch.equal, models[0].parameters(), train().parameters()))
    assert (first.status, first.findings) == ("clean", [])
    records = first.records
    assert {"forward", "backward"} <= set(records.phase) and set(records.step) == {0, 1}
    assert ("optimizer" in set(records.phase)) == (level != "L0")
    assert records.seq.is_monotonic_increasing
    parsed = [parse_record(name)[:2] for name in records.name]
    assert list(zip(records.family, records.is_backward, strict=True)) == parsed
    assert list(records.hash) == list(second.records.hash)


def test_a_module_has_its_inputs_parameters_and_gradients():
    models = []
    run = check(lambda: models.append(train(steps=1)), "mix")
    forward = run.records.query("name == 'Module.3.Linear.forward.0'")
    assert list(forward.slot) == ["input.0", "parameter.weight", "parameter.bias", "output.0"]
    assert list(forward.parameter) == [False, True, True, False]
    gradient = row(run, "Module.3.Linear.backward.0", "parameter_grad.weight")
    expected = summarize(models[0][3].weight.grad)
    assert (gradient.hash, gradient.sketch, list(gradient["shape"])) == (*expected[-2:], [2, 8])
    linear = row(run, "Functional.linear.1.forward", "output.0")
    assert (linear.parent, linear.module, linear.file) == (forward.name.iloc[0], "3", __file__)


def test_an_input_is_read_before_the_call_overwrites_it():
    run = check(lambda: torch.tensor([-1.0, 2.0]).relu_())
    assert row(run, "Tensor.relu_.0.forward", "input.0")["min"] == -1
    assert row(run, "Tensor.relu_.0.forward", "output.0")["min"] == 0


def scribble(x):
    """Write as a C extension does."""
    ctypes.c_float.from_address(x.data_ptr() + x.nbytes - 4).value = -7


class Scribble(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        scribble(x)
        return torch.ones(())


WRITES = {
    "in place": lambda x: x[-1:].fill_(-7),
    "data": lambda x: x.data[-1:].fill_(-7),
    "data by a flag": lambda x: nn.functional.threshold(x.data[-1:], 9, -7, inplace=True),
    "new data": lambda x: setattr(x, "data", torch.full_like(x, -7)),
    "numpy": lambda x: x.data.numpy().put(-1, -7),
    "extension": Scribble.apply,
    "raw pointer": scribble,
}


@pytest.mark.parametrize("write", WRITES)
def test_no_write_leaves_a_stale_summary(write):
    def work():
        x = torch.ones(40_000, requires_grad=True) * 2
        x.view(200, 200)
        WRITES[write](x)
        x.sum()

    run = check(work)
    assert list(row(run, "Tensor.view.0.forward", "output.0")["shape"]) == [200, 200]
    assert row(run, "Tensor.sum.0.forward", "input.0")["min"] == -7


def scribble_between_reads(optimizer, *_):
    (weight,) = optimizer.param_groups[0]["params"]
    weight.sum()
    scribble(weight)
    weight.mean()


class ScribblingSGD(torch.optim.SGD):
    def step(self):
        scribble_between_reads(self)


def hooked_sgd(parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.register_step_post_hook(scribble_between_reads)
    return optimizer


@pytest.mark.parametrize("make_optimizer", [ScribblingSGD, hooked_sgd])
def test_a_raw_write_during_an_update_leaves_no_stale_summary(make_optimizer):
    def work():
        weight = nn.Parameter(torch.ones(40_000))
        weight.grad = torch.ones(40_000)
        make_optimizer([weight]).step()

    assert row(check(work), "Tensor.mean.0.forward", "input.0")["min"] == -7


def test_a_raw_write_in_a_backward_hook_leaves_no_stale_summary():
    def work():
        hidden = torch.ones(40_000, requires_grad=True).exp()
        hidden.register_hook(scribble)
        (hidden * 2).sum().backward()

    assert row(check(work), "Tensor.exp.0.backward", "input.0")["min"] == -7


def views_and_a_hook():
    def zero_last_row(gradient):
        gradient.data[-1] = 0

    x = torch.randn(4, 64, 256, requires_grad=True)
    hidden = x * 2
    hidden.register_hook(zero_last_row)
    y = nn.TransformerEncoderLayer(256, 2, 256)(hidden.transpose(0, 1))
    sum(part.relu_().sum() for part in (y[:32] * 1, y[32:] * 1, y.mT * 1)).backward()


def scaled_and_fused_update():
    model, scaler = nn.Linear(256, 256), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler.scale(model(torch.randn(8, 256)).sum()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)


def many_updates():
    optim = torch.optim
    kinds = [optim.AdamW, optim.RMSprop, optim.Adafactor, optim.Rprop, optim.NAdam, optim.ASGD]
    for kind, foreach in itertools.product(kinds, (False, True)):
        model = nn.Linear(256, 256)
        optimizer = kind(model.parameters(), foreach=foreach)
        for _ in range(2):
            model(torch.randn(8, 256)).sum().backward()
            optimizer.step()
        del optimizer


def update_in_inference_mode():
    model = nn.Linear(256, 256)
    model(torch.randn(8, 256)).sum().backward()
    with torch.inference_mode():
        model.weight.sub_(model.weight.grad.square().sqrt_())


@pytest.mark.parametrize(
    "script", [views_and_a_hook, scaled_and_fused_update, update_in_inference_mode, many_updates]
)
def test_reusing_summaries_changes_no_record(script, monkeypatch):
    def work():
        torch.manual_seed(0)
        script()

    reused = check(work, "mix").records
    monkeypatch.setattr(reuse, "MIN_NUMEL", math.inf)
    assert reused.equals(check(work, "mix").records)


@pytest.mark.parametrize("level", LEVELS)
def test_the_first_finding_is_the_origin_and_no_flood_follows(level):
    run = check(lambda: train(steps=4, last=Root()), level)
    first = run.findings[0]
    assert (first.severity, first.kind, first.step, first.module) == ("high", "nan", 0, "4")
    assert first.op == ("Root" if level == "L0" else "sqrt")
    assert first.details["count"] == 4
    assert len(run.findings) <= 3
    assert len(sections.flagged_table(run, Options()).rows) > len(run.findings)


def test_negative_infinity_alone_is_medium_and_is_named_when_it_turns_worse():
    def work():
        logs = torch.zeros(2).log()
        logs.neg()

    worse, first = check(work).findings
    assert (first.op, first.severity, first.kind) == ("log", "medium", "neg_inf")
    assert (worse.op, worse.severity, worse.kind) == ("neg", "high", "inf")
    assert first.name in worse.details["cause"]


def test_report_mode_keeps_only_the_bad_tensors():
    run = check(lambda: train(last=Root()), mode="report")
    assert len(run.records) and (run.records.num_nan + run.records.num_inf > 0).all()
    assert run.findings[0].op == "sqrt"
    healthy = check(train, mode="report")
    assert (healthy.status, len(healthy.records)) == ("clean", 0)


def test_abort_raises_at_the_first_bad_value_with_its_stack():
    reached = []
    probe = probe_runner.probe("tensor_check", options={"mode": "abort"})
    with pytest.raises(ProbeAbort, match=r"(?s)log produced -Inf.*test_tensor_check.py"), probe:
        torch.zeros(2, 2).masked_fill(torch.eye(2).bool(), -math.inf).softmax(0)
        reached.append("past the mask")
        torch.zeros(2).log()
        reached.append("past the log")
    assert reached == ["past the mask"]
    assert probe.run.findings[-1].details["stack"][0][0] == __file__


def test_the_inputs_of_a_call_that_raises_are_recorded():
    bad = torch.tensor([math.nan, 1])
    with pytest.raises(RuntimeError), probe_runner.probe("tensor_check") as probe:
        torch.multinomial(bad, 1)
    assert probe.run.findings[0].op == "multinomial"


def test_overflow_mode_gives_the_share_lost():
    def work():
        x = torch.tensor([1.0, 1.0, 1.0, 1e3])
        x * 1e3
        x * 1e-10

    over, under = check(work, mode="overflow").findings
    assert (over.kind, over.severity, over.details["share"]) == ("overflow", "medium", 0.25)
    assert (under.kind, under.details["share"]) == ("underflow", 0.75)
    assert check(work, mode="overflow", target_dtype="bf16").findings == []


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float8_e5m2"])
def test_lost_values_are_those_that_a_real_cast_loses(name):
    limits = dtype_info(name)
    edges = torch.tensor([limits.largest, limits.smallest], dtype=torch.float64)
    values = -(edges[:, None] * torch.tensor([0.4, 0.5, 0.6, 1, 1 + 2**-13, 1.01, 1.2, 2]))
    cast = values.to(getattr(torch, name)).double()
    assert count_lost(values, name).tolist() == [cast.isinf().sum(), (cast == 0).sum()]


@pytest.mark.parametrize("level", ["L1", "L2"])
def test_uninitialised_memory_is_not_judged_until_it_is_written(level):
    def work():
        cache = torch.empty(4, 3)
        cache[0] = 1
        cache[1].copy_(cache[0])
        copy = cache.double().T
        cache[torch.tensor([2, 3])] = torch.ones(2, 3)
        cache.sum()
        copy[:, :2].prod()
        nn.Linear(3, 3)
        torch.add(cache, 1, out=torch.empty_like(cache))

    # Deterministic mode fills new memory with NaN.
    run = probed("tensor_check", work, level=level, deterministic=True)
    assert run.findings == [] and run.records.uninitialized.any()
    used = run.records.query("op in ('sum', 'prod') and slot == 'input.0'")
    assert list(used["min"]) == [1, 1]


def test_a_nan_in_or_from_uninitialised_memory_is_judged():
    bad = torch.tensor([math.nan])

    def work():
        torch.empty(2).exp()
        torch.empty(1).copy_(bad).sum()

    run = probed("tensor_check", work, deterministic=True)
    assert run.findings[0].op == "exp"
    assert row(run, "Tensor.sum.0.forward", "input.0").num_nan == 1


def test_a_write_that_was_filtered_out_still_initialises():
    def work():
        torch.empty(3).fill_(math.inf).sum()

    assert probed("tensor_check", work, exclude="fill_").findings[0].op == "sum"


@pytest.mark.parametrize("script", ["empty_then_overwritten", "causal_masked_fill"])
def test_healthy_scripts_have_nothing_high(script):
    run = check(CASES / "nonfinite" / "healthy" / f"{script}.py", "mix")
    assert not any(finding.reaches("high") for finding in run.findings)


def test_an_unreadable_tensor_is_noted():
    run = check(lambda: (torch.ones(2, device="meta") * 2, torch.ones(2)))
    assert any("could not be read" in note and "meta" in note for note in run.notes)
    assert set(run.records.device) == {"cpu"}


def test_saved_tensors_match_their_rows_and_share_files(monkeypatch):
    monkeypatch.setattr(saving, "FILE_TENSORS", 25)
    run = check(lambda: train(steps=6), save_tensors=["relu", "linear.*.output", "absent"])
    saved = run.records.dropna(subset="saved")
    assert set(saved.op) == {"relu", "linear"} and set(saved.step) == set(range(6))
    assert [summarize(load_saved(run, place)).hash for place in saved.saved] == list(saved.hash)
    assert len(list(run.path.rglob("*.safetensors"))) == math.ceil(len(saved) / 25)
    assert any("'absent' matched no record" in note for note in run.notes)


def test_every_dtype_and_layout_can_be_saved():
    x = torch.arange(6.0).view(2, 3)
    given = [x.to(dtype).T for dtype in (torch.bfloat16, torch.float8_e4m3fnuz, torch.bool)]
    given += [x.to_sparse(), torch.complex(x, x).to(torch.complex128).conj()]
    run = check(lambda: [each.clone() for each in given], save_tensors="input")
    loaded = [load_saved(run, place) for place in run.records.saved.dropna()]
    loaded[-1] = torch.view_as_complex(loaded[-1])
    for ours, theirs in zip(loaded, given, strict=True):
        assert ours.tolist() == theirs.to_dense().resolve_conj().tolist()


def test_reaching_the_budget_is_reported_and_statistics_go_on():
    run = check(train, save_tensors="*", save_budget_mb=0.005)
    assert sum("budget" in note for note in run.notes) == 1
    assert 0 < sum(path.stat().st_size for path in run.path.rglob("*.safetensors")) <= 5000
    assert len(run.records) == len(check(train).records)


def test_the_report_shows_what_autocast_ran_and_the_ranges_by_layer():
    def work():
        with torch.autocast("cpu", torch.bfloat16):
            train()

    run = check(work, mode="report")
    table = sections.dtype_table(sections.count_calls(run))
    assert ("linear", "forward", "float32", "bfloat16", 2) in table.rows
    values, gradients = sections.range_charts(run, Options())
    assert {"0", "3"} <= set(values.labels) & set(gradients.labels)
    assert values.limits["float16 largest"] == 65504
    assert all(0 < low <= high for low, high in zip(values.starts, values.values, strict=True))


def test_an_overflow_outside_any_module_has_a_cause_and_a_bar():
    run = check(lambda: torch.full([4], 300.0, dtype=torch.half).square())
    assert "range of float16 (65504)" in run.findings[0].details["cause"]
    (chart,) = sections.range_charts(run, Options())
    assert (chart.labels, chart.starts, chart.values) == (
        ["(outside any module)"], [300], [math.inf]
    )  # fmt: skip


@pytest.mark.parametrize(
    "options",
    [{"mode": "al"}, {"target_dtype": "int8"}, {"save_budget_mb": -1}, {"save_tensors": [""]}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError, match=f"task.{next(iter(options))}"):
        probe_runner.probe("tensor_check", options=options)


def test_every_finished_step_loads_after_a_kill():
    script = write_script("""
        import os, signal, torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            model(torch.ones(2)).sum().backward()
            if step == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.step()
    """)
    assert cli("task=tensor_check", "task.save_tensors=linear", "--", script).returncode == 3
    run = latest("tensor_check")
    saved = run.records.dropna(subset="saved")
    assert set(saved.step) == {0, 1, 2}
    assert [summarize(load_saved(run, place)).hash for place in saved.saved] == list(saved.hash)


def test_ranks_under_fsdp_and_ddp_name_the_rank_that_went_bad_first():
    script = write_script("""
        import torch, torch.distributed as dist
        from torch import nn
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        sharded = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 1))
        for part in (*sharded, sharded):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        replicated = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        optimizer = torch.optim.SGD([*sharded.parameters(), *replicated.parameters()], lr=0.01)
        for step in range(4):
            x = torch.ones(3, 4) - 2 * (step == 2 and dist.get_rank() == 1)
            sharded(replicated(x.log())).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.barrier()
        dist.destroy_process_group()
    """)
    done = cli("task=tensor_check", "level=mix", "nproc=2", "deterministic=true", "--", script)
    assert done.returncode == 1, done.stdout + done.stderr
    run = latest("tensor_check")
    first = run.findings[0]
    assert (first.rank, first.step, first.op) == (1, 2, "log")
    shards = run.records.query("phase == 'optimizer' and op == 'add_' and slot == 'output.0'")
    assert (3, 4) in set(map(tuple, shards["shape"])) and set(shards["rank"]) == {0, 1}
