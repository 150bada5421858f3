"""Real models, recorded twice: harmless changes pass, and a planted fault is the first finding."""

import pytest


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
@pytest.mark.parametrize("flags", ["fused", "bf16"])
def test_equivalent_decoders_agree(record, compare, flags, level):
    assert compare(record("decoder", "", level), record("decoder", flags, level)).alarms == []


@pytest.mark.parametrize("level", ["L0", "L1", "mix"])
@pytest.mark.parametrize(
    ("flags", "module", "phase"),
    [
        ("bug=rotary", "blocks.2.attn.rotary", "forward"),
        ("bug=rotary bf16", "blocks.2.attn.rotary", "forward"),
        ("bug=eps", "blocks.2.norm2", "forward"),
        ("bug=backward", "blocks.2.act", "backward"),
    ],
)
def test_a_decoders_bug_is_its_only_alarm(record, compare, flags, module, phase, level):
    baseline, candidate = (record("decoder", words, level, steps=0) for words in ("", flags))
    (finding,) = compare(baseline, candidate).alarms
    assert (finding.severity, finding.kind) == ("high", "introduced")
    assert (finding.module, finding.phase, finding.step) == (module, phase, 0)
    assert finding.file.endswith("decoder.py") and finding.details["source"]


@pytest.mark.parametrize(
    ("model", "baseline", "candidate", "level"),
    [
        ("gpt2", "", "fused", "mix"),
        ("gpt2", "", "bf16", "mix"),
        ("llama", "", "fused bf16", "L0"),
        ("cnn", "", "bf16", "L0"),
        ("cnn", "", "foreach", "L1"),
        ("lstm", "", "native", "L2"),
        ("transformer", "", "prescaled", "L1"),
        ("transformer", "", "constant swapped checkpoint", "L1"),
        ("transformer", "", "fp16", "L0"),
        ("transformer", "", "transposed", "L0"),
        ("by_hand", "", "bf16", "L1"),
        ("heads", "", "wrapped", "L0"),
        ("transformer", "", "fused bf16", "L2"),
        ("transformer", "experts", "experts bf16", "L0"),
        ("transformer", "long", "long fused bf16", "L0"),
    ],
)
def test_a_harmless_change_is_no_alarm(record, compare, model, baseline, candidate, level):
    analysis = compare(record(model, baseline, level), record(model, candidate, level))
    assert analysis.alarms == []
    assert "identical" in analysis.summary and "diverged" not in analysis.summary


@pytest.mark.parametrize(
    ("model", "words", "level", "kind", "module", "phase", "step"),
    [
        ("cnn", "scale bf16", "L0", "introduced", "blocks.1", "forward", 0),
        ("cnn", "leaky bf16", "L0", "introduced", "blocks.1.act", "forward", 0),
        ("cnn", "nan", "L0", "introduced", "blocks.1", "forward", 0),
        ("cnn", "shape", "L0", "introduced", "pool", "forward", 0),
        ("cnn", "rate", "L0", "introduced", "drop", "forward", 0),
        ("cnn", "detach", "L0", "introduced", "blocks.1", "backward", 0),
        ("cnn", "late bf16", "L0", "introduced", "", "forward", 2),
        ("cnn", "smoothing", "L1", "introduced", None, "forward", 0),
        ("cnn", "lr bf16", "L0", "optimizer", "stem", "optimizer", 0),
        ("cnn", "no_decay", "L0", "optimizer", "stem", "optimizer", 0),
        ("cnn", "frozen", "L0", "missing_gradient", "stem", "backward", 0),
        ("cnn", "seed", "L0", "initial_weights", "stem", "forward", 0),
        ("cnn", "data", "L1", "input_data", None, "forward", 0),
        ("cnn", "late_data bf16", "L0", "input_data", "", "forward", 1),
        ("cnn", "draw", "L0", "random", "drop", "forward", 0),
        ("transformer", "tanh fused", "L1", "introduced", "blocks.1.mlp.1", "forward", 0),
        ("heads", "unmerged", "L1", "introduced", "", "forward", 0),
        ("heads", "flipped", "L1", "input_data", None, "forward", 0),
        ("layout", "targets", "L1", "introduced", None, "forward", 0),
        ("functional", "leaky", "L1", "introduced", None, "forward", 0),
        ("by_hand", "biased", "L1", "introduced", None, "forward", 0),
        ("by_hand", "lr bf16", "L1", "optimizer", None, "optimizer", 0),
        ("llama", "eps", "L0", "introduced", "model.layers.0.input_layernorm", "forward", 0),
        ("llama", "theta fused", "L1", "input_data", None, "forward", 0),
        ("lstm", "forgetful", "L2", "introduced", "lstm", "forward", 1),
        ("lstm", "time_first", "L2", "introduced", "lstm", "forward", 0),
    ],
)
def test_a_fault_is_named_first(record, compare, model, words, level, kind, module, phase, step):
    alarms = compare(record(model, "", level), record(model, words, level)).alarms
    first = alarms[0]
    assert (first.kind, first.module, first.phase, first.step) == (kind, module, phase, step)
    assert len(alarms) <= 2


@pytest.mark.parametrize("level", ["L0", "L1"])
def test_wrong_attention_by_hand_is_found_against_the_fused_one(record, compare, level):
    fused, by_hand = (record("transformer", words, level) for words in ("fused", "peek"))
    (finding,) = compare(fused, by_hand).alarms
    assert (finding.severity, finding.module) == ("high", "blocks.1.attn")


def test_a_time_first_port_differs_only_in_shape(record, compare):
    batch_first, time_first = (record("layout", words, "L1") for words in ("", "time_first"))
    findings = compare(batch_first, time_first).findings
    assert ("info", "shape") in [(each.severity, each.kind) for each in findings]
    assert not any(each.reaches("medium") for each in findings)


def test_another_learning_rate_is_found_in_a_run_of_one_step(record, compare):
    baseline, candidate = (record("cnn", words, "L1", steps=0) for words in ("", "lr bf16"))
    (finding,) = compare(baseline, candidate).alarms
    assert (finding.kind, finding.phase, finding.step) == ("optimizer", "optimizer", 0)
    assert finding.details["source"] == "scaler.step(optimizer)"


def test_weights_that_parted_before_the_first_recorded_step(record, compare):
    baseline = record("cnn", steps=2)
    assert compare(baseline, record("cnn", "bf16", steps=2)).alarms == []
    (finding,) = compare(baseline, record("cnn", "lr", steps=2)).alarms
    assert (finding.severity, finding.kind, finding.step) == ("high", "initial_weights", 2)


def test_exact_names_the_first_bits_that_differ(record, compare):
    plain, fused = (record("transformer", words, save=("attn",)) for words in ("", "fused"))
    assert compare(plain, record("transformer"), exact=True).findings == []
    (finding,) = compare(plain, fused, exact=True).alarms
    assert (finding.kind, finding.module, finding.step) == ("first_difference", "blocks.0.attn", 0)
    assert finding.details["first_element"] >= 0


def test_tolerance_replaces_the_floor(record, compare):
    plain, eps = (record("decoder", words, "L0", steps=0) for words in ("", "bug=eps"))
    assert compare(plain, eps, tolerance=1e-2).alarms == []
