"""The page and the CSV show no healthy number for a bad value, and say what they leave out."""

import pandas as pd
import pytest
import torch
from torch import nn

from probe_grad_probe.analyze import analyze
from probe_grad_probe.options import Options
from support.gradient_models import mlp, train, watch


def section(run, title):
    return next(each for each in analyze(run, Options()).sections if each.title == title)


@pytest.mark.parametrize(("value", "shown"), [(torch.nan, "NaN"), (torch.inf, "inf")])
def test_a_norm_is_not_finite_if_one_value_is_not(value, shown):
    def spoil(model, step):
        if step == 2:
            model[0].weight.grad[0, 0] = value

    run = watch(lambda: train(mlp(), 3, before_step=spoil))
    stored = pd.read_csv(run.path / "parameters.csv", dtype=str, keep_default_na=False)
    assert stored.loc[0, ["name", "max_norm", "last_norm"]].tolist() == ["0.weight", shown, shown]
    assert (
        0 < float(stored.loc[0, "first_norm"]) < 10 and 0 < float(stored.loc[1, "last_norm"]) < 10
    )
    table = section(run, "Parameters")
    assert str(table.rows[0][table.columns.index("last norm")]) == shown
    assert section(run, "Gradient norm by step").series["0"][1][-1] == torch.inf


def test_the_chart_by_step_has_the_marked_layer_and_says_what_it_leaves_out():
    model = mlp(9, nn.ReLU)
    nn.init.constant_(model[14].bias, -50)
    chart = section(watch(lambda: train(model, 3)), "Gradient norm by step")
    assert list(chart.series)[:2] == ["all layers", "14 (always 0)"]
    assert chart.caption.startswith("5 of 9 layers are drawn")
