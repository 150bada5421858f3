import gc
import os
import sys

import pytest

# Two test workers share two cores, and small tensors gain nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# test_on_device.py runs this folder in a child process. Naming it on the command line runs it too.
collect_ignore = ["gpu"]
pytest_plugins = ["support.warm"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    """Every test runs in its own folder, so the default `outputs/` lands there."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def earlier_objects_hidden():
    """A probe looks through all objects as it starts. Those of other tests only slow it down."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def torch_settings_restored():
    """A trainer that runs in this process may switch on deterministic algorithms for good."""
    yield
    torch = sys.modules.get("torch")
    if torch is not None and torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


def pytest_unconfigure():
    gc.unfreeze()  # Triton prints a list of leaks if its objects are never collected.
