import subprocess
import sys

import pytest

from probe_op_check.suite import OMITTED, Suite, Tensor
from probe_runner.job import planning
from probe_runner.plugin import UsageError

NAMED = {"candidate": "torch:exp", "inputs": ["B D"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            (NAMED | {"inputs": [shape]}, "malformed")
            for shape in ("B,D", "B -1", "B (D", "3x", "B 2.5", "... B ...", "B|2", "0*B")
        ),
        (NAMED | {"inputs": ["B " * 9]}, "limit of 8 axes"),
        (NAMED | {"inputs": ["999999 999999"]}, "limit of .* elements"),
        (NAMED | {"candidate": "absent.py:f"}, "no file"),
        (NAMED | {"candidate": "exp"}, "names no function"),
        (NAMED | {"dtypes": ["float61"]}, "Did you mean"),
        (NAMED | {"suite": "where"}, "declares its own inputs"),
        (NAMED | {"min_speedup": 2}, "something to beat"),
        (NAMED | {"sizes": ["B:8"]}, "malformed"),
        (NAMED | {"case": "float32 x.layout:sideways"}, "malformed"),
        (NAMED | {"timeout": 0}, "out of range"),
        ({"candidate": "torch:exp"}, "task.inputs is missing"),
        ({"inputs": ["B"]}, "task.candidate is missing"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        planning.plan("op_check", {}, options)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Tensor("B", low=2, high=1), "empty range"),
        (lambda: Tensor("B", dtype="flaot32"), "Did you mean"),
        (lambda: Suite(candidate=abs, inputs={"x": [1, OMITTED]}), "positional"),
        (lambda: Suite(candidate=abs, inputs={"x": 1}, rejected={"a": {"y": 2}}), "declared"),
    ],
)
def test_bad_declarations_are_refused(declare, message):
    with pytest.raises(UsageError, match=message):
        declare()


def test_the_parent_needs_no_torch():
    code = "import probe_op_check.analyze, sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
