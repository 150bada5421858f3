"""The rules about losses, modes, batches and seeds. Each function is a faulty or a healthy loop."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from plugins.train_check.loops import Parts, check, fit

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size", "ignore:This DataLoader")

WRONG, BROADCAST = "high wrong_loss_input", "high loss_broadcast"

# Each takes [N, 3] scores and [N] classes.
LOSSES = {
    "softmax by hand": (lambda s, y: F.cross_entropy(s.exp() / s.exp().sum(1, True), y), WRONG),
    "softmax in bf16": (lambda s, y: F.cross_entropy(s.bfloat16().softmax(1).float(), y), WRONG),
    "nll of logits": (lambda s, y: F.nll_loss(s, y), WRONG),
    "kl of probabilities": (
        lambda s, y: F.kl_div(s.softmax(1), F.one_hot(y).float(), reduction="batchmean"),
        WRONG,
    ),
    "sigmoid twice": (
        lambda s, y: F.binary_cross_entropy_with_logits(s.sigmoid()[:, 0], (y > 0).float()),
        WRONG,
    ),
    "sigmoids of two heads": (
        lambda s, y: F.binary_cross_entropy_with_logits(
            torch.stack([s[:, 0].sigmoid(), s[:, 1].sigmoid()]), torch.stack([y, y]) / 2
        ),
        WRONG,
    ),
    "nll as a gather": (
        lambda s, y: (F.nll_loss(s, y, reduction="none") + s.logsumexp(1)).mean(),
        "medium wrong_loss_input",
    ),
    "logits after relu": (lambda s, y: F.cross_entropy(s.relu(), y),),
    "log of softmax": (lambda s, y: F.nll_loss((s.softmax(1) + 1e-8).log(), y),),
    "focal": (lambda s, y: F.nll_loss((1 - s.softmax(1)) ** 2 * s.log_softmax(1), y),),
    "gated logits": (
        lambda s, y: F.binary_cross_entropy_with_logits(s.sigmoid() * s, s.detach().sigmoid()),
    ),
    "mse_loss": (lambda s, y: F.mse_loss(s[:, :1], y.float()), BROADCAST),
    "target widened": (lambda s, y: nn.L1Loss()(s[:, 0], y.float().unsqueeze(1)), BROADCAST),
    "advantages": (lambda s, y: -(s.log_softmax(1).gather(1, y[:, None]) * y).mean(), BROADCAST),
    "sum then mean": (lambda s, y: (y - s[:, :1]).abs().sum(-1).mean(), BROADCAST),
    "q target": (lambda s, y: F.huber_loss(s[:, :1], y + s.detach().amax(1, True)), BROADCAST),
    "mask with a channel": (lambda s, y: (s[:, None].tanh() * s.detach()).sum(), BROADCAST),
    "two scores": (lambda s, y: F.softplus(s[:, :1] - s[:, 1]).mean(), "medium loss_broadcast"),
    "pairs by a view": (lambda s, y: (y.view(-1, 1).float() - s[:, 0]).abs().mean(),),
    "explicit pairs": (lambda s, y: (s[:, 0].unsqueeze(1) - y).abs().mean(),),
    "distances": (lambda s, y: ((s * s).sum(1, True) + (s * s).sum(1) - 2 * s @ s.T).mean(),),
    "nearest target": (lambda s, y: (s[:, :1] - y).abs().min(1).values.mean(),),
    "only a metric": (lambda s, y: s.square().mean() + 0 * (s.detach()[:, :1] - y).mean().item(),),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name):
    p, (loss, *expected) = Parts(), LOSSES[name]
    check(lambda: fit(p.model, lambda: loss(p.model(p.x), p.y)), *expected)


LOOPS = {}


def gives(*expected):
    return lambda loop: LOOPS.setdefault(loop, expected) and loop or loop


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def evaluate(p):
    p.model.eval()
    with torch.no_grad():
        return p.loss().item()


@gives("high training_in_eval_mode")
def functional_dropout_left_off():
    p = Parts(Calling(lambda self, x: F.dropout(x, 0.2, self.training)))
    for _ in range(2):
        p.train()
        evaluate(p)


@gives("high training_in_eval_mode")
def evaluation_with_gradients_leaves_eval_mode():
    p = Parts(nn.Dropout())
    for _ in range(2):
        p.train()
        p.model.eval()
        p.loss().item()


@gives("high training_in_eval_mode")
def evaluation_through_the_layers():
    p = Parts(nn.Dropout())
    for _ in range(2):
        p.train()
        with torch.no_grad():
            p.model.eval().forward(p.x)


@gives()
def head_tuned_on_frozen_batch_norm():
    p = Parts(nn.BatchNorm1d(8))
    p.train()
    evaluate(p)
    p.model[:3].requires_grad_(False)
    p.train()


@gives("medium training_in_eval_mode")
def evaluation_before_the_first_epoch():
    p = Parts(nn.Dropout())
    evaluate(p)
    p.train()


@gives()
def nothing_depends_on_the_mode():
    p = Parts(nn.Dropout(0.0))
    for _ in range(2):
        p.train()
        evaluate(p)


@gives()
def last_epoch_in_eval_mode_on_purpose():
    p = Parts(nn.BatchNorm1d(8))
    for is_last in (False, True):
        p.model.train(not is_last)
        p.train()
        evaluate(p)


@gives()
def attack_in_eval_mode():
    p = Parts(nn.Dropout())
    for _ in range(5):
        evaluate(p)
        x = p.x.clone().requires_grad_()
        p.model(x).sum().backward()
        p.model.train()
        p.step(F.cross_entropy(p.model(x.detach() + x.grad.sign()), p.y))


def trained_and_evaluated(layer):
    p = Parts(layer)
    p.train()
    evaluate(p)


@gives("high evaluation_in_train_mode")
def functional_dropout_without_the_mode():
    trained_and_evaluated(Calling(lambda self, x: F.dropout(x, 0.2)))


@gives("high evaluation_in_train_mode")
def dropout_layer_made_in_forward():
    trained_and_evaluated(Calling(lambda self, x: nn.Dropout(0.2)(x)))


@gives("high evaluation_in_train_mode")
def attention_that_always_drops():
    def attend(self, x):
        x = x.unsqueeze(2)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).squeeze(2)

    trained_and_evaluated(Calling(attend))


@gives("medium evaluation_in_train_mode")
def samples_with_dropout_that_is_always_on():
    p = Parts(Calling(lambda self, x: F.dropout(x, 0.2)))
    p.train()
    torch.stack([p.model.eval()(p.x) for _ in range(8)]).std(0)


@gives("medium evaluation_in_train_mode")
def count_from_a_recurrence_without_eval():
    model, x = nn.GRU(2, 2, num_layers=2, dropout=0.5), torch.randn(5, 4, 2)
    fit(model, lambda: model(x)[0].sum())
    with torch.no_grad():
        int((model(x)[0] > 0).sum())


@gives()
def two_models_with_the_same_seed_in_each_step():
    both = Parts(nn.Dropout()), Parts(nn.Dropout())
    for step in range(5):
        for p in both:
            torch.manual_seed(step)
            p.step()


@gives()
def sweep_that_reloads_the_weights():
    p = Parts()
    start = {name: each.clone() for name, each in p.model.state_dict().items()}
    for _ in range(3):
        p.model.load_state_dict(start)
        torch.manual_seed(0)
        p.train()


@gives("medium evaluation_in_train_mode")
def accuracy_without_eval():
    p = Parts(nn.BatchNorm1d(8))
    p.train()
    with torch.no_grad():
        (p.model(p.x).argmax(1) == p.y).float().mean().item()


@gives()
def dropout_of_the_inputs_before_a_model_in_eval_mode():
    p, noise = Parts(), nn.Dropout()
    fit(p.model.eval(), lambda: p.model(noise(p.x)).square().mean())


@gives()
def pseudo_labels_and_recalibration():
    p = Parts(nn.BatchNorm1d(8))
    for _ in range(4):
        with torch.no_grad():
            confidence, labels = p.model(p.x).softmax(1).max(1)
        confidence.mean().item()
        p.step(F.cross_entropy(p.model(p.x + 0.1), labels))
    with torch.no_grad():
        p.model(p.x)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows(get_worker_info()))


def epoch(p, loader):
    for x in loader:
        p.step(p.model(x).square().mean())


@gives("high repeated_batches")
def workers_shuffle_the_same_rows():
    p = Parts()
    epoch(p, DataLoader(Stream(lambda _: p.x[torch.randperm(64)]), 16, num_workers=2))


@gives()
def workers_draw_with_replacement():
    p = Parts()
    epoch(p, DataLoader(Stream(lambda _: p.x[torch.randint(64, (96,))]), 16, num_workers=2))


@gives()
def workers_yield_constant_data():
    epoch(Parts(), DataLoader(torch.ones(64, 6), 8, num_workers=2))


@gives("high repeated_randomness")
def seed_in_each_epoch_repeats_the_shuffle():
    p = Parts()
    loader = DataLoader(p.x, 16, shuffle=True)
    for _ in range(3):
        torch.manual_seed(1)
        epoch(p, loader)


@gives("high repeated_randomness")
def loader_with_a_new_generator_in_each_epoch():
    p = Parts()
    for _ in range(2):
        epoch(p, DataLoader(p.x, 16, shuffle=True, generator=torch.Generator().manual_seed(1)))


@gives("high repeated_randomness")
def seed_in_each_step():
    p = Parts()
    for _ in range(5):
        torch.manual_seed(1)
        p.step()


@gives("high repeated_randomness")
def evaluation_seeds_for_fixed_samples():
    p = Parts()
    for _ in range(3):
        p.train()
        torch.manual_seed(1)
        evaluate(p)


@gives("high repeated_randomness")
def seed_before_each_permutation():
    p = Parts()
    for _ in range(4):
        torch.manual_seed(1)
        epoch(p, p.x[torch.randperm(64)].split(16))


@gives("medium repeated_randomness")
def numpy_seed_in_each_epoch():
    p = Parts()
    for _ in range(2):
        np.random.seed(1)
        epoch(p, (p.x[np.random.randint(64, size=8)] for _ in range(4)))


@gives()
def seed_inside_fork_rng():
    p = Parts()
    for _ in range(6):
        p.step(p.model(p.x).square().mean())
        with torch.random.fork_rng():
            torch.manual_seed(1)
            p.loss()


@gives()
def seeded_evaluation_of_a_training_that_draws_nothing():
    p = Parts()
    for _ in range(6):
        p.step(p.model(p.x).square().mean())
        torch.manual_seed(1)
        p.loss().item()


@gives()
def sweep_with_one_seed():
    data = torch.randn(64, 6)
    for _ in range(3):
        epoch(Parts(nn.Dropout()), DataLoader(data, 16, shuffle=True))


@gives()
def sweep_with_accumulation_and_an_epoch_begun_twice():
    data = torch.randn(64, 6)
    sampler = DistributedSampler(data, num_replicas=2, rank=0)
    for epochs in ([0], [0], [0, 0, 1]):
        p = Parts()
        for number in epochs:
            sampler.set_epoch(number)
            p.optimizer.zero_grad()
            for x in DataLoader(data, 8, sampler=sampler):
                p.model(x).sum().backward()
            p.optimizer.step()


@gives()
def validation_sampler_without_set_epoch():
    p = Parts()
    loader = DataLoader(p.x, 16, sampler=DistributedSampler(p.x, num_replicas=2, rank=0))
    for _ in range(4):
        p.step()
        with torch.no_grad():
            for x in loader:
                p.model(x)


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_verdict(loop):
    check(loop, *LOOPS[loop])
