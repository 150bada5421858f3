"""Tests that need an accelerator. By default they get the stand-in of `stand_in/`.

    pytest tests/gpu/test_x.py    on the stand-in, which is compiled the first time
    make test-gpu                 on this machine's CUDA or MPS device

A process cannot get rid of the stand-in, so the main suite runs this folder in one child process
(tests/test_on_device.py). Do not name other test folders in the same pytest command.

To add tests, write `test_<task>.py` here and use `support.probed` as anywhere else, with:

    device          the device to put tensors on. A test that uses only this runs on a real one too
    stand_in        the stand-in's counters and switches. A test that uses it skips on a real one
                        with stand_in.counting() as counts: ...   # then counts.waits, .launches
                        with stand_in.switched(capturing=True): ...   # or no_float64, or failed
                        stand_in.failed = 1   # the next wait raises, and after it every call
    stand_in_kernel `stand_in_kernel("binary_cross_entropy", function)` imitates a CUDA kernel
    gpu.helpers     `write_unseen` and `read_unseen` use a raw address as a Triton kernel does, and
                    `transformer_step` and `step_cost` give the step that budgets are counted on

Processes that a test starts have the device too.
"""

import os

import pytest
import torch

from gpu import stand_in as stand_in_device

ON_REAL_DEVICE = os.environ.get("TEST_DEVICE") == "real"
if not ON_REAL_DEVICE:
    # Triton reads this when it is imported, which torch does as soon as an optimizer is made.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def device():
    """The last device, so that code which assumes the current one is found out."""
    if ON_REAL_DEVICE:
        if not torch.accelerator.is_available():
            pytest.exit("This torch finds no accelerator. `make test` uses a stand-in.", 2)
        kind = torch.accelerator.current_accelerator().type
        yield torch.device(kind, torch.accelerator.device_count() - 1)
        return
    if stand_in_device.COMPILER is None:
        pytest.skip(stand_in_device.NO_COMPILER)
    stand_in_device.install()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", stand_in_device.PYTHONPATH, prepend=os.pathsep)
        yield torch.device(stand_in_device.NAME, stand_in_device.DEVICES - 1)


@pytest.fixture
def stand_in():
    if ON_REAL_DEVICE:
        pytest.skip("Only the stand-in has these counters and switches.")
    state = stand_in_device.install()
    with state.switched(no_float64=False, capturing=False, failed=False):
        yield state


@pytest.fixture
def stand_in_kernel(stand_in):
    """Gives an aten operator a kernel written in Python, until the test ends."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield lambda name, function: library.impl(name, function, "PrivateUse1")
