"""Correct pairs of transformers' models. `make test-architectures` runs them all."""

import pytest

ATTENTION = (
    "llama mistral mixtral qwen2 qwen3_moe olmoe granitemoe gpt2 gpt_neox gptj opt phi falcon bert "
    "recurrent_gemma"
)
WITHOUT_SDPA = "gemma2 bloom mamba rwkv"
IN_CI = [("mixtral", "padded", "bf16"), ("opt", "padded", "fused")]

PAIRS = [
    (kind, padding, change)
    for kinds, changes in ((ATTENTION, ("fused", "bf16")), (WITHOUT_SDPA, ("bf16",)))
    for kind in kinds.split()
    for padding in ("", "padded")
    for change in changes
]


@pytest.mark.parametrize(
    ("kind", "padding", "change"),
    [
        each if each in IN_CI else pytest.param(*each, marks=pytest.mark.architectures)
        for each in PAIRS
    ],
)
def test_a_correct_pair_has_no_high_finding(record, compare, vary, kind, padding, change):
    words = f"kind={kind} {padding}", f"kind={kind} {padding} {change}"
    runs = (record("architecture", each, "mix") for each in words)
    for analysis in vary("architecture", *words), compare(*runs):
        assert analysis.high == [] and analysis.failure is None
        assert "gradients" in analysis.summary
