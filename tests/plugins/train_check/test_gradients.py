"""The rules about what becomes of a gradient. Each function is a faulty or a healthy loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from plugins.train_check.loops import Parts, check, fit, verdict
from support import probed

LOOPS = {}


def gives(*expected):
    return lambda loop: LOOPS.setdefault(loop, expected) and loop or loop


@gives("high stale_gradients")
def never_cleared(p):
    for _ in range(5):
        p.loss().backward()
        p.optimizer.step()


@gives("high stale_gradients")
def never_cleared_but_clipped_and_scaled(p):
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(5):
        scaler.scale(p.loss()).backward()
        scaler.unscale_(p.optimizer)
        p.clip()
        scaler.step(p.optimizer)
        scaler.update()


@gives("high stale_gradients")
def second_optimizer_not_cleared(p):
    first, second = (torch.optim.Adam(p.model[at].parameters()) for at in (0, 2))
    for _ in range(5):
        first.zero_grad()
        p.loss().backward()
        first.step()
        second.step()


@gives("high stale_gradients")
def closure_without_zero_grad(p):
    for _ in range(5):
        p.optimizer.step(lambda: p.loss().backward())


@gives()
def cleared_through_data(p):
    for _ in range(5):
        p.loss().backward()
        p.optimizer.step()
        for each in p.model.parameters():
            each.grad.data.mul_(0)


@gives()
def gradient_decayed_as_momentum(p):
    for _ in range(5):
        p.loss().backward()
        p.optimizer.step()
        for each in p.model.parameters():
            each.grad.mul_(0.5)


@gives()
def gradients_assigned_or_copied(p):
    weights = list(p.model.parameters())
    for step in range(10):
        for each, gradient in zip(weights, torch.autograd.grad(p.loss(), weights), strict=True):
            if step < 5:
                each.grad = gradient
            else:
                each.grad.copy_(gradient)
        p.clip()
        p.optimizer.step()


@gives()
def lbfgs(p):
    optimizer = torch.optim.LBFGS(p.model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(p.model(p.x), p.y)
        loss.backward()
        return loss

    for _ in range(5):
        optimizer.step(closure)
        closure().item()


@gives("high discarded_gradients")
def one_step_for_each_of_two_epochs(p):
    for _ in range(2):
        for _ in range(4):
            p.optimizer.zero_grad()
            p.loss().backward()
        p.optimizer.step()


@gives("high discarded_gradients")
def cleared_between_backward_and_step(p):
    for _ in range(4):
        p.loss().backward()
        p.clip()
        p.optimizer.zero_grad(set_to_none=False)
        p.optimizer.step()


@gives("high discarded_gradients")
def logged_and_cleared_before_the_step(p):
    for _ in range(4):
        p.loss().backward()
        p.model[0].weight.grad.norm().item()
        p.model.zero_grad()
        p.optimizer.step()


@gives("high discarded_gradients")
def no_step_at_all(p):
    for _ in range(5):
        p.optimizer.zero_grad()
        p.loss().backward()


@gives("high discarded_gradients")
def first_of_two_losses_cleared_by_hand(p):
    for _ in range(4):
        for _ in range(2):
            for each in p.model.parameters():
                if each.grad is not None:
                    each.grad.data.zero_()
            p.loss().backward()
        p.optimizer.step()


@gives("medium discarded_gradients")
def leftovers_of_each_epoch(p):
    for _ in range(4):
        p.optimizer.zero_grad()
        for batch in range(1, 8):
            p.loss().backward()
            if batch % 2 == 0:
                p.optimizer.step()
                p.optimizer.zero_grad()


@gives()
def pass_made_only_to_log_a_norm(p):
    for _ in range(4):
        p.optimizer.zero_grad()
        p.loss().backward()
        p.clip(float("inf"))
        p.step()


@gives()
def gradients_of_two_tasks_kept_and_then_combined(p):
    for _ in range(5):
        kept = []
        for _ in range(2):
            p.optimizer.zero_grad()
            p.loss().backward()
            kept.append([each.grad.detach() for each in p.model.parameters()])
        for each, first, second in zip(p.model.parameters(), *kept, strict=True):
            each.grad = first + second
        p.optimizer.step()


@gives()
def pass_made_only_for_a_hook(p):
    for _ in range(4):
        hidden, seen = p.model[0](p.x), []
        hidden.register_hook(seen.append)
        hidden.square().sum().backward()
        p.step()


@gives()
def pass_made_only_for_the_hook_of_a_layer(p):
    p.model[2].register_full_backward_hook(lambda *_: None)
    for _ in range(4):
        p.loss().backward()
        p.step()


@gives()
def sharpness_aware_steps(p):
    for _ in range(4):
        p.optimizer.zero_grad()
        p.loss().backward()
        with torch.no_grad():
            for each in p.model.parameters():
                each.add_(each.grad, alpha=0.01)
        p.step()


@gives()
def optimizer_that_looks_ahead_through_a_closure(p):
    class LookAhead(torch.optim.SGD):
        def step(self, closure):
            with torch.no_grad():
                for each in self.param_groups[0]["params"]:
                    each.add_(each.grad, alpha=0.01)
            closure()
            super().step()

    def closure():
        optimizer.zero_grad()
        p.loss().backward()

    optimizer = LookAhead(p.model.parameters(), lr=0.1)
    for _ in range(5):
        closure()
        optimizer.step(closure)


@gives()
def warm_up_and_passes_that_are_not_finite(p):
    for _ in range(4):
        p.loss().backward()
        p.optimizer.zero_grad()
    for _ in range(4):
        (p.loss() * torch.nan).backward()
        p.step()


@gives()
def loss_with_no_gradient_left(p):
    for _ in range(5):
        p.optimizer.zero_grad(set_to_none=False)
        F.relu(-p.loss()).backward()
        p.clip()
        p.optimizer.step()


@gives()
def checkpointed_with_steps_inside_backward(p):
    def apply(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    optimizers = {each: torch.optim.SGD([each], lr=0.1) for each in p.model.parameters()}
    for each in optimizers:
        each.register_post_accumulate_grad_hook(apply)
    for _ in range(4):
        checkpoint(p.model, p.x, use_reentrant=False).square().mean().backward()


@gives("high parameter_not_optimized")
def optimizer_of_the_model_that_was_copied(p):
    p.model, p.original = copy.deepcopy(p.model), p.model
    p.train()


@gives("high parameter_not_optimized")
def head_replaced_late_in_a_model_that_is_then_freed(p):
    p.train(17)
    p.model[2] = nn.Linear(8, 3)
    p.train()
    p.model = None


@gives("medium parameter_not_optimized")
def layer_in_a_plain_list(p):
    extra = [nn.Linear(6, 6)]
    fit(p.model, lambda: p.model(extra[0](p.x)).square().mean())


@gives("medium parameter_not_optimized")
def second_optimizer_never_steps(p):
    p.optimizer, p.idle = (torch.optim.Adam(p.model[at].parameters()) for at in (0, 2))
    p.train()


@gives()
def moving_average_without_no_grad(p):
    teacher = copy.deepcopy(p.model)
    for _ in range(5):
        p.step(F.mse_loss(p.model(p.x), teacher(p.x + 1)))
        for slow, fast in zip(teacher.parameters(), p.model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.1)


@gives()
def master_copies(p):
    masters = [each.detach().clone().requires_grad_() for each in p.model.parameters()]
    p.optimizer = torch.optim.SGD(masters, lr=0.1)
    for _ in range(5):
        p.model.zero_grad()
        p.loss().backward()
        for master, each in zip(masters, p.model.parameters(), strict=True):
            master.grad = each.grad.clone()
        p.optimizer.step()
        for master, each in zip(masters, p.model.parameters(), strict=True):
            each.data.copy_(master)


@gives("high zero_learning_rate")
def schedule_of_epochs_stepped_for_each_batch(p):
    scheduler = torch.optim.lr_scheduler.PolynomialLR(p.optimizer, total_iters=3)
    for _ in range(14):
        p.step()
        scheduler.step()


@gives("high zero_learning_rate")
def decay_of_epochs_stepped_for_each_batch(p):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(p.optimizer, 0.01)
    for _ in range(18):
        p.step()
        scheduler.step()


@gives("medium zero_learning_rate")
def one_of_two_optimizers_held_at_zero(p):
    fixed = Parts()
    fixed.optimizer.param_groups[0]["lr"] = 0
    for _ in range(10):
        p.step()
        fixed.step()


@gives()
def first_epoch_of_a_warm_up_and_one_frozen_group(p):
    p.optimizer = torch.optim.SGD([{"params": p.model[at].parameters()} for at in (0, 2)], lr=0)
    p.train(12)
    p.optimizer.param_groups[1]["lr"] = 0.1
    p.train(12)


@gives("high misplaced_clipping")
def clip_after_the_step(p):
    for _ in range(5):
        p.step()
        p.clip()


@gives("high misplaced_clipping")
def clip_before_the_backward(p):
    for _ in range(4):
        p.optimizer.zero_grad(set_to_none=False)
        p.clip()
        p.loss().backward()
        p.optimizer.step()


@gives("high misplaced_clipping")
def clip_of_a_used_up_generator(p):
    weights = p.model.parameters()
    for _ in range(5):
        p.optimizer.zero_grad()
        p.loss().backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        p.optimizer.step()


@gives("high misplaced_clipping")
def values_clipped_after_the_step(p):
    for _ in range(5):
        p.step()
        nn.utils.clip_grad_value_(p.model.parameters(), 0.01)


def scaled_steps(p, clip):
    scaler = torch.amp.GradScaler("cpu")
    for _ in range(4):
        p.optimizer.zero_grad()
        scaler.scale(p.loss()).backward()
        clip(scaler)
        scaler.step(p.optimizer)
        scaler.update()


@gives("high misplaced_clipping")
def values_clipped_while_scaled(p):
    scaled_steps(p, lambda _: nn.utils.clip_grad_value_(p.model.parameters(), 1.0))


@gives("high misplaced_clipping")
def norm_and_clip_in_two_calls_while_scaled(p):
    def clip(_):
        norm = nn.utils.get_total_norm([each.grad for each in p.model.parameters()])
        nn.utils.clip_grads_with_norm_(p.model.parameters(), 1.0, norm)

    scaled_steps(p, clip)


@gives("medium misplaced_clipping")
def wide_limit_while_scaled(p):
    scaled_steps(p, lambda _: p.clip(100))


@gives()
def limit_times_the_scale(p):
    scaled_steps(p, lambda scaler: p.clip(0.1 * scaler.get_scale()))


@gives()
def second_clip_only_for_its_norm(p):
    for _ in range(5):
        p.optimizer.zero_grad()
        p.loss().backward()
        p.clip()
        p.optimizer.step()
        p.clip()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.head.weight = self.embed.weight

    def fit(self):
        fit(self, lambda: self.head(self.embed(torch.arange(9))).square().mean())


@gives("high untied_weights")
def loaded_with_assign(p):
    model = Tied()
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    model.fit()


@gives("high untied_weights")
def copy_of_a_tied_model_is_materialized(p):
    model = copy.deepcopy(Tied()).to("meta").to_empty(device="cpu")
    for each in model.parameters():
        nn.init.normal_(each)
    model.fit()


@gives()
def tied_again_and_untied_on_purpose(p):
    again = Tied().to("meta").to_empty(device="cpu")
    again.head.weight = again.embed.weight
    for each in again.parameters():
        nn.init.normal_(each)
    again.fit()
    apart = Tied()
    apart.head.weight = nn.Parameter(apart.head.weight.detach().clone())
    apart.fit()


@pytest.mark.filterwarnings("ignore:`parameters` is an empty generator")
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_verdict(loop):
    run = check(lambda: loop(Parts()), *LOOPS[loop])
    assert all(each.file == __file__ or each.file.endswith("loops.py") for each in run.findings)


def test_stale_gradients_names_the_steps():
    (finding,) = check(lambda: never_cleared(Parts()), "high stale_gradients").findings
    assert "0.weight was applied at steps 0, 1, 2 and 3" in finding.message
    assert finding.details["source"] == "p.optimizer.step()"


def test_steps_that_are_not_watched_leave_no_false_trace():
    check(lambda: Parts().train(12), steps=[1, 3, 5, 7, 9])
    check(lambda: never_cleared(Parts()), "high stale_gradients", level="L0", exclude=["*"])


def test_an_accepted_oddity_is_only_info():
    check(lambda: never_cleared(Parts()), "info stale_gradients", ignore=["stale_gradients"])


def test_a_clean_run_says_what_was_checked():
    run = check(lambda: Parts().train())
    assert run.report["summary"] == "16 rules: 8 passed, 8 not applicable."
    assert verdict(run, "stale_gradients") == "passed"
    assert verdict(run, "misplaced_clipping") == "not applicable"


def test_in_a_checkup_gradients_that_are_all_cleared_are_one_finding():
    def checkup(loop):
        run = probed("checkup", lambda: loop(Parts()), {"tasks": ["grad_probe", "train_check"]})
        return [(each.task, each.kind) for each in run.findings]

    def with_a_detached_layer(p):
        p.model[0].register_forward_hook(lambda module, inputs, output: output.detach())
        first_of_two_losses_cleared_by_hand(p)

    discarded = "train_check", "discarded_gradients"
    assert checkup(cleared_between_backward_and_step) == [discarded]
    assert checkup(logged_and_cleared_before_the_step) == [discarded]
    assert checkup(with_a_detached_layer) == [discarded, ("grad_probe", "no_gradient")]
