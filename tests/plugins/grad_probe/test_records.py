"""What grad_probe stores, against what the script itself saw."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import probe_runner
from probe_runner.observing import summarize
from support import probed
from support.gradient_models import mlp, regression_loss, train, verdicts, watch


def hashes(model, step):
    return {(step, n): summarize(p.grad).hash for n, p in model.named_parameters()}


def stored_hashes(run):
    assert not run.records.duplicated(["step", "name"]).any()
    return run.records.set_index(["step", "name"])["hash"].to_dict()


def given(*gradients, level="L2", options=None):
    """The run in which parameters have these gradients."""
    weights = [nn.Parameter(torch.ones_like(each)) for each in gradients]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    return watch(torch.optim.SGD(weights, lr=0.1).step, options, level=level)


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
def test_each_level_adds_its_detail_to_the_statistics(level):
    values = torch.randn(7, 3, generator=torch.Generator().manual_seed(0)).t()
    mixed = torch.tensor([[3.0, 0.0], [-4.0, torch.nan], [torch.inf, 0.0]])
    run = given(values, mixed, level=level)
    row = run.records.iloc[1]
    assert row[["min", "max", "mean", "norm"]].tolist() == [-4, 3, -0.25, 5]
    assert row[["numel", "num_nan", "num_inf", "num_zero"]].tolist() == [6, 1, 1, 2]
    assert list(row["shape"]) == [3, 2]
    assert ("shares" in run.records) == (level == "mix")
    signs = list(run.table("directions").get("signs", []))[:1]
    assert signs == ([] if level == "L0" else [np.packbits((values > 0).numpy()).tobytes()])


def test_intervals_are_closed_on_the_right_and_not_rounded_to_the_dtype():
    values = torch.tensor([-torch.inf, -1, -0.5, 0, 0, 1, 2, torch.nan])
    tenth = torch.tensor([0.1])  # float32's is above 0.1.
    bounds = [-1, 0, 0.1, 1, 2**63 - 1]
    run = given(values.double(), values.bfloat16(), tenth, options={"bounds": bounds})
    double, half, above = run.records["shares"]
    assert list(double * 8) == list(half * 8) == [2, 3, 0, 1, 1, 0]
    assert list(above) == [0, 0, 0, 1, 0, 0]
    row = pd.read_csv(run.path / "gradients.csv").iloc[0]
    assert (row["zero_share"], row["(-1, 0]"]) == (2 / 8, 3 / 8)


@pytest.mark.parametrize(
    "bounds", [[1, 1], [2, 1], [float("nan")], [float("inf")], [2**63], [-1e19], ["a"], [True]]
)
def test_bad_bounds_are_refused(bounds):
    with pytest.raises(probe_runner.UsageError, match="task.bounds"):
        probe_runner.probe("grad_probe", options={"bounds": bounds})


def test_scope_is_refused():
    with pytest.raises(probe_runner.UsageError, match="task.params"):
        probe_runner.probe("grad_probe", scope=["Torch.add.0.forward", "Torch.add.1.forward"])


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_taken_after_accumulation_unscaling_and_clipping(fused):
    model, expected = mlp(), {}
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu")

    def work():
        for step in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                scaler.scale(regression_loss(model, step)).backward()
            if step == 1:
                model[0].bias.grad[0] = torch.inf
            if not fused:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scale = scaler.get_scale() if fused else 1
            for name, parameter in model.named_parameters():
                expected[step, name] = summarize(parameter.grad / scale).hash
            scaler.step(optimizer)
            scaler.update()

    run = watch(work)
    assert stored_hashes(run) == expected
    assert run.records.groupby("step")["skipped"].all().tolist() == [False, True, False]
    assert run.status == "clean"


def test_two_optimizers_and_a_sparse_gradient():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 4, sparse=True), nn.Linear(4, 1))
    optimizers = [
        torch.optim.SparseAdam(model[0].parameters()),
        torch.optim.Adam(model[1].parameters()),
    ]
    expected = {}

    def work():
        for step in range(3):
            model.zero_grad()
            model(torch.tensor([1, 1, step])).square().sum().backward()
            expected.update(hashes(model, step))
            for optimizer in optimizers:
                optimizer.step()

    run = watch(work)
    assert stored_hashes(run) == expected
    assert run.records["numel"][0] == 160
    assert run.status == "clean"


def test_each_model_of_a_gan_is_recorded_at_its_own_update():
    def work():
        maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizers = [torch.optim.Adam(each.parameters()) for each in (judge, maker)]
        for optimizer in optimizers * 2:
            optimizer.zero_grad()
            judge(maker(torch.randn(8, 4))).square().mean().backward()
            optimizer.step()

    run = watch(work)
    assert run.records.groupby("name")["step"].agg(tuple).value_counts().to_dict() == {
        (0, 2): 2,
        (1, 3): 2,
    }
    assert run.findings == []


def test_main_grad_is_preferred():
    model, expected = mlp(), {}

    def keep_in_main_grad(model, step):
        expected.update(hashes(model, step))
        for parameter in model.parameters():
            parameter.main_grad, parameter.grad = parameter.grad, None

    assert stored_hashes(watch(lambda: train(model, 2, before_step=keep_in_main_grad))) == expected


@pytest.mark.parametrize("clearing", ["none", "in place", "autograd.grad"])
def test_manual_updates(clearing):
    model, expected = mlp(), {}

    def work():
        for step in range(3):
            loss = regression_loss(model, step)
            if clearing == "autograd.grad":
                gradients = torch.autograd.grad(loss, list(model.parameters()))
            else:
                loss.backward()
                gradients = [parameter.grad for parameter in model.parameters()]
            if clearing == "none":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            for (name, parameter), gradient in zip(
                model.named_parameters(), gradients, strict=True
            ):
                expected[step, name] = summarize(gradient).hash
                parameter.data -= 0.1 * gradient
            model.zero_grad(set_to_none=clearing != "in place")

    run = watch(work)
    assert stored_hashes(run) == expected
    assert run.findings == []
    assert any("zeroed in place" in note for note in run.notes) == (clearing == "in place")
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_a_script_without_modules_or_optimizer():
    def work():
        weight = torch.tensor([4.0], requires_grad=True)
        for _ in range(3):
            weight.square().sum().backward()
            with torch.no_grad():
                weight -= 0.25 * weight.grad
            weight.grad.zero_()

    assert watch(work).records["norm"].tolist() == [8, 4, 2]


def test_tensors_outside_any_model_get_names():
    model, scale, unused = mlp(), nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": [scale, unused]}], 0.1)
    run = watch(lambda: train(model, 3, lambda m, s: scale * regression_loss(m, s), optimizer))
    assert (run.records["name"] == "optimizer0.group1.param0").sum() == 3
    assert [(f.kind, f.name) for f in run.findings] == [("no_gradient", "optimizer0.group1.param1")]


def test_a_model_that_is_first_called_late_keeps_its_names():
    model, late = mlp(), nn.ModuleDict({"late": nn.Linear(4, 4)})
    optimizer = torch.optim.SGD([*model.parameters(), *late.parameters()], 0.1)

    def loss(model, step):
        out = model(torch.randn(8, 16))
        return (late["late"](out) if step > 1 else out).square().mean()

    run = watch(lambda: train(model, 4, loss, optimizer))
    assert run.records.query("name == 'late.weight'")["step"].tolist() == [2, 3]
    assert run.findings == []


def test_filters_apply_to_parameter_names():
    options = {"params": ["weight", "nowhere"]}
    run = watch(lambda: train(mlp()), options, include=["0.weight", "2"], exclude="2", steps=[1, 3])
    assert run.records[["step", "name"]].to_numpy().tolist() == [[1, "0.weight"], [3, "0.weight"]]
    assert [note for note in run.notes if "matched no" in note] == [
        "task.params: 'nowhere' matched no parameter's name."
    ]


@pytest.mark.parametrize(
    ("work", "options", "reason"),
    [
        (lambda: mlp()(torch.ones(16)), {}, "no backward"),
        (lambda: train(mlp(), 1), {"params": "nowhere"}, "task.params"),
    ],
)
def test_no_gradient_at_all_is_no_all_clear(work, options, reason):
    run = probed("grad_probe", work, options)
    assert run.status == "failed"
    assert reason in " ".join([run.report["error"], *run.notes])


def test_any_name_is_safe():
    names = ["=cmd()", "/tmp/x", "<script>", 'a,"b\n', "层" * 200, "NA"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(16, 4 if name == names[-1] else 16))
    run = watch(lambda: train(model, 2), level="L2")
    assert list(run.records["module"].unique()) == names
    assert pd.read_csv(run.path / "gradients.csv")["name"][0] == "'=cmd().weight"
    assert "Gradient norms by layer and step" in (run.path / "report.html").read_text()


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_odd_parameters_and_a_closure_are_left_as_they_are():
    def work(model):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

        def closure():
            optimizer.zero_grad()
            loss = model(torch.ones(2, 3, dtype=torch.cfloat)).abs().square().sum()
            loss.backward(create_graph=True)
            return loss

        optimizer.step(closure)

    model = nn.Linear(3, 2, dtype=torch.cfloat)
    bare = copy.deepcopy(model)
    work(bare)
    run = watch(lambda: work(model), level="L2")
    assert torch.equal(model.weight, bare.weight)
    assert run.records["name"].tolist() == ["weight", "bias"]
    assert verdicts(run) == []
