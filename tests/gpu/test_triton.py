"""The Triton kernel: on a real GPU if there is one, else under Triton's interpreter."""

import math
import os
import subprocess
import sys

import pytest
import torch

from gpu import stand_in as stand_in_device
from probe_runner import summarize
from probe_runner.tensors import gpu
from probe_runner.tensors.torch_kernel import reduce_piece
from probe_runner.tensors.totals import HASH, merge_rows, to_summary
from support import probed
from support.summaries import assert_same_summary, hard_tensors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux.")

# Triton specializes a kernel for its arguments, so this goes the way of a launch, and stops short.
COMPILE_FOR_CUDA = """if True:
    import torch, triton
    from triton.backends.compiler import GPUTarget
    from probe_runner.tensors.triton_kernel import reduce

    class NoGpu:
        get_current_device = get_current_stream = lambda *_: 0
        get_current_target = lambda _: GPUTarget("cuda", 90, 32)

    def compile_only(kernel, grid):
        def compile(*args, **options):
            print(bool(kernel.run(*args, grid=grid, warmup=True, **options).asm["cubin"]))

        return compile

    triton.runtime.driver.set_active(NoGpu())
    triton.runtime.jit.KernelInterface.__getitem__ = compile_only
    reduce(torch.zeros(()))
    reduce(torch.zeros(16, dtype=torch.bfloat16).expand(2**28, 16))
"""


@pytest.fixture
def kernel(device, monkeypatch):
    """The kernel's module, with the device's summaries going through it."""
    if device.type == stand_in_device.NAME:
        monkeypatch.setattr(gpu, "DEVICE_TYPES", (device.type,))
    elif device.type not in gpu.DEVICE_TYPES:
        pytest.skip("Triton does not compile for this device.")
    from probe_runner.tensors import triton_kernel

    gpu.fused_kernel.cache_clear()
    yield triton_kernel
    gpu.fused_kernel.cache_clear()


@pytest.mark.parametrize("dtype", gpu.DTYPES, ids=str)
def test_summaries_are_the_cpus(device, kernel, dtype):
    # The interpreter's time grows with the number of programs, so it gets only a few values.
    small = device.type == stand_in_device.NAME
    for tensor, same in zip(
        *(hard_tensors(dtype, on, small) for on in (device, "cpu")), strict=True
    ):
        assert_same_summary(summarize(tensor), summarize(same))
    assert gpu.fused_kernel(device).failure is None


def test_programs_walk_over_many_blocks_of_a_strided_tensor(device, kernel, monkeypatch):
    monkeypatch.setattr(kernel, "MAX_WALKERS", 2)
    values = torch.randn(41, 2, 1001, generator=torch.Generator().manual_seed(0))
    values[7, 1, ::3] = math.nan
    row = kernel.reduce(values.to(device).permute(2, 1, 0)).cpu().numpy()
    numel, expected = values.numel(), summarize(values.permute(2, 1, 0))
    ours = to_summary("", "float32", expected.shape, numel, *merge_rows(list(row), numel, False))
    assert_same_summary(ours, expected)


def test_the_kernel_compiles_for_cuda(kernel, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", COMPILE_FOR_CUDA]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 4, done.stderr


def wrong_hash(tensor):
    row = reduce_piece(tensor, 0)
    row[0, HASH] += 1
    return row


def no_compiler(tensor):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("fault", "reason"), [(wrong_hash, "differ from the CPU's"), (no_compiler, "C compiler")]
)
def test_a_kernel_that_fails_gives_way_to_torch_with_a_note(
    device, kernel, monkeypatch, fault, reason
):
    monkeypatch.setattr(kernel, "reduce", fault)
    values = torch.arange(5.0)
    run = probed("tensor_check", lambda: values.to(device).neg())
    assert run.status == "clean" and run.records.hash.iloc[-1] == summarize(-values).hash
    assert [reason in note for note in run.notes if "Triton" in note] == [True]
