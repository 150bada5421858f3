"""What a module's class is called says nothing about what it computes."""

import pytest


@pytest.mark.parametrize(
    ("level", "name"),
    [
        ("L0", "QuantLinear"),
        ("mix", "QuantLinear"),
        ("L0", "Experts"),
        ("L0", "Attention"),
        ("L0", "Dropout"),
        ("L0", "mul"),
    ],
)
def test_no_class_name_excuses_a_fault_in_bfloat16(record, compare, level, name):
    words = f"layer=projection scale=40 class={name}"
    baseline = record("one_layer", words, level)
    assert compare(baseline, record("one_layer", f"{words} bf16", level)).alarms == []
    first = compare(baseline, record("one_layer", f"{words} bf16 wrong", level)).alarms[0]
    assert (first.severity, first.kind, first.module) == ("high", "introduced", "1")


def test_a_module_that_might_hold_attention_is_still_judged(record, compare):
    words = "layer=projection two_matrices scale=40"
    runs = record("one_layer", words), record("one_layer", f"{words} bf16 wrong")
    first = compare(*runs).alarms[0]
    assert (first.kind, first.module, first.phase) == ("introduced", "1", "forward")


@pytest.mark.parametrize(
    "layer",
    [
        "softmax scale=200",
        "log_softmax scale=200",
        "sigmoid shift=30",
        "tanh scale=200",
        "layer_norm shift=30",
        "batch_norm shift=30",
        "attention scale=40",
        "raw_attention scale=40",
        "packed_attention scale=40",
        "cross_entropy scale=200",
    ],
)
def test_an_ill_conditioned_layer_is_no_alarm_under_any_name(record, compare, layer):
    words = f"class=Thing layer={layer}"
    assert compare(record("one_layer", words), record("one_layer", f"{words} bf16")).alarms == []


@pytest.mark.parametrize("words", ["bf16", "draw", "rate", "leaky bf16", "scale bf16"])
@pytest.mark.parametrize("name", ["Thing", "NewQuantDropout"])
def test_renaming_every_class_changes_no_verdict(record, compare, words, name):
    def verdict(renaming):
        analysis = compare(record("cnn", renaming), record("cnn", f"{words} {renaming}"))
        return [(each.severity, each.kind, each.module, each.step) for each in analysis.findings]

    assert verdict(f"class={name}") == verdict("")
