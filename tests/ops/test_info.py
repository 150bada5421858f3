import pytest
import torch

from probe_runner.ops import table
from probe_runner.ops.info import OpInfo, op_info
from probe_runner.ops.schemas import function_info, kernel_info, written_arguments

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("op", "name", "in_place"),
    [
        ("add", "add", False),
        ("add_", "add", True),
        ("__iadd__", "add", True),
        ("__radd__", "add", False),
        ("_foreach_add_", "add", True),
        ("__rsub__", "rsub", False),
        ("__itruediv__", "div", True),
        ("__invert__", "invert", False),
        ("__setitem__", "setitem", True),
        ("native_batch_norm", "batch_norm", False),
        ("nll_loss_forward", "nll_loss", False),
    ],
)
def test_an_op_has_one_spelling(op, name, in_place):
    info = op_info(op, "Tensor")
    assert (info.name, info.in_place) == (name, in_place)


@pytest.mark.parametrize(
    ("op", "role"),
    [
        ("expand", "view"),
        ("reshape", "copy"),
        ("cat", "move"),
        ("normal_", "fill"),
        ("normal", "compute"),
        ("zeros_like", "factory"),
        ("empty_like", "allocate"),
        ("no_such_op", "compute"),
    ],
)
def test_roles(op, role):
    assert op_info(op, "Torch").role == role


def test_a_trait_does_not_spread_to_similar_names():
    exponential = [
        op for op in ("exp", "expand", "expand_as") if op_info(op, "Torch").exponentiates
    ]
    assert exponential == ["exp"]
    assert not op_info("quantile", "Torch").rounds
    assert op_info("fake_quantize_per_tensor_affine", "Torch").rounds
    assert not op_info("detach", "Tensor").solves
    assert not op_info("native_layer_norm_backward", "Aten").side_results


@pytest.mark.parametrize("family", ["Module", "Autograd"])
@pytest.mark.parametrize("name", ["QuantLinear", "Experts", "NewGELUActivation", "round", "view"])
def test_a_class_name_is_never_looked_up(name, family):
    assert op_info(name, family) == OpInfo(name)


def test_every_trait_of_the_table_is_a_field():
    assert set(table.TRAITS) <= set(vars(OpInfo("")))


def test_a_kernels_schema_and_tags_come_first():
    assert kernel_info(aten._reshape_alias.default).role == "view"  # It is in no table.
    assert kernel_info(aten.to.dtype).role == "copy"  # Its schema calls it a view.
    assert kernel_info(aten.lift_fresh.default).role == "import"
    assert kernel_info(aten.erfinv.default).pointwise
    assert not kernel_info(aten.mm.default).pointwise
    assert function_info("__imul__", "Tensor").pointwise
    written = [name for _, name in written_arguments(aten.native_batch_norm.default)]
    assert written == ["running_mean", "running_var"]


def test_a_custom_kernel_is_not_taken_for_its_namesake():
    @torch.library.custom_op("namesakes::round", mutates_args=("x",))
    def namesake(x: torch.Tensor) -> None:
        x.add_(1)

    assert kernel_info(torch.ops.namesakes.round.default) == OpInfo("round", in_place=True)
