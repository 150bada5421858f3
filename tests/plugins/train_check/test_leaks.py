"""The three experiments: what they find, and that they leave no trace."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from plugins.train_check.loops import check, fit, verdict
from probe_runner import UsageError

WORDS, WIDTH, LENGTH = 20, 8, 9
FUTURE, PADDING, BATCH = "high future_leak", "high padding_leak", "medium batch_leak"
SAMPLED_FUTURE = "medium future_leak"  # The model draws random numbers, as a VAE does.


class Model(nn.Module):
    """An embedding, `mix(self, x, mask)` with the layers that it needs, and a head."""

    def __init__(self, mix, **layers):
        super().__init__()
        self.mix, self.embed, self.head = mix, nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, ids, mask=None):
        return self.head(self.mix(self, self.embed(ids), mask))


def attend(x, mask=None, **keywords):
    return x + F.scaled_dot_product_attention(x, x, x, mask, **keywords)


def text(rows=6):
    return torch.randint(1, WORDS, (rows, LENGTH + 1))


def next_token_loss(model, rows=6):
    tokens = text(rows)
    return F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])


def lower(diagonal):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril(int(diagonal))


LANGUAGE_MODELS = {
    "causal with dropout": (
        lambda: Model(lambda m, x, _: attend(m.drop(x), lower(0)), drop=nn.Dropout()),
    ),
    "mask off by one": (lambda: Model(lambda m, x, _: attend(x, lower(1))), FUTURE),
    "mean over time": (lambda: Model(lambda m, x, _: x - x.mean(1, True)), FUTURE),
    "centred convolution": (
        lambda: Model(lambda m, x, _: m.conv(x.mT).mT, conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
        FUTURE,
    ),
    "two-way recurrence": (
        lambda: Model(
            lambda m, x, _: m.rnn(x)[0], rnn=nn.LSTM(WIDTH, 4, batch_first=True, bidirectional=True)
        ),
        FUTURE,
    ),
    "recurrence over the batch": (
        lambda: Model(lambda m, x, _: m.rnn(x)[0], rnn=nn.GRU(WIDTH, WIDTH)),
        BATCH,
    ),
    "spectral norm and noise": (
        lambda: Model(
            lambda m, x, _: m.layer(x + torch.randn_like(x)),
            layer=nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
        ),
    ),
    "sampled code of the whole row": (
        lambda: Model(lambda m, x, _: x + x.mean(1, True) + torch.randn(len(x), 1, WIDTH)),
        SAMPLED_FUTURE,
    ),
    "bf16 weights": (lambda: Model(lambda m, x, _: attend(x, lower(1))).bfloat16(), FUTURE),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_language_model(name):
    build, *expected = LANGUAGE_MODELS[name]
    model = build()
    run = check(lambda: fit(model, lambda: next_token_loss(model)), *expected)
    leaks = FUTURE in expected or SAMPLED_FUTURE in expected
    assert verdict(run, "future_leak") == ("failed" if leaks else "passed")


@pytest.mark.parametrize("leaks", [False, True])
class TestWaysToWriteALanguageModel:
    def judge(self, model, loss, leaks):
        run = check(lambda: fit(model, loss), *[FUTURE] * leaks)
        assert verdict(run, "future_leak") == ("failed" if leaks else "passed")

    def test_time_major_and_square(self, leaks):
        model = Model(lambda m, x, _: attend(x.transpose(0, 1), lower(leaks)).transpose(0, 1))

        def loss():
            tokens = text(rows=LENGTH).T
            return F.cross_entropy(model(tokens[:-1]).flatten(0, 1), tokens[1:].flatten())

        self.judge(model, loss, leaks)

    def test_layers_called_one_by_one_under_autocast(self, leaks):
        model = Model(None)

        @torch.autocast("cpu")
        def loss():
            tokens = text()
            logits = model.head(attend(model.embed(tokens[:, :-1]), lower(leaks)))
            return -logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).mean()

        self.judge(model, loss, leaks)

    def test_prefix_that_the_loss_masks_afterwards(self, leaks):
        visible = lower(0) | (torch.arange(LENGTH) < 4 + 3 * leaks)
        model = Model(lambda m, x, _: attend(x, visible))

        def loss():
            tokens = text()
            each = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none")
            return (each * (torch.arange(LENGTH) >= 3)).mean()

        self.judge(model, loss, leaks)

    def test_labels_that_the_model_shifts_itself(self, leaks):
        class Decoder(Model):
            def forward(self, labels):
                logits = super().forward(F.pad(labels[:, :-1], (1, 0)))
                return F.cross_entropy(logits.mT, labels)

        model = Decoder(lambda m, x, _: attend(x, lower(leaks)))
        self.judge(model, lambda: model(text()[:, 1:]), leaks)

    def test_series_of_floats(self, leaks):
        model = nn.Sequential(nn.Linear(2, 4), nn.GRU(4, 1, batch_first=True, bidirectional=leaks))

        def loss():
            series = torch.randn(6, LENGTH + 1, 2)
            return F.mse_loss(model(series[:, :-1])[0].sum(-1), series[:, 1:, 0])

        self.judge(model, loss, leaks)

    def test_copying_task(self, leaks):
        class Copier(Model):
            def forward(self, source, target):
                memory = self.embed(source).mean(1, True)
                return self.head(attend(self.embed(target), lower(leaks)) + memory)

        model = Copier(None)

        def loss():
            tokens = text()
            return F.cross_entropy(model(tokens, tokens[:, :-1]).mT, tokens[:, 1:])

        self.judge(model, loss, leaks)


def test_a_model_that_masks_its_own_input_is_not_taken_for_a_decoder():
    class Cloze(Model):
        def forward(self, ids):
            return F.cross_entropy(super().forward(ids * (torch.rand(ids.shape) > 0.2)).mT, ids)

    model = Cloze(lambda m, x, _: attend(x))
    run = check(lambda: fit(model, lambda: model(text())))
    assert verdict(run, "future_leak") == "not applicable"


def masked_mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, True)


POOLS = {
    "masked mean": (lambda m, x, mask: masked_mean(attend(x, mask[:, None]), mask),),
    "attention without the mask": (lambda m, x, mask: masked_mean(attend(x), mask), PADDING),
    "convolution before a masked mean": (
        lambda m, x, mask: masked_mean(m.conv(x.mT).mT, mask),
        "medium padding_leak",
    ),
    "mask inverted": (lambda m, x, mask: (x * ~mask[..., None]).sum(1), PADDING),
}


def classify(model, left):
    def loss():
        mask = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (6, 1))
        mask = mask.flip(1) if left else mask
        return F.cross_entropy(model(text()[:, 1:] * mask, mask), torch.arange(6))

    return lambda: fit(model, loss)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("name", POOLS)
def test_padding(name, left):
    pool, *expected = POOLS[name]
    model = Model(pool, conv=nn.Conv1d(WIDTH, WIDTH, 3, padding=1))
    run = check(classify(model, left), *expected)
    assert verdict(run, "padding_leak") == ("failed" if expected else "passed")


def test_zeroed_padding_that_a_mean_still_counts():
    check(classify(Model(lambda m, x, mask: (x * mask[..., None]).mean(1)), left=False), PADDING)


def test_a_softmax_over_the_batch_is_found_in_its_module():
    model = nn.Sequential(nn.Linear(4, 5), nn.Softmax(0), nn.Linear(5, 2))
    run = check(lambda: fit(model, lambda: model(torch.randn(7, 4)).square().sum()), BATCH)
    assert run.findings[0].module == "1"


def test_the_loaders_batch_size_tells_which_axis_is_the_batch():
    model = Model(lambda m, x, _: m.rnn(x)[0], rnn=nn.GRU(WIDTH, WIDTH))

    def tag(arrange):
        batches = iter(DataLoader(text(24), 6))
        return lambda: fit(model, lambda: model(arrange(next(batches))).square().mean())

    check(lambda: tag(lambda x: x)(), BATCH)
    check(lambda: tag(lambda x: x.T)())


AUXILIARY, CALLS = [], 0


def with_side_effects(model, x, mask):
    global CALLS
    CALLS += 1
    print("forward", CALLS)
    AUXILIARY.append(x.square().mean())
    model.history.append(x.detach().sum().item())
    model.counter += 1
    model.head.weight.data = model.head.weight.data.clamp(-0.3, 0.3)
    noise = random.random() + np.random.rand() + model.generator.random() + torch.rand(())
    return attend(model.norm(x.mT).mT * noise, lower(1))


def test_the_experiments_leave_no_trace_and_keep_to_their_budget(capsys):
    def outcome():
        global CALLS
        CALLS = 0
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model, hooked = Model(with_side_effects, norm=nn.BatchNorm1d(WIDTH)), []
        model.history, model.generator = [], np.random.default_rng(0)
        model.register_buffer("counter", torch.zeros(()))
        model.head.register_forward_hook(lambda *_: hooked.append(1))

        def loss():
            total = next_token_loss(model) + sum(AUXILIARY)
            AUXILIARY.clear()
            return total

        fit(model, loss, steps=9)
        state = {key: value.tolist() for key, value in model.state_dict().items()}
        draws = random.random(), np.random.rand(), torch.rand(()).item()
        return state, draws, model.history, model.training, hooked, capsys.readouterr().out

    outcomes = [outcome()]
    check(lambda: outcomes.append(outcome()), SAMPLED_FUTURE)
    assert outcomes[0] == outcomes[1]


def test_the_experiments_cost_at_most_20_forward_passes(tmp_path):
    def logging(model, x, mask):
        with (tmp_path / "calls").open("a") as log:
            log.write("x")
        return attend(x + x.mean(0))

    def loss():
        mask = torch.arange(LENGTH + 1) < torch.randint(5, LENGTH + 1, (6, 1))
        tokens = text() * mask
        return F.cross_entropy(
            model(tokens[:, :-1], mask[:, :-1]).mT, tokens[:, 1:], ignore_index=0
        )

    model = Model(logging)
    check(lambda: fit(model, loss, steps=12), FUTURE, PADDING, BATCH)
    assert 12 < len((tmp_path / "calls").read_text()) <= 12 + 20


def test_what_cannot_be_tried_is_said():
    def notes(model, steps=4, **options):
        run = check(lambda: fit(model, lambda: next_token_loss(model), steps), options=options)
        assert verdict(run, "future_leak") == "skipped"
        return " ".join(run.notes)

    model = Model(lambda m, x, _: attend(x))
    assert "task.experiment_budget_mb=0.001" in notes(model, experiment_budget_mb=0.001)
    assert "from the third step on" in notes(model, steps=2)
    model.embed.max_norm = 1.0
    assert "it writes to a tensor" in notes(model)
    with pytest.raises(UsageError, match="is not a size"):
        notes(model, experiment_budget_mb=-1)


class Translator(nn.Module):
    """Time comes first in its inputs, and the batch in its masks."""

    def __init__(self, masks_memory):
        super().__init__()
        self.embed, self.masks_memory = nn.Embedding(WORDS, WIDTH), masks_memory
        self.layers = nn.Transformer(WIDTH, 2, 1, 1, 16)

    def forward(self, source, target, source_padding):
        return self.layers(
            self.embed(source),
            self.embed(target),
            src_key_padding_mask=source_padding,
            memory_key_padding_mask=source_padding if self.masks_memory else None,
        )


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("leaks", [False, True])
def test_a_decoder_that_attends_to_the_padding_of_its_source(leaks):
    def loss():
        padding = torch.arange(LENGTH + 1) >= torch.randint(2, LENGTH, (6, 1))
        return model((text() * ~padding).T, text()[:, :4].T, padding)[..., 0].mean()

    model = Translator(masks_memory=not leaks)
    run = check(lambda: fit(model, loss), *[PADDING] * leaks)
    assert verdict(run, "padding_leak") == ("failed" if leaks else "passed")


@pytest.mark.parametrize("leaks", [False, True])
def test_an_additive_mask_with_an_axis_for_the_queries(leaks):
    def loss():
        real = torch.arange(LENGTH + 1) < torch.randint(2, LENGTH, (6, 1))
        return model(text() * real, -1e9 * ~real[:, None]).square().mean()

    model = Model(lambda m, x, mask: attend(x, None if leaks else mask)[:, 0])
    run = check(lambda: fit(model, loss), *[PADDING] * leaks)
    assert verdict(run, "padding_leak") == ("failed" if leaks else "passed")
