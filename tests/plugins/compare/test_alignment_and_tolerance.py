"""The pairing of calls and the error that is allowed, on steps that are written out here."""

import itertools

import numpy as np
import pytest

from probe_compare.inputs.records import COUNTS, FLAGS, STATISTICS, TEXTS, joined, with_calls
from probe_compare.options import Options
from probe_compare.tensors import align
from probe_compare.tensors.attribute import attribute
from probe_compare.tensors.measure import MASK, measure
from probe_compare.tensors.tolerance import Allowance, Context, allow_tf32

X = np.linspace(-20, 20, 600).reshape(20, 30)


def call(name, inputs=(X,), output=X + 1, weight=None, module="block", dtype="float32"):
    """The tensors of one call. A module's name ends in `.forward.0`, an op's in `.0.forward`."""
    family, op = name.split(".")[:2]
    slots = {f"input.{position}": each for position, each in enumerate(inputs)}
    slots |= {} if weight is None else {"parameter.weight": weight}
    shared = {
        "name": name, "op": op, "module": module, "dtype": dtype,
        "kind": "module" if family == "Module" else "api",
        "phase": "backward" if "backward" in name else "forward",
    }  # fmt: skip
    return [shared | tensor(*each) for each in (slots | {"output.0": output}).items()]


def tensor(slot, values):
    return {
        "slot": slot, "shape": values.shape, "numel": values.size, "hash": values.tobytes(),
        "min": values.min(), "max": values.max(), "mean": values.mean(),
        "norm": np.linalg.norm(values), "parameter": slot.startswith("parameter"),
    }  # fmt: skip


def step(calls):
    rows = [row | {"seq": seq} for seq, tensors in enumerate(calls) for row in tensors]
    kinds = [((*TEXTS, "shape"), object, None), (COUNTS, int, 0), (STATISTICS, float, 0)]
    columns = {
        key: np.fromiter((row.get(key, blank) for row in rows), dtype)
        for keys, dtype, blank in [*kinds, (FLAGS, bool, False)]
        for key in keys
    }
    return with_calls(joined([columns]), {"module", "api"}, str)


def aligned(baseline, candidate):
    return align.align(step(baseline), step(candidate), align.by_module)


def ops(*names):
    """A chain of calls, each of which reads the result of the one before."""
    return [call(f"Tensor.{op}.{i}.forward", [X + i], X + i + 1) for i, op in enumerate(names)]


def pairs(alignment):
    return [tuple(side and side.op for side in (m.a, m.b)) for m in alignment.matches]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("add", "__iadd__"), ("mul_", "__rmul__"), ("bmm", "matmul"), ("view", "reshape")],
)
def test_two_spellings_of_an_op_are_a_pair(ours, theirs):
    (match,) = aligned(ops(ours), ops(theirs)).matches
    assert match.paired and not match.rewritten


def test_an_extra_op_shifts_no_other_pair():
    alignment = aligned(ops("sin", "mul", "exp"), ops("sin", "neg", "mul", "exp"))
    assert pairs(alignment) == [("sin", "sin"), (None, "neg"), ("mul", "mul"), ("exp", "exp")]
    assert all(match.rewritten for match in alignment.matches)


@pytest.mark.parametrize(("extra", "rewritten"), [("to", False), ("t", True)])
def test_an_extra_cast_is_no_rewrite_but_a_view_that_moves_values_is(extra, rewritten):
    alignment = aligned(ops("sin", "exp"), ops("sin", extra, "exp"))
    assert [match.rewritten for match in alignment.matches if match.paired] == [rewritten] * 2


def test_calls_are_paired_only_within_their_module():
    ours, theirs = ([call("Torch.sin.0.forward", module=path)] for path in "ab")
    assert pairs(aligned(ours, theirs)) == [("sin", None), (None, "sin")]


def test_modules_are_paired_whatever_their_classes():
    (match,) = aligned([call("Module.A.forward.0")], [call("Module.B.forward.0")]).matches
    assert match.paired and not match.rewritten


def test_a_backward_follows_its_forward_in_any_order():
    forwards = [call(f"Torch.sin.{i}.forward") for i in range(2)]
    backwards = [call(f"Torch.sin.{i}.backward") for i in range(2)]
    matches = aligned(forwards + backwards, forwards + backwards[::-1]).matches
    assert all(match.a.name == match.b.name for match in matches)
    assert [match.forward for match in matches[2:]] == [matches[1], matches[0]]


def test_a_sequence_longer_than_a_window_is_paired_to_its_end():
    names = list(itertools.islice(itertools.cycle(["sin", "mul", "exp"]), 2 * align.WINDOW))
    alignment = aligned(ops(*names), ops(*names[:500], "neg", *names[500:]))
    assert [pair for pair in pairs(alignment) if None in pair] == [(None, "neg")]


def is_allowed(name, error, inherited=0.0, output=X + 1, options=None, gpu=None, **settings):
    """Whether a call's result may be `error` larger in the candidate."""
    sides = ([call(name, output=each, **settings)] for each in (output, output * (1 + error)))
    measures = measure(aligned(*sides), None)
    if gpu:
        allow_tf32(measures, gpu)
    (match,) = measures.alignment.matches
    allowance = Allowance(measures, options or Options())
    context = Context(match, inherited, 0.0, match.inputs, opaque=match.call.custom)
    row = match.outputs.start
    return measures.error[row] <= allowance.plain(row, context) or allowance.amplified(row, context)


@pytest.mark.parametrize(
    ("dtype", "floor"), [("float32", 3e-5), ("float16", 3e-3), ("bfloat16", 2.4e-2)]
)
def test_the_floor_follows_the_dtype(dtype, floor):
    assert is_allowed("Torch.mul.0.forward", floor * 0.9, dtype=dtype)
    assert not is_allowed("Torch.mul.0.forward", floor * 1.1, dtype=dtype)


def test_inherited_error_and_the_option_raise_the_limit():
    assert is_allowed("Torch.mul.0.forward", 1e-3, inherited=1e-4)
    assert is_allowed("Torch.mul.0.forward", 1e-3, options=Options(tolerance=2e-3))
    assert not is_allowed("Torch.mul.0.forward", 1e-6, options=Options(exact=True))


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("Torch.exp.0.forward", True),
        ("Tensor.expand.0.forward", False),
        ("Tensor.expand_as.0.forward", False),
        ("Module.Experts.forward.0", False),
        ("Autograd.exp.0.forward", False),
    ],
)
def test_only_an_exponential_magnifies_by_the_size_of_its_input(name, allowed):
    assert is_allowed(name, 0.02, inherited=1e-4) == allowed


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("Torch.floor.0.forward", True),
        ("Torch.fake_quantize_per_tensor_affine.0.forward", True),
        ("Torch.quantile.0.forward", False),
        ("Module.QuantLinear.forward.0", False),
    ],
)
def test_only_a_step_function_may_jump(name, allowed):
    assert is_allowed(name, 0.5, inherited=1e-3) == allowed


def test_a_module_is_known_by_its_tensors():
    name, unit = "Module.Thing.forward.0", X / X.std()
    assert is_allowed(name, 0.02, inherited=1e-4, output=np.tanh(X) / 2)
    assert is_allowed(name, 0.008, inherited=1e-4, output=unit, weight=np.ones(30))
    assert not is_allowed(name, 0.008, inherited=1e-4, output=unit, weight=np.ones((30, 30)))


@pytest.mark.parametrize(
    ("axes", "precision", "allowed"),
    [(4, "highest", True), (2, "highest", False), (2, "high", True), (1, "high", False)],
)
def test_tf32_is_allowed_for_convolutions_and_matrix_products(axes, precision, allowed):
    weight = np.ones([3] * axes)
    assert is_allowed("Module.Thing.forward.0", 1e-3, gpu=precision, weight=weight) == allowed


@pytest.mark.parametrize(
    ("name", "reads_values"),
    [("Module.NewGELUActivation.forward.0", True), ("Tensor.new_zeros.0.forward", False)],
)
def test_a_wrong_input_counts_unless_only_its_shape_is_read(name, reads_values):
    sides = ([call(name, inputs=[each])] for each in (X, 2 * X))
    attribution = attribute(measure(aligned(*sides), None), Options(), drift=0.0)
    assert bool(attribution.causes or attribution.cleared) == reads_values


@pytest.mark.parametrize(
    ("ours", "theirs", "is_mask"),
    [
        (np.where(X > 0, -1e4, X), np.where(X > 0, -3e38, X), True),
        (np.where(X > 0, -2e4, 0), np.where(X > 0, -65504, 0), True),
        (np.array(-1e4), np.array(-1e9), True),
        (np.array(-7000.0), np.array(-9000.0), False),
        (X * 300 - 6000, X * 400 - 8000, False),
    ],
)
def test_masks_agree_whatever_their_constant_but_low_values_do_not(ours, theirs, is_mask):
    sides = ([call("Torch.mul.0.forward", output=each)] for each in (ours, theirs))
    measures = measure(aligned(*sides), None)
    assert (measures.basis[-1] == MASK, measures.error[-1] == 0) == (is_mask, is_mask)
