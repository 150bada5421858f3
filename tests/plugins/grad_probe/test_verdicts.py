"""Each fault is found where it is, and healthy training is left alone."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from probe_runner.job.verdict import exit_code
from support import CASES
from support import gradient_models as models
from support.gradient_models import mlp, regression_loss, train, verdicts, watch


def scaled(name, factors):
    """Multiply one parameter's gradient at some steps."""
    return lambda model, step: model.get_parameter(name).grad.mul_(factors.get(step, 1))


def test_a_detached_branch_and_a_dead_gate():
    run = watch(CASES / "gradients" / "detached_branch.py")
    assert sorted(verdicts(run)) == [
        ("high", "no_gradient", "side", 0),
        ("high", "zero_gradient", "gate", 0),
    ]
    assert all("self.side(x).detach()" in each.details["source"] for each in run.findings)
    assert exit_code(run) == 1
    assert "embed.weight" not in set(run.records["name"])


@pytest.mark.parametrize(
    ("name", "autocast"),
    [*product(["gpt2", "llama", "resnet"], [False, True]), ("experts", False), ("lora", False)],
)
def test_healthy_training_is_clean_and_unchanged(name, autocast):
    ends = []

    def work():
        model, loss = getattr(models, name)()
        optimizer = torch.optim.AdamW(model.parameters())

        def warm_up(model, step):
            optimizer.param_groups[0]["lr"] = 1e-3 * min(step / 2, 1)

        train(model, 12 if name == "experts" else 5, loss, optimizer, warm_up, autocast)
        ends.append([*model.state_dict().values(), torch.get_rng_state()])

    work()
    run = watch(work, level="L2")
    assert verdicts(run) == []
    assert all(map(torch.equal, *ends))


def test_a_zero_initialised_layer_excuses_zeros_only_until_it_moves():
    model, loss = models.lora()
    run = watch(lambda: train(model, 1, loss))
    assert [(each.severity, each.module) for each in run.findings] == [("info", "a")]


def test_the_dead_layer_comes_before_those_that_it_starves():
    model = mlp(20, nn.ReLU)
    nn.init.constant_(model[34].bias, -50)
    found = verdicts(watch(lambda: train(model, 2)))
    assert found[0] == ("high", "zero_gradient", "34", 0)
    assert len(found) < 15


def test_a_gradient_that_dies_during_training():
    def kill(model, step):
        if step == 3:
            model[0].bias.data.fill_(-50)

    found = verdicts(watch(lambda: train(mlp(2, nn.ReLU), 8, before_step=kill)))
    assert found[0] == ("high", "zero_gradient", "0", 4)


def test_a_branch_that_is_cut_is_not_one_that_is_retired():
    model = nn.ModuleDict({name: nn.Linear(16, 4) for name in ("kept", "cut", "retired")})

    def loss(model, step):
        kept, cut = (regression_loss(model[name], step) for name in ("kept", "cut"))
        return kept + (cut + regression_loss(model["retired"], step) if step < 3 else cut.item())

    assert verdicts(watch(lambda: train(model, 8, loss))) == [("high", "no_gradient", "cut", 3)]


def test_only_the_first_applied_nan_is_a_finding():
    run = watch(lambda: train(mlp(), before_step=scaled("2.weight", {2: torch.nan})))
    assert verdicts(run) == [("critical", "nonfinite_gradient", "2", 2)]
    assert "Red: not finite." in (run.path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("applied", [True, False])
def test_a_nan_in_a_manual_loop_counts_if_it_is_applied(applied):
    def work():
        model = mlp()
        for step in range(4):
            model.zero_grad()
            (regression_loss(model, step) * (torch.nan if step == 2 else 1)).backward()
            for parameter in model.parameters() if applied or step != 2 else ():
                parameter.data -= 0.1 * parameter.grad

    assert verdicts(watch(work)) == [("critical", "nonfinite_gradient", "4", 2)] * applied


def test_skips_are_a_fault_only_if_they_never_end():
    def work():
        model, scaler = mlp(2), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(30):
            optimizer.zero_grad()
            scaler.scale(regression_loss(model, step) * (1 if step == 8 else torch.inf)).backward()
            scaler.step(optimizer)
            scaler.update()

    assert [(each.kind, each.step) for each in watch(work).findings] == [("all_steps_skipped", 9)]


def test_spikes_against_the_parameters_own_history():
    def spoil(model, step):
        scaled("2.weight", {4: 3, 6: 90, 8: 90})(model, step)
        scaled("0.weight", {1: 30, 2: 1e4})(model, step)  # A short history takes a larger leap.

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    run = watch(lambda: train(model, 10, optimizer=optimizer, before_step=spoil))
    assert verdicts(run) == [("high", "spike", *at) for at in [("0", 2), ("2", 6), ("2", 8)]]


def test_a_layer_frozen_during_the_run_may_keep_a_gradient_of_zeros():
    def freeze(model, step):
        if step == 2:
            model[0].requires_grad_(False)

    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.zero_grad = partial(optimizer.zero_grad, set_to_none=False)
    run = watch(lambda: train(model, 8, optimizer=optimizer, before_step=freeze))
    assert run.findings == []
    assert run.records.query("name == '0.weight'")["step"].tolist() == [0, 1, 2]


def test_a_run_that_blows_up_step_by_step_is_one_finding():
    model = mlp(1)
    run = watch(lambda: train(model, 14, optimizer=torch.optim.SGD(model.parameters(), 5)))
    assert [each.kind for each in run.findings] == ["spike"]


@pytest.mark.parametrize("depth", [7, 60])
def test_gradients_that_vanish_with_depth_are_one_finding(depth):
    found = verdicts(watch(lambda: train(mlp(depth, nn.Sigmoid), 2)))
    assert [each[:2] for each in found] == [("high", "vanishing_gradient")]


def test_updates_too_small_for_the_dtype():
    model = nn.ModuleList([mlp(1).bfloat16(), mlp(1), mlp(1)])
    rates = zip(model, [1e-4, 1e-4, 1e-12], strict=True)
    optimizer = torch.optim.SGD([{"params": each.parameters(), "lr": lr} for each, lr in rates])
    model.forward = lambda step: sum(regression_loss(each, step) for each in model)
    run = watch(lambda: train(model, 3, lambda model, step: model(step), optimizer))
    assert sorted(verdicts(run)) == [("high", "update_too_small", at, 0) for at in ("0.0", "2.0")]


def test_a_layer_in_no_optimizer_and_one_whose_optimizer_never_steps():
    model = mlp()
    stepped, _idle = (torch.optim.SGD(model[at].parameters(), 0.1) for at in (4, 2))
    run = watch(lambda: train(model, optimizer=stepped))
    assert verdicts(run) == [("medium", "never_updated", "0", 0)]
    assert any("took no step: 2." in note for note in run.notes)


def test_a_teacher_without_gradients_is_only_noted():
    student, teacher = mlp(), mlp(seed=1)

    def loss(student, step):
        x = torch.randn(8, 16)
        return (student(x) - teacher(x).detach()).square().mean()

    run = watch(lambda: train(student, loss=loss))
    assert run.findings == []
    assert any("in no optimizer" in note for note in run.notes)


def classify(loss, offset, lr=0.08, batch=48):
    """Train a classifier whose last input is shifted by `offset`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.LeakyReLU(0.2), nn.Linear(16, 3))

    def step_loss(model, step):
        x = torch.randn(batch, 6)
        labels = x[:, :3].argmax(1)
        return loss(model(x + offset * (torch.arange(6) == 5)), labels)

    train(model, 40, step_loss, torch.optim.Adam(model.parameters(), lr))


SATURATING_LOSSES = {
    "clamped": lambda out, labels: F.nll_loss(out.softmax(-1).clamp(1e-7, 1 - 1e-7).log(), labels),
    "sigmoid": lambda out, labels: F.mse_loss(out.sigmoid(), F.one_hot(labels, 3).float()),
    "tanh": lambda out, labels: (out.tanh() - F.one_hot(labels, 3)).abs().mean(),
}


@pytest.mark.parametrize("name", SATURATING_LOSSES)
def test_a_model_whose_gradients_all_die_at_a_high_loss_is_one_finding(name):
    run = watch(lambda: classify(SATURATING_LOSSES[name], offset=300))
    assert [each[:3] for each in verdicts(run)] == [("high", "zero_gradient", "2")]
    assert run.findings[0].details["modules"] == ["2", "0"]
    assert verdicts(watch(lambda: classify(SATURATING_LOSSES[name], offset=0, lr=0.01))) == []


@pytest.mark.parametrize(("floor", "severity"), [(0, "info"), (1e-7, "info"), (-3, "medium")])
def test_a_solved_task_has_no_gradient_either(floor, severity):
    model, x = mlp(2), torch.randn(8, 16)

    def hinge(model, step):
        return (1 - model(x)).relu().mean() + floor

    run = watch(lambda: train(model, 25, hinge, torch.optim.Adam(model.parameters(), 0.1)))
    assert [(each.severity, each.kind) for each in run.findings] == [(severity, "zero_gradient")]


def test_a_fit_that_converges_above_a_loss_of_zero_is_clean():
    model, x, y = nn.Linear(2, 1), torch.randn(64, 2), torch.randn(64, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.4)
    run = watch(lambda: train(model, 40, lambda model, step: F.mse_loss(model(x), y), optimizer))
    assert "zero_gradient" not in [each.kind for each in run.findings]


class Weighted(nn.Module):
    """`combine` makes one result of the features and of a score that a layer gives them."""

    def __init__(self, combine):
        super().__init__()
        self.body, self.score, self.head = nn.Linear(16, 16), nn.Linear(16, 1), nn.Linear(16, 4)
        self.combine = combine

    def forward(self, x):
        x = self.body(x)
        return self.head(self.combine(x, self.score(x)))


@pytest.mark.parametrize(
    "combine",
    [
        lambda x, score: x * (score.sigmoid() / (score.sigmoid() + 1e-20)),
        lambda x, score: F.normalize(x * score.exp()),
        lambda x, score: (x + score).softmax(-1),
    ],
    ids=["divided by itself", "normalised away", "shift before a softmax"],
)
def test_a_gradient_that_is_only_rounding_noise(combine):
    torch.manual_seed(0)
    run = watch(lambda: train(Weighted(combine)))
    assert verdicts(run) == [("high", "noise_gradient", "score", 0)]


def test_a_small_gradient_behind_a_layer_scale_is_no_noise():
    torch.manual_seed(0)
    model = Weighted(lambda x, score: x + model.gate * score)
    model.gate = nn.Parameter(torch.full((16,), 1e-8))
    run = watch(lambda: train(model, 3, optimizer=torch.optim.Adam(model.parameters(), 1e-8)))
    assert "noise_gradient" not in [each.kind for each in run.findings]


@pytest.mark.parametrize("change", ["replaced", "added", "copied"])
def test_a_layer_that_came_after_its_optimizer_is_the_only_finding(change):
    def work():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if change == "replaced":
            model[4] = nn.Linear(16, 4)
        elif change == "added":
            model.append(nn.Linear(4, 4))
        else:
            model[4] = copy.deepcopy(model[4])
        train(model, 12, optimizer=optimizer)

    assert verdicts(watch(work)) == [
        ("high", "never_updated", "5" if change == "added" else "4", 0)
    ]


def test_a_critic_that_is_built_after_the_optimizer_does_not_fail_the_run():
    def work():
        model = mlp()
        optimizer, critic = torch.optim.SGD(model.parameters(), 0.1), nn.Linear(4, 1)
        train(model, 4, lambda model, step: critic(model(torch.randn(8, 16))).mean(), optimizer)

    assert [each[:2] for each in verdicts(watch(work))] == [("medium", "never_updated")]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("by_mask", [False, True])
def test_layers_that_are_dropped_at_random_do_not_fail_the_run(by_mask, seed):
    torch.manual_seed(seed)
    model = nn.ModuleList([*(nn.Linear(16, 16) for _ in range(6)), nn.Linear(16, 4)])

    def loss(model, step):
        x = torch.randn(32, 16)
        for layer, kept in zip(model[:-1], torch.rand(6) < 0.5, strict=True):
            x = x + layer(x).tanh() * kept if by_mask or kept else x
        return F.mse_loss(model[-1](x), torch.randn(32, 4))

    assert exit_code(watch(lambda: train(model, 6, loss))) == 0


@pytest.mark.parametrize("steps", [1, 2, 3, 12])
def test_a_chain_of_layers_that_start_at_zero_does_not_fail_the_run(steps):
    torch.manual_seed(0)
    model = Weighted(lambda x, score: x + score * x.tanh())
    for each in [*model.score.parameters(), *model.head.parameters()]:
        nn.init.zeros_(each)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    assert verdicts(watch(lambda: train(model, steps, optimizer=optimizer))) == []


@pytest.mark.parametrize("how", ["wrapped", "in place", "function"])
def test_parameters_keep_their_names_under_compile(how):
    def work():
        model = Weighted(lambda x, score: x * score.detach())
        forward = model
        if how == "in place":
            model.compile(backend="eager")
        else:
            forward = torch.compile(
                model if how == "wrapped" else lambda x: model(x), backend="eager"
            )
        train(model, 3, lambda model, step: forward(torch.randn(8, 16)).square().mean())

    torch.compiler.reset()
    run = watch(work)
    assert set(run.records["name"]) == set(dict(Weighted(None).named_parameters()))
    assert verdicts(run) == [("high", "no_gradient", "score", 0)]
    assert how != "wrapped" or "forward(torch.randn" in run.findings[0].details["source"]


def test_the_tiny_gradients_of_a_new_encoders_attention_are_no_noise():
    from transformers import BartConfig, BartForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{key}": sizes[key] for half in ("encoder", "decoder") for key in sizes}
    model = BartForConditionalGeneration(BartConfig(vocab_size=64, d_model=16, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    assert verdicts(watch(lambda: train(model, 2, models.language_loss, optimizer))) == []


def test_logits_that_die_in_a_relu_leave_a_steady_loss_that_is_no_minimum():
    model = mlp(2).append(nn.ReLU())

    def kill(model, step):
        model[2].bias.data.fill_(-50 if step else 3)
        model[2].bias.data[0] *= 2

    def loss(model, step):
        return F.cross_entropy(model(torch.randn(32, 16)), torch.arange(32) % 4)

    found = verdicts(watch(lambda: train(model, 8, loss, before_step=kill)))
    assert found == [("high", "zero_gradient", "2", 2)]
