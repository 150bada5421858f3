"""What differs by design is no fault, and does not take the blame for one."""

import pytest


@pytest.fixture
def against_plain(record, compare):
    return lambda model, words: compare(record(model, "", "mix"), record(model, words, "mix"))


@pytest.mark.parametrize(
    ("model", "words", "expected"),
    [
        ("folded_norm", "folded", []),
        ("folded_norm", "folded eps", [("initial_weights", "0")]),
        ("permuted_rows", "query key", []),
        ("permuted_rows", "query", [("introduced", "0.query")]),
        ("permuted_rows", "query key silu", [("introduced", "1")]),
        ("permuted_rows", "query key rate", [("optimizer", "0.query")]),
        ("rebuilt", "port tanh", [("introduced", "1")]),
        ("no_modules", "logsumexp", []),
        ("no_modules", "logsumexp axis", [("introduced", None)]),
        ("small_mlp", "compiled", [("undecided", None)]),
        ("small_mlp", "bf16", []),
        ("small_mlp", "bf16 halved", [("undecided", None)]),
    ],
)
def test_only_the_planted_fault_is_named(against_plain, model, words, expected):
    analysis = against_plain(model, words)
    assert analysis.failure is None
    assert [(each.kind, each.module) for each in analysis.alarms] == expected


def test_other_weights_that_give_the_same_results_are_mentioned(against_plain):
    kinds = {(each.kind, each.severity) for each in against_plain("folded_norm", "folded").findings}
    assert ("initial_weights", "info") in kinds


def test_state_that_was_not_compared_is_mentioned(record, compare, against_plain):
    assert any("moving average" in note for note in against_plain("uneven_tokens", "halves").notes)
    modules_only = record("small_mlp")
    assert any("moving average" in note for note in compare(modules_only, modules_only).notes)


def test_a_mean_of_means_is_placed_at_the_loss(against_plain):
    (finding,) = against_plain("uneven_tokens", "halves").high
    assert "outputs agree, but the loss" in finding.message
    assert "cross_entropy" in finding.details["source"]
