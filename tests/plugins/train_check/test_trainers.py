"""Under Trainer, Accelerate and Lightning: a correct use is clean, and a fault is found."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from plugins.train_check.loops import check, verdict

pytestmark = pytest.mark.filterwarnings("ignore")

TOKENS = torch.randint(1, 20, (48, 10), generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.register_buffer("mask", torch.ones(9, 9).triu(1 if causal else 9).bool())

    def loss(self, tokens):
        logits = self.head(self.layer(self.embed(tokens[:, :-1]), self.mask))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def forward(self, labels):
        return {"loss": self.loss(labels)}


def with_trainer(model):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "out", num_train_epochs=2, gradient_accumulation_steps=2, warmup_steps=2, bf16=True,
        eval_strategy="epoch", save_strategy="no", use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    rows = [{"labels": each} for each in TOKENS]
    Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8]).train()


def with_accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    optimizer, loader = torch.optim.AdamW(model.parameters()), DataLoader(TOKENS, 8, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(2):
        for tokens in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(tokens)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()


def with_lightning(model):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, tokens):
            return self.model.loss(tokens)  # Neither this module nor the model is ever called.

        def validation_step(self, tokens):
            self.log("loss", self.model.loss(tokens))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    lightning.Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, gradient_clip_val=1.0,
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
    ).fit(Task(), DataLoader(TOKENS, 8, shuffle=True), DataLoader(TOKENS[:8], 8))  # fmt: skip


@pytest.fixture(autouse=True)
def accelerate_reset():
    """Accelerate keeps its settings for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()


@pytest.mark.parametrize("trainer", [with_trainer, with_accelerate, with_lightning])
def test_a_correct_use_is_clean_and_keeps_its_bits_and_a_leak_is_found(trainer):
    def train(causal=True):
        torch.manual_seed(0)
        trainer(model := Model(causal))
        outcomes.append([each.tolist() for each in (*model.parameters(), torch.get_rng_state())])

    outcomes = []
    train()
    run = check(train)
    assert outcomes[0] == outcomes[1] and run.notes == []
    for kind in ("stale_gradients", "misplaced_clipping", "future_leak", "repeated_randomness"):
        assert verdict(run, kind) == "passed", kind
    (leak,) = check(lambda: train(causal=False), "high future_leak").findings
    assert (leak.module.endswith("layer.self_attn"), leak.file) == (True, __file__)
