"""The outcome decides whether two runs differ, however they differ inside."""

import pandas as pd
import pytest
import torch
from torch import nn

from support import probed


def first_of(analysis):
    first = analysis.high[0]
    return first.kind, first.module


@pytest.mark.parametrize(
    "words",
    [
        "two_norms bf16",
        "uneven_rows bf16",
        "stabiliser bf16",
        "flipped_mask bf16",
        "masked_rows fused",
    ],
)
def test_a_difference_inside_that_reaches_no_result_is_no_fault(record, compare, vary, words):
    plain = words.split()[0]
    for analysis in (
        vary("odd", plain, words),
        compare(record("odd", plain, "mix"), record("odd", words, "mix")),
    ):
        assert analysis.high == [] and analysis.failure is None
        assert analysis.summary.startswith("The relative error in step 0 is at most: outputs")


@pytest.mark.parametrize(
    ("flags", "module", "phase"),
    [
        ("bug=rotary bf16", "blocks.2.attn.rotary", "forward"),
        ("bug=backward bf16", "blocks.2.act", "backward"),
        ("bug=eps", "blocks.2.norm2", "forward"),
    ],
)
def test_a_fault_stands_out_of_the_measured_noise(vary, flags, module, phase):
    analysis = vary("decoder", "", flags, "L0")
    (finding,) = analysis.alarms
    assert (finding.module, finding.phase, finding.step) == (module, phase, 0)
    assert analysis.summary.startswith("The runs differ in step 0, by a relative error of: outputs")
    gradients = pd.read_csv(analysis.csv.with_name("outcome.csv")).query("role == 'gradient'")
    assert gradients.noise.min() > 0 and (gradients.error / gradients.noise).max() > 10


def test_runs_with_the_same_bits_need_no_noise(vary):
    analysis = vary("loop", "", "unused_word")
    assert analysis.findings == [] and "no difference in: outputs, loss" in analysis.summary
    assert not (analysis.csv.parent / "baseline_noise").exists()


def test_an_average_that_drifts_is_named_with_the_line_that_writes_it(record, compare, vary):
    words = "long average", "long average bf16_average"
    runs = (record("loop", each, "mix") for each in words)
    for analysis in vary("loop", *words), compare(*runs):
        (finding,) = analysis.high
        assert finding.kind == "drift" and finding.step > 5
        assert finding.details["source"].startswith("average.mul_(")


@pytest.mark.parametrize(
    ("model", "words"),
    [("loop", "accumulate"), ("decoding", "cache"), ("decoding", "padded")],
)
def test_the_same_data_in_other_portions_agrees(vary, model, words):
    analysis = vary(model, "", words)
    assert analysis.alarms == [] and analysis.failure is None
    assert any("row by row" in note for note in analysis.notes)


@pytest.mark.parametrize(
    ("model", "words", "kind", "module"),
    [
        ("loop", "accumulate summed", "gradient_scale", None),
        ("loop", "accumulate same_half", "input_data", ""),
        ("loop", "accumulate wrong_layer", "introduced", "1"),
        ("decoding", "cache position", "introduced", "model.rotary_emb"),
        ("decoding", "padded unmasked", "divergence", ""),
    ],
)
def test_a_fault_is_found_in_other_portions(record, compare, model, words, kind, module):
    analysis = compare(record(model), record(model, words))
    assert first_of(analysis) == (kind, module)
    if kind == "gradient_scale":
        assert "every gradient is 2.00 times the baseline's" in analysis.high[0].message


def test_other_tokens_in_other_portions_are_not_comparable(record, compare):
    analysis = compare(record("decoding"), record("decoding", "cache other"))
    assert "not comparable: their models were given other inputs" in analysis.failure


def test_dropout_in_other_portions_is_not_comparable(record, compare):
    runs = (record("loop", each, "mix") for each in ("dropout", "dropout accumulate other_masks"))
    assert "the dropout in 1 draws other masks" in compare(*runs).failure


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("rounded", []),
        ("momentum", [("divergence", "1", 1)]),
        ("never_zeroed bf16", [("divergence", "3", 1)]),
    ],
)
def test_what_no_call_shows_is_judged_by_the_outcome(record, compare, vary, words, expected):
    runs = record("normalised"), record("normalised", words)
    for analysis in vary("normalised", "", words, "L0"), compare(*runs):
        assert [(each.kind, each.module, each.step) for each in analysis.high] == expected


def resumable(task, first, forget=False):
    """Steps from `first` to 3 are recorded, and those before them are not."""
    torch.manual_seed(0)
    model, data = nn.Linear(8, 8), torch.randn(4, 16, 8)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def train(batches):
        for x in batches:
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()

    train(data[:first])
    if forget:
        optimizer.state.clear()
    return probed(task, lambda: train(data[first:]), level="L0").path


@pytest.mark.parametrize("task", ["tensor_check", "grad_probe"])
def test_a_resumed_run_is_recognised_by_its_weights(compare, task):
    analysis = compare(resumable(task, 0), resumable(task, 2))
    assert analysis.findings == []
    assert any("2 was added to its step numbers" in note for note in analysis.notes)


def test_a_resumed_run_that_lost_the_optimizers_state(compare):
    runs = resumable("tensor_check", 0), resumable("tensor_check", 2, forget=True)
    (finding,) = compare(*runs).high
    assert (finding.kind, finding.step) == ("optimizer", 2)


def test_a_wrong_gradient_of_the_models_input_is_a_result(compare):
    def run(factor):
        torch.manual_seed(0)
        model, x = nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
        model.register_forward_pre_hook(
            lambda _, xs: xs[0] * factor - xs[0].detach() * (factor - 1)
        )
        return probed("tensor_check", lambda: model(x).square().sum().backward(), level="L0").path

    assert [each.phase for each in compare(run(1), run(2)).high] == ["backward"]
