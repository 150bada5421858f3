"""Hugging Face Trainer, with accumulation and an evaluation."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class Model(GPT2LMHeadModel):
    faulty_step = None

    def forward(self, input_ids, labels):
        output = super().forward(input_ids, labels=labels)
        if self.trainer.state.global_step == self.faulty_step:
            output.loss = output.loss + (output.logits.mean() * 0).log()
        return output


def main(faulty_step=None):
    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=32, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    model = Model(config)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
    arguments = TrainingArguments(
        "trainer",
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    model.trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2])
    model.faulty_step = faulty_step
    model.trainer.train()
    model.trainer.evaluate()
    return model.state_dict()
