import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from probe_runner import UsageError, summarize
from probe_runner.observing import begin_summary, finish_summaries, unobserved
from probe_runner.tensors import cpu, device, pieces, recent

DTYPES = [
    torch.float32, torch.float64, torch.float16, torch.bfloat16,
    torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e8m0fnu,
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128,
]  # fmt: skip
SPECIALS = [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf]
VIEWS = [
    lambda x: x,
    lambda x: x.transpose(0, 2),
    lambda x: x.transpose(0, 1),
    lambda x: x[:, 1:, ::2],
    lambda x: x[:, :1].expand(-1, 3, -1),
    lambda x: x[1:, :, 1:],
]

both_paths = pytest.mark.parametrize("path", [True, False], ids=["fused", "torch"])


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def sketch(summary):
    return np.frombuffer(summary.sketch, np.float32).astype(float)


def assert_matches_float64(summary, tensor):
    if tensor.is_complex():
        parts = tensor.to(torch.complex128).resolve_conj().flatten().tolist()
        values = [math.nan if z != z else math.hypot(z.real, z.imag) for z in parts]
    else:
        values = tensor.double().flatten().tolist()
    finite = [value for value in values if math.isfinite(value)]
    assert (summary.shape, summary.numel) == (tuple(tensor.shape), len(values))
    assert f"torch.{summary.dtype}" == str(tensor.dtype)
    assert summary.num_nan == sum(map(math.isnan, values))
    assert summary.num_inf == sum(map(math.isinf, values))
    assert (summary.num_neg_inf, summary.num_zero) == (values.count(-math.inf), values.count(0))
    if not finite:
        assert summary.min is summary.max is summary.mean is summary.norm is None
        return
    expected = min(finite), max(finite), math.hypot(*finite)
    assert (summary.min, summary.max, summary.norm) == pytest.approx(expected, rel=1e-12, abs=0)
    mean = math.fsum(value / len(finite) for value in finite)
    assert summary.mean == pytest.approx(mean, abs=1e-12 * max(map(abs, finite)))


@st.composite
def tensors(draw, dtype):
    shape = draw(st.tuples(st.integers(1, 5), st.integers(1, 9), st.sampled_from([0, 1, 7, 150])))
    values = randn(*shape, 2, seed=draw(st.integers(0, 99))) + draw(st.sampled_from([0, 9, -9]))
    if dtype.is_floating_point or dtype.is_complex:
        values *= torch.finfo(dtype).max ** draw(st.sampled_from([0, 0.97, -0.97]))
        for special in draw(st.lists(st.sampled_from(SPECIALS), max_size=3)):
            values.view(-1)[draw(st.integers(0, 50)) :: draw(st.sampled_from([1, 3, 5000]))] = (
                special
            )
    else:
        values = (values * draw(st.sampled_from([1, 1e3, 1e15]))).long()
    values = torch.view_as_complex(values) if dtype.is_complex else values[..., 0].contiguous()
    return draw(st.sampled_from(VIEWS))(values.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_both_paths_match_a_float64_reference_and_each_other(dtype, data):
    tensor = data.draw(tensors(dtype))
    quick, slow = summarize(tensor), summarize(tensor, fused=False)
    assert_matches_float64(quick, tensor)
    assert_matches_float64(slow, tensor)
    assert quick.hash == slow.hash
    np.testing.assert_allclose(sketch(quick), sketch(slow), atol=1e-6)


def test_the_kernel_is_really_used():
    assert cpu.summarize_fused(torch.ones(3)).norm == math.sqrt(3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_a_tensor_of_many_pieces_is_the_same_as_one_of_a_single_piece(dtype, monkeypatch):
    tensor = (randn(3, 70, 300) * torch.logspace(-9, 9, 3)[:, None, None]).to(dtype).transpose(1, 2)
    tensor[1, 5, 7] = math.inf
    whole = summarize(tensor)
    monkeypatch.setattr(pieces, "CPU_PIECE", 5000)
    with unobserved():
        pending = device.DeviceReader().begin(tensor)
    first, pieced, again = finish_summaries([begin_summary(torch.ones(2)), pending, pending])
    assert len(pending.rows) > 10 and first.numel == 2 and pieced == again
    assert_matches_float64(pieced, tensor)
    assert pieced.hash == whole.hash
    np.testing.assert_allclose(sketch(pieced), sketch(whole), atol=1e-6)


def test_a_tensor_may_have_more_than_2_to_the_31_values():
    summary = summarize(torch.zeros(1).expand(2**31 + 5))
    assert summary.num_zero == summary.numel == 2**31 + 5


def test_the_torch_path_never_waits_for_a_device():
    # A meta tensor has no values, so any read by the host, or branch on one, would raise.
    for dtype in (torch.float16, torch.float64, torch.int64, torch.complex64):
        with unobserved():
            tensor = torch.empty(3000, 2, dtype=dtype, device="meta").T
            ((rows, _),) = device.DeviceReader().begin(tensor).rows
            assert rows.computed().is_meta and rows.computed().shape == (1, 75)


@both_paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_the_hash_follows_values_and_positions_but_not_strides(dtype, path):
    base = torch.ones(40, 64, dtype=dtype)
    base[0, 0] = 2
    variants = [base]
    for i, j in [(1, 2), (1, 1185), (1184, 2368), (64, 128), (2558, 2559)]:
        flipped, swapped = base.clone(), base.clone()
        flipped.view(-1)[[i, j]] *= -1
        swapped.view(-1)[[0, j]] = swapped.view(-1)[[j, 0]]
        variants += [flipped, swapped]
    variants += [-base, base * 0, base * -0.0, base[:39] * 0]
    assert len({summarize(each, path).hash for each in variants}) == len(variants)
    assert summarize(base.T.contiguous().T, path).hash == summarize(base, path).hash


def test_stored_hashes_stay_comparable():
    assert summarize(torch.arange(5000.0)).hash == "5de4bbf2097195d8"
    assert summarize(torch.arange(-5, 5000)).hash == "8ae781627ffe583f"
    assert sketch(summarize(torch.arange(5000.0)))[:2] == pytest.approx(
        [0.15429, -0.20559], abs=1e-5
    )


ERRORS = {
    "rounding": lambda x: x.bfloat16().float(),
    "permutation": lambda x: x.roll(1, 0),
    "offset": lambda x: x + 0.01,
    "one row": lambda x: x.index_fill(0, torch.tensor([3]), 0),
    "one column": lambda x: x + (torch.arange(x.shape[1]) == 5),
}


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("shape", [(16, 64), (300, 256), (128, 1024), (20_000, 64)])
def test_sketches_estimate_the_distance(error, shape):
    x = randn(*shape).float()
    y = ERRORS[error](x)
    a, b = summarize(x), summarize(y)
    estimate = np.linalg.norm(sketch(a) * a.norm - sketch(b) * b.norm)
    assert 0.6 < estimate / (x - y).norm().item() < 1.4


@both_paths
def test_a_write_that_torch_does_not_count_gives_a_new_summary(path):
    tensor = randn(5000).float()
    before = summarize(tensor, path)
    tensor.data[4999] = math.nan
    assert (before.num_nan, summarize(tensor, path).num_nan) == (0, 1)


@both_paths
def test_repeated_values_keep_their_own_shape_and_memory_is_bounded(path, monkeypatch):
    monkeypatch.setattr(recent, "CAPACITY", 4)
    recent._entries.clear()
    for number in range(10):
        tensor = torch.full((6,), float(number))
        assert summarize(tensor, path).shape == (6,)
        assert summarize(tensor.view(2, 3), path).shape == (2, 3)
    assert len(recent._entries) <= 4


@both_paths
def test_lazy_views_and_scalars(path):
    z = torch.complex(randn(9), randn(9, seed=1))
    assert summarize(z.conj(), path) == summarize(z.conj().resolve_conj(), path)
    assert summarize(z.conj(), path).hash != summarize(z, path).hash
    assert summarize(z.conj().imag, path).max == (-z.imag).max()
    assert summarize(torch.tensor(2.5, requires_grad=True), path).mean == 2.5
    assert summarize(torch.full((9,), 1e308, dtype=torch.float64), path).norm == sys.float_info.max


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_tensor_counts_as_its_dense_equal():
    dense = randn(60, 50).float().relu()
    repeated = torch.sparse_coo_tensor([[1, 4, 1]], torch.ones(3, 2), (5, 2))
    empty = torch.zeros(3, 3).to_sparse()
    for sparse in (dense.to_sparse(), dense.to_sparse_csr(), repeated, empty):
        ours, theirs = summarize(sparse), summarize(sparse.to_dense())
        assert_matches_float64(ours, sparse.to_dense())
        assert ours.hash == theirs.hash
        np.testing.assert_allclose(sketch(ours), sketch(theirs), atol=1e-6)
    assert not repeated.is_coalesced()


@both_paths
def test_reading_leaves_the_tensor_and_the_random_state_alone(path):
    tensor, state = torch.nn.Parameter(randn(77).float()), torch.get_rng_state()
    with torch.device("meta"), np.errstate(all="raise"):
        assert summarize(tensor, path).numel == 77
    assert tensor.untyped_storage().resizable() and tensor._version == 0
    assert torch.equal(state, torch.get_rng_state())


def test_the_line_is_loud_only_about_what_is_wrong():
    assert str(summarize(torch.tensor([3.0, 4]))) == "float32[2] min=3 max=4 mean=3.5 norm=5"
    assert str(summarize(torch.tensor([math.nan, -math.inf]))) == "float32[2] NaN=1! -Inf=1!"
    assert str(summarize(torch.zeros(2, 3).half())) == "float16[2, 3] all zeros"
    assert str(summarize(torch.zeros(0))) == "float32[0] empty"


@pytest.mark.parametrize("value", [torch.ones(2, device="meta"), [1.0]])
def test_what_cannot_be_read_is_refused(value):
    with pytest.raises(UsageError):
        summarize(value)


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_numba_is_loaded_only_on_demand_and_disturbs_nothing():
    cpu.load_kernels()
    run_python("""if True:
        import logging, random, sys, threading, warnings
        import probe_runner
        assert "torch" not in sys.modules
        import numpy, torch
        probe_runner.summarize(torch.ones(2), fused=False)
        assert "numba" not in sys.modules
        logging.basicConfig(level=logging.DEBUG)
        def state():
            threads = threading.active_count(), torch.get_num_threads()
            return random.getstate(), str(numpy.random.get_state()), warnings.filters[:], threads
        before = state()
        probe_runner.summarize(torch.ones(3))
        assert state() == before
        from probe_runner.tensors.cpu_kernel import compile_kernels
        assert compile_kernels(cache=True)[0].stats.cache_hits
    """)


def test_a_broken_numba_falls_back_to_torch(tmp_path):
    (tmp_path / "numba.py").write_text("raise OSError('libLLVM is missing')")
    code = "import probe_runner, torch; assert probe_runner.summarize(torch.ones(4)).norm == 2"
    run_python(code, PYTHONPATH=str(tmp_path))
