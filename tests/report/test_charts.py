import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from probe_runner.plugin import BarChart, Heatmap, LineChart
from probe_runner.report.charts import ALARM, COLORS, draw
from probe_runner.report.scales import Scale
from probe_runner.report.svg import standalone

AWKWARD = [
    [],
    [0],
    [5, 5],
    [None, math.nan],
    [math.inf, -math.inf],
    [-1, 0, 1e-9, math.inf, math.nan],
    [-1.7e308, 1.7e308],
    [5e-324, 1e-323],
    [1, 1 + 1e-15],
]


def parsed(chart):
    return ElementTree.fromstring(standalone(draw(chart).svg))


def texts(svg):
    return {each.text: each for each in svg.iterfind(".//{*}text")}


def strokes(svg, color):
    """The points of each line of one colour."""
    paths = [x for x in svg.iterfind("{*}path") if f"stroke: {color}" in x.get("style", "")]
    numbers = [re.findall(r"-?[\d.]+", path.get("d", "")) for path in paths]
    return [np.array(each, float).reshape(-1, 2) for each in numbers if each]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("values", AWKWARD, ids=str)
def test_any_values_can_be_drawn(values, log):
    labels = [f"row {index}" for index in range(len(values))]
    for chart in (
        LineChart("t", dict.fromkeys(labels, (range(len(values)), values)), log_y=log),
        BarChart("t", labels, values, values[::-1], log_x=log),
        Heatmap("t", labels, ["0"], [[value] for value in values], log=log),
    ):
        assert set(labels) <= set(texts(parsed(chart)))


@pytest.mark.filterwarnings("error")
def test_labels_stay_text():
    labels = [r"$\frac{$", r"\$5", "层.一", "</text><script>&", "_hidden"]
    shown = texts(parsed(BarChart("t", [*labels, "\x00\udc80", "a" * 999 + "z"], range(7))))
    assert {*labels, r"\x00\udc80"} <= set(shown)
    assert any(text.endswith("az") and len(text) < 60 for text in shown)


def test_a_bar_ends_at_its_value_and_a_limit_lies_at_its_own():
    svg = parsed(BarChart("t", ["a"], [10], [0.01], log_x=True, limits={"largest": 1000}))
    x = {text: float(element.get("x")) for text, element in texts(svg).items()}
    assert strokes(svg, COLORS[0])[0][:, 0] == pytest.approx([x["0.01"], x["10"]], abs=0.2)
    assert strokes(svg, ALARM)[0][0, 0] == pytest.approx(x["1000"], abs=0.2)


def test_thinning_keeps_a_lone_spike_under_its_mark():
    y = np.ones(100_000)
    y[54_321] = 100
    chart = LineChart("t", {"norm": (range(y.size), y)}, mark=(54_321, "here"))
    svg = parsed(chart)
    curve = strokes(svg, COLORS[0])[0]
    assert curve[curve[:, 1].argmin(), 0] == pytest.approx(strokes(svg, ALARM)[0][0, 0], abs=0.01)
    assert "100,000 points" in draw(chart).remarks[0]


def test_zero_and_inf_have_places_on_a_log_axis():
    values = np.array([0, 1e-30, 1, math.inf])
    scale = Scale(values, log=True)
    assert (np.diff(scale.place(values)) > 0).all()
    assert scale.ticks()[1][0] == "0"


def test_a_log_axis_says_so_unless_it_fell_back_to_a_linear_one():
    for chart in (
        LineChart("t", {"a": ([0, 1], [1, 2])}, y_label="norm", log_y=True),
        BarChart("t", ["a"], [1], x_label="norm", log_x=True),
        Heatmap("t", ["a"], ["0"], [[1]], value_label="norm", log=True),
    ):
        assert "norm (log scale)" in texts(parsed(chart))
    assert "norm" in texts(parsed(BarChart("t", ["a"], [0], x_label="norm", log_x=True)))
