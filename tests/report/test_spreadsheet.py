import csv
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from probe_runner.plugin import write_csv


def rows():
    with open("out.csv", newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_formulas_stay_text(dtype):
    formulas = ["=cmd()", "+A1", "-2+3", "@SUM(A1)", "\tx", "\rx", "  =1", "＝1"]
    write_csv("out.csv", pd.DataFrame({"=name": pd.Series(formulas, dtype=dtype)}))
    assert rows() == [["'" + text] for text in ["=name", *formulas]]


def test_numbers_and_plain_text_come_back_as_they_were():
    frame = pd.DataFrame(
        {
            "text": ['a,"b"\nc', "层.一", "x=1"],
            "int": [-1, 0, 2**62 + 1],
            "float": [-1 / 3, -np.inf, np.nan],
            "bool": [True, False, True],
        }
    )
    write_csv("out.csv", frame)
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), frame)


def test_mixed_columns_shapes_and_names_that_are_not_utf8():
    columns = {"mixed": [-2.5, "=x", None], "shape": [[2, 3], [], None], "file": ["\udc80"] * 3}
    write_csv("out.csv", pd.DataFrame(columns, dtype=object))
    assert [row[:2] for row in rows()[1:]] == [["-2.5", "[2, 3]"], ["'=x", "[]"], ["", ""]]
    assert rows()[1][2] == r"\udc80"


def test_several_frames_share_one_header():
    frames = [{"a": [], "b": []}, {"a": [1], "b": [None]}, {"b": ["x"], "a": [2]}]
    write_csv("out.csv", map(pd.DataFrame, frames))
    assert rows() == [["a", "b"], ["1", ""], ["2", "x"]]


def test_a_failure_leaves_the_old_file_whole():
    write_csv("out.csv", pd.DataFrame({"a": [1]}))
    with pytest.raises(KeyError):
        write_csv("out.csv", [pd.DataFrame({"a": [2]}), pd.DataFrame({"b": [3]})])
    assert rows() == [["a"], ["1"]]
    assert os.listdir() == ["out.csv"]


def test_importing_the_plugin_api_or_the_page_loads_no_heavy_library():
    code = "import sys, probe_runner.plugin, probe_runner.report.page; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pandas", "pyarrow", "torch"} & set(loaded)
