"""compare on two grad_probe runs."""

import pandas as pd
import pytest
import torch
from torch import nn

from support import gradient_models as models
from support.gradient_models import compared, mlp, train, verdicts, watch


def recorded(change, level="L1"):
    return watch(lambda: train(mlp(), 5, before_step=change), level=level)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return watch(lambda: train(mlp(), 5), output_dir=str(tmp_path_factory.mktemp("baseline")))


def at_step_2(name, change):
    def apply(model, step):
        if step == 2:
            parameter = model.get_parameter(name)
            parameter.grad = change(parameter.grad)

    return apply


def test_equal_runs_agree_everywhere(baseline):
    run = compared(baseline, baseline, exact=True)
    assert run.status == "clean"
    table = pd.read_csv(run.path / "gradient_agreement.csv")
    assert len(table) == 30
    assert (table["agreement"] == 1).all()


def test_the_first_step_and_parameter_that_part_with_their_agreement(baseline):
    flipped = at_step_2("2.weight", lambda grad: torch.cat([-grad[:4], grad[4:]]))
    run = compared(baseline, recorded(flipped))
    assert verdicts(run) == [("high", "divergence", "2", 2)]
    assert (run.findings[0].name, run.findings[0].details["agreement"]) == ("2.weight", 0.75)
    curve = pd.read_csv(run.path / "gradient_agreement_by_step.csv")["agreement"]
    assert curve[:3].tolist() == [1, 1, pytest.approx(1 - 64 / 612)]


def test_level_l0_has_no_directions_and_still_finds_it(baseline):
    rolled = at_step_2("0.weight", lambda grad: grad.roll(1, 0))
    run = compared(baseline, recorded(rolled, level="L0"))
    assert verdicts(run) == [("high", "divergence", "0", 2)]
    assert any("candidate was recorded at level L0" in note for note in run.notes)


def test_a_wrong_backward_is_named_at_the_layer_nearest_to_it(baseline):
    def work():
        model = mlp()
        model[3].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 1.5,))
        train(model)

    run = compared(baseline, watch(work))
    assert verdicts(run) == [("high", "divergence", "2", 0)]


def test_exact_and_tolerance(baseline):
    runs = baseline, recorded(at_step_2("4.bias", lambda grad: grad * (1 + 1e-6)))
    assert compared(*runs).status == "clean"
    for options in ({"exact": True}, {"tolerance": 1e-8}):
        assert verdicts(compared(*runs, **options)) == [("high", "divergence", "4", 2)]


def test_rounding_is_no_divergence():
    def run_of(autocast):
        model, loss = models.gpt2(attn_pdrop=0.0, n_layer=1)
        optimizer = torch.optim.AdamW(model.parameters())
        return watch(lambda: train(model, 4, loss, optimizer, autocast=autocast))

    baseline, candidate = run_of(False), run_of(True)
    assert set(candidate.records["hash"]) != set(baseline.records["hash"])
    assert compared(baseline, candidate).status == "clean"


def test_rename_and_what_is_unmatched(baseline):
    candidate = watch(lambda: train(nn.Sequential(mlp()), 3))
    assert compared(baseline, candidate).status == "failed"
    run = compared(baseline, candidate, rename={"0": "0.0", "2": "0.2", "9": "x"})
    assert {each.kind for each in run.findings} == {"unmatched"}
    assert "bit-identical" in run.report["summary"]
    for text in ("baseline has step 3-4", "candidate has parameter 0.4.bias", "9 matched no"):
        assert any(text in note for note in run.notes)
