"""Architectures from transformers, small and with random weights. `make test-architectures`."""

import pytest
import torch

from plugins.train_check.loops import check, verdict

pytestmark = [pytest.mark.architectures, pytest.mark.filterwarnings("ignore")]

SMALL = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
GROUPED = {**SMALL, "num_key_value_heads": 1, "head_dim": 16}
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "decoder_start_token_id": 1}
T5 = {**TOKENS, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
BART = {
    **TOKENS, "d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
IMAGES = {"image_size": 16, "num_labels": 3}

ARCHITECTURES = {
    "gpt2": ("CausalLM", {k: v for k, v in SMALL.items() if k != "intermediate_size"}),
    "llama": ("CausalLM", GROUPED),
    "gemma2": ("CausalLM", {**GROUPED, "sliding_window": 4}),
    "gpt_neox": ("CausalLM", SMALL),
    "opt": ("CausalLM", {**SMALL, "ffn_dim": 48, "word_embed_proj_dim": 32, "layerdrop": 0.1}),
    "mamba": ("CausalLM", {**SMALL, "state_size": 4}),
    "mixtral": ("CausalLM", {**GROUPED, "num_local_experts": 4, "output_router_logits": True}),
    "qwen3_moe": ("CausalLM", {**GROUPED, **EXPERTS}),
    "bert": ("MaskedLM", SMALL),
    "roberta": ("MaskedLM", SMALL),
    "deberta-v2": ("SequenceClassification", {**SMALL, "pooler_hidden_size": 32}),
    "qwen2": ("SequenceClassification", GROUPED),
    "t5": ("Seq2SeqLM", T5),
    "bart": ("Seq2SeqLM", BART),
    "switch_transformers": (
        "Seq2SeqLM",
        {**T5, "num_decoder_layers": 2, "num_experts": 2, "expert_capacity": 4}
        | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
    "vit": ("ImageClassification", {**SMALL, **IMAGES, "patch_size": 8}),
    "resnet": ("ImageClassification", {**IMAGES, "hidden_sizes": [8, 8], "depths": [1, 1]}),
    "swin": (
        "ImageClassification",
        {**IMAGES, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2},
    ),
}


def batch(head, left):
    if head == "ImageClassification":
        return {"pixel_values": torch.randn(5, 3, 16, 16), "labels": torch.randint(3, (5,))}
    mask = torch.arange(12) < torch.tensor([[12], [9], [5], [11], [7]])
    mask = mask.flip(1) if left else mask
    ids = torch.randint(4, 64, (5, 12)) * mask
    labels = ids.masked_fill(~mask, -100)
    if head == "MaskedLM":
        hidden = mask & (torch.rand(5, 12) < 0.3)
        ids, labels = ids.masked_fill(hidden, 3), ids.masked_fill(~hidden, -100)
    elif head == "Seq2SeqLM":
        labels = torch.randint(4, 64, (5, 12))
    elif head == "SequenceClassification":
        labels = torch.randint(2, (5,))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def training(name, precision="fp32", left=False, **changes):
    import transformers

    head, settings = ARCHITECTURES[name]

    def train():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **settings, **changes)
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config).train()
        model.to(torch.bfloat16 if precision == "bf16" else torch.float32)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        for _ in range(4):
            with torch.autocast("cpu", enabled=precision == "autocast"):
                loss = model(**batch(head, left)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            model.eval()(**batch(head, left)).loss.item()
        train.outcomes.append([x.tolist() for x in (*model.parameters(), torch.get_rng_state())])

    train.outcomes = []
    return train


CASES = [(name, "fp32", False) for name in ARCHITECTURES]
CASES += [(name, "autocast", True) for name in ARCHITECTURES]
CASES += [(name, "bf16", False) for name in ("llama", "mixtral", "bert", "t5")]


@pytest.mark.parametrize(("name", "precision", "left"), CASES)
def test_correct_training_is_clean_and_keeps_its_bits(name, precision, left):
    train, head = training(name, precision, left), ARCHITECTURES[name][0]
    train()
    # Padding on the left uses up the experts' capacity before the real tokens come.
    crowded = ["medium padding_leak"] * (name == "switch_transformers" and left)
    run = check(train, *crowded)
    assert train.outcomes[0] == train.outcomes[1] and run.notes == []
    assert verdict(run, "batch_leak") == "passed"
    predicts_next = head in ("CausalLM", "Seq2SeqLM")
    assert verdict(run, "future_leak") == ("passed" if predicts_next else "not applicable")
    assert (verdict(run, "padding_leak") == "not applicable") == (head == "ImageClassification")


def test_an_encoder_trained_as_a_causal_model_sees_its_labels(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "bert", ("CausalLM", SMALL))
    (finding,) = check(training("bert"), "high future_leak").findings
    assert finding.module == "bert.encoder.layer.0.attention.self"
    check(training("bert", is_decoder=True))


def test_a_convolution_that_reads_the_padding_by_design_is_not_high(monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "convbert", ("MaskedLM", {**SMALL, "embedding_size": 32}))
    check(training("convbert"), "medium padding_leak")
