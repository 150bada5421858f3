"""The verdict on single cases, in this process: faults are caught, and right operators pass."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from probe_op_check.cases import generate
from probe_op_check.cases.case import Case
from probe_op_check.options import Options
from probe_op_check.suite import Suite, Tensor
from probe_op_check.suites.skip_layer_norm import skip_layer_norm
from probe_op_check.suites.where import where
from probe_op_check.worker import judge
from probe_op_check.worker.inputs import Inputs, describe
from probe_op_check.worker.load import Subject, load_subjects, operators_of
from probe_runner.plugin import UsageError
from support import CASES, ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WRONG = runpy.run_path(str(Path(__file__).with_name("wrong_ops.py")))
ORDINARY = runpy.run_path(str(Path(__file__).with_name("ordinary_ops.py")))["ORDINARY"]


def subject_of(suite, seed=0, **options):
    operators = operators_of(suite, seed)
    cpu = torch.device("cpu")
    return Subject("op", None, suite, *operators, Options(**options), cpu, seed, lambda *_: None)


def cases_of(subject):
    labelled = generate.unsharded_cases(subject.suite, subject.options, subject.seed)
    return {str(case): case for _, case in labelled}.values()


def outcomes(suite, seed=0, **options):
    subject = subject_of(suite, seed, **options)
    return (judge.check(Inputs.make(subject, case)) for case in cases_of(subject))


def first_failure(suite, **options):
    return next((each for each in outcomes(suite, **options) if each.failed), None)


@pytest.mark.parametrize(
    ("name", "kind", "phase"),
    [
        ("gradient", "wrong_gradient", "backward"),
        ("gradient_alone", "wrong_gradient", "backward"),
        ("ignores_upstream", "wrong_gradient", "backward"),
        ("detached", "wrong_gradient", "backward"),
        ("nan_gradient", "wrong_gradient", "backward"),
        ("stride", "wrong_value", "forward"),
        ("stride_alone", "wrong_value", "forward"),
        ("through_half", "wrong_value", "forward"),
        ("slightly_off", "wrong_value", "forward"),
        ("tiny_values", "wrong_value", "forward"),
        ("wrong_at_size_one", "wrong_value", "forward"),
        ("wrong_tail", "wrong_value", "forward"),
        ("tanh_gelu", "wrong_value", "forward"),
        ("second_output", "wrong_value", "forward"),
        ("shape", "wrong_shape", "forward"),
        ("dtype", "wrong_dtype", "forward"),
        ("in_place", "input_modified", "forward"),
        ("in_place_for_inference", "input_modified", "forward"),
        ("in_place_upstream", "input_modified", "backward"),
        ("accepts_anything", "not_rejected", "forward"),
    ],
)
def test_a_wrong_operator_is_caught(name, kind, phase):
    failure = first_failure(WRONG[name])
    assert (failure.kind, failure.phase) == (kind, phase)


@pytest.mark.parametrize("name", ["accumulation", "accumulation_alone"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_sum_in_half_precision_is_caught(name, dtype):
    assert first_failure(WRONG[name], dtypes=[dtype], backward=False).kind == "wrong_value"


@pytest.mark.parametrize("has_reference", [True, False])
@pytest.mark.parametrize(("seed", "name"), list(enumerate(ORDINARY)))
def test_an_ordinary_function_raises_no_alarm(seed, name, has_reference):
    shapes, candidate, reference = ORDINARY[name]
    inputs = {f"x{index}": Tensor(shape) for index, shape in enumerate(shapes)}
    suite = Suite(
        candidate=candidate, reference=reference if has_reference else None, inputs=inputs
    )
    dtypes = Options().dtypes
    if not has_reference:  # One dtype each, to save time. Two of them have no half precision.
        dtypes = ["float32" if name in ("inverse", "fft") else dtypes[seed % 3]]
    found = list(outcomes(suite, seed, dtypes=dtypes))
    assert [each.message for each in found if each.failed] == []
    assert sum(each.status == "pass" for each in found) >= 15


def test_the_right_operator_cases_pass_in_every_dtype():
    ops = runpy.run_path(str(CASES / "operators" / "ops.py"))
    inputs = {"x": Tensor("B D"), "skip": Tensor("B D"), "bias": Tensor("D")}
    norm = Suite(candidate=ops["skip_norm"], reference=ops["skip_norm_reference"], inputs=inputs)
    assert first_failure(norm) is None
    assert first_failure(Suite(candidate=ops["cumprod"], inputs=WRONG["ROWS"])) is None


def test_float64_and_the_tolerance_can_be_chosen():
    assert first_failure(WRONG["slightly_off"], dtypes=["float32"], tolerance=1e4) is None
    assert first_failure(WRONG["dtype"], dtypes=["float64"]).kind == "wrong_dtype"
    shapes, candidate, reference = ORDINARY["layer_norm"]
    inputs = dict(zip("xwb", map(Tensor, shapes), strict=True))
    suite = Suite(candidate=candidate, reference=reference, inputs=inputs)
    assert first_failure(suite, dtypes=["float64"]) is None


def test_a_gradient_that_only_overflows_float16_is_a_kind_apart():
    def norm(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

    found = outcomes(Suite(candidate=norm, inputs={"x": Tensor("B D")}))
    assert {each.kind for each in found if each.failed} == {"half_overflow"}


def test_a_suite_takes_an_autograd_function_itself():
    function = WRONG["with_backward"](lambda x: x * 2, lambda g, x: g * 2).__self__
    suite = Suite(candidate=function, reference=lambda x: x + x, inputs=WRONG["ROWS"])
    assert first_failure(suite, dtypes=["float32"]) is None


def test_a_misspelt_suite_is_told_the_bundled_ones():
    with pytest.raises(UsageError, match="bundled suites are cumprod"):
        load_subjects(Options(suite=["cumprd"]), 0, lambda *_: None)


class Affine(nn.Module):
    """nn.Linear under other names, with other initial weights."""

    def __init__(self, D):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.ones(4, D)), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x @ self.w.T + self.b


class FrozenBias(Affine):
    def forward(self, x):
        return x @ self.w.T + self.b.detach()


def test_modules_share_weights_and_their_gradients_are_checked():
    def suite(candidate):
        inputs = {"x": Tensor("B D")}
        return Suite(candidate=candidate, reference=lambda D: nn.Linear(D, 4), inputs=inputs)

    assert first_failure(suite(Affine)) is None
    assert first_failure(suite(FrozenBias)).details["slot"] == "parameter bias"


def test_indices_stay_below_a_named_dimension():
    inputs = {"logits": Tensor("B C"), "target": Tensor("B", dtype="int64", high="C")}
    subject = subject_of(Suite(candidate=nn.functional.cross_entropy, inputs=inputs))
    made = Inputs.make(subject, Case.parse("float32 B=200 C=3"))
    assert set(made.values["target"].tolist()) == {0, 1, 2}
    assert judge.check(made).status == "pass"


def test_cases_cover_the_edges_in_every_dtype():
    subject = subject_of(where)
    described = [describe(subject, case) for case in cases_of(subject)]
    for dtype in Options().dtypes:
        cases = [each for each in described if each["dtype"] == dtype and "x" in each["inputs"]]
        shapes = [each["shapes"][1] for each in cases]
        assert all(shape in shapes for shape in ([], [0, 5], [3, 0], [1, 5], [3, 5], [3, 5, 7]))
        assert [[3, 5], [1, 5], [3, 5]] in [each["shapes"] for each in cases]
        assert {each["layouts"][1] for each in cases} > {"transposed", "strided", "offset"}


def test_all_sixteen_combinations_of_optional_tensors_run():
    subject = subject_of(skip_layer_norm)
    assert len({tuple(describe(subject, case)["inputs"]) for case in cases_of(subject)}) == 16


def test_a_case_is_made_again_from_its_text_and_seed():
    def values(seed, case):
        return Inputs.make(subject_of(WRONG["gradient"], seed), case).values["x"]

    for case in cases_of(subject_of(where)):
        assert Case.parse(str(case)) == case
    case = Case.parse("float32 B=3 D=5")
    assert torch.equal(values(1, case), values(1, case))
    assert not torch.equal(values(1, case), values(2, case))


def test_a_model_of_token_ids_raises_no_alarm_at_its_kinks():
    def model():
        layers = nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 32), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(32, 50))

    suite = Suite(candidate=model, inputs={"x": Tensor("B T", dtype="int64", high=50)})
    assert first_failure(suite, dtypes=["bfloat16"]) is None


def test_a_saturated_softmax_raises_no_alarm():
    suite = runpy.run_path(str(ROOT / "examples" / "my_suite.py"))["softmax"]
    assert first_failure(suite, dtypes=["bfloat16"]) is None
