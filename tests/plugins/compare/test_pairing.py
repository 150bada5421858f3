"""A port needs no rename: its parameters and modules are paired by their values."""

import pytest

from support import ROOT, run_script, write_script


def table(analysis, title):
    return next(each.rows for each in analysis.sections if each.title == title)


@pytest.mark.parametrize("words", ["split", "bf16"])
def test_a_correct_port_trains_as_its_reference(record, compare, words):
    analysis = compare(
        record("port", "train", "mix"), record("port", f"train ported {words}", "mix")
    )
    assert analysis.alarms == [] and analysis.failure is None
    assert not any("unpaired parameter" in note for note in analysis.notes)
    assert ["transformer.h.1.ln_2", "layers.1.norm2"] in table(analysis, "Pairing of modules")


def test_the_report_shows_the_pairing_in_both_directions(record, compare):
    runs = record("port"), record("port", "ported split")
    parts = ", ".join(f"layers.0.attention.w{each}.weight" for each in "qkv")
    fused = "transformer.h.0.attn.c_attn.weight"
    rows = table(compare(*runs), "Pairing of parameters")
    assert [fused, parts, "split"] in rows
    square = "transformer.h.0.attn.c_proj.weight", "layers.0.attention.wo.weight"
    assert [*square, "values, transposed or reordered"] in rows
    backwards = compare(*runs[::-1])
    assert [parts, fused, "fused"] in table(backwards, "Pairing of parameters")
    assert backwards.alarms == []


@pytest.mark.parametrize("level", ["L0", "mix"])
@pytest.mark.parametrize(
    ("bug", "kind", "module"),
    [
        ("scale", "introduced", "layers.1.attention"),
        ("gelu", "introduced", "layers.1"),
        ("transpose", "introduced", "layers.1.attention.wo"),
        ("unloaded", "initial_weights", "layers.1.up"),
    ],
)
def test_a_ports_bug_is_named_at_its_module(record, compare, bug, kind, module, level):
    analysis = compare(record("port", "", level), record("port", f"ported split {bug}", level))
    (finding,) = analysis.high
    assert (finding.kind, finding.module) == (kind, module)
    assert finding.file.endswith("pairs.py")


def test_two_other_models_are_not_comparable(record, compare):
    analysis = compare(record("cnn"), record("lstm"))
    assert "not comparable: only 0% of the weights have a partner" in analysis.failure
    assert analysis.findings == []


def test_the_example_passes_and_fails_once_the_port_is_broken(tmp_path):
    source = (ROOT / "examples" / "test_port.py").read_text()

    def run(text):
        run_script(write_script(text))["test_the_port_matches_its_reference"](tmp_path)

    run(source)
    with pytest.raises(AssertionError, match="The runs differ in step 0"):
        run(source.replace("gate, up = self.fused", "up, gate = self.fused"))
