"""A stand-in for an accelerator, so that code for devices is tested on a machine without one.

torch treats it as a GPU: it has a backward thread, foreach optimizers, a generator of its own, no
NumPy view, and no mixing with CPU tensors. Freed memory is used again with its old values. A
`non_blocking` copy to the host holds NaN until the host has waited for it. A kernel that reads what
another stream wrote, with no event between the two, is counted as a race. There are two such
devices, each with its own streams and generator, and their tensors do not mix.

It has no timings, collectives or CUDA kernels. A foreach operator counts one launch for each
tensor, and autocast covers only the operators listed below.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import types
from pathlib import Path

NAME = "standin"
DEVICES = 2
SOURCE = Path(__file__).with_name("device.cpp")
# With these on PYTHONPATH, every process that imports torch has the device.
PYTHONPATH = os.pathsep.join(map(str, [SOURCE.with_name("autoload"), SOURCE.parents[2]]))
COMPILER = shutil.which(os.environ.get("CXX", "c++"))
NO_COMPILER = "The stand-in device needs a C++ compiler: install g++, or set CXX."

COUNTERS = ("waits", "launches", "bytes_to_host", "races")
_AUTOCAST_TO_HALF = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv2d")
_AUTOCAST_TO_FLOAT = ("layer_norm", "softmax.int", "log_softmax.int", "mse_loss", "exp", "log")


class State(ctypes.Structure):
    """The device's counters and switches, as device.cpp lays them out."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in (*COUNTERS, "memory", "peak_memory")),
        *((name, ctypes.c_int64) for name in ("no_float64", "capturing", "failed")),
        ("default_generators", ctypes.c_void_p * DEVICES),
    ]

    @contextlib.contextmanager
    def switched(self, **switches):
        """Set `no_float64`, `capturing` or `failed` for the length of a block."""
        before = {name: getattr(self, name) for name in switches}
        try:
            for name, value in switches.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(self, name, value)

    @contextlib.contextmanager
    def counting(self):
        """After the block, the result has its `COUNTERS`, and its `extra_memory` at the peak."""
        counts = types.SimpleNamespace()
        before = {name: getattr(self, name) for name in COUNTERS}
        self.peak_memory = memory = self.memory
        yield counts
        vars(counts).update({name: getattr(self, name) - before[name] for name in COUNTERS})
        counts.extra_memory = self.peak_memory - memory


@functools.cache
def install():
    """Give this process the device, for good, and return its state. Call before any backward."""
    import torch

    torch.utils.rename_privateuse1_backend(NAME)
    state = State.in_dll(ctypes.CDLL(str(_built(torch))), "stand_in_state")
    module = types.ModuleType(f"torch.{NAME}")
    torch._register_device_module(NAME, module)
    torch.utils.generate_methods_for_privateuse1_backend()
    generators = [torch.Generator(f"{NAME}:{index}") for index in range(DEVICES)]
    state.default_generators[:] = [each._cdata for each in generators]

    def generator_of(device=NAME):
        return generators[torch.accelerator._utils._get_device_index(device, optional=True)]

    def is_capturing():
        if state.failed == 2:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        return bool(state.capturing)

    def get_rng_state(device=NAME):
        if is_capturing():
            raise RuntimeError("Cannot read the generator's seed during CUDA graph capture.")
        return generator_of(device).get_state()

    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: DEVICES,
        current_device=torch.accelerator.current_device_index,
        device=lambda index: torch.accelerator.device_index(generator_of(index).device.index),
        get_device_name=lambda device=None: "Stand-in",
        synchronize=torch.accelerator.synchronize,
        current_stream=torch.accelerator.current_stream,
        is_current_stream_capturing=is_capturing,
        manual_seed_all=lambda seed: [each.manual_seed(seed) for each in generators],
        get_rng_state=get_rng_state,
        set_rng_state=lambda new_state, device=NAME: generator_of(device).set_state(new_state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        _autocast=_register_autocast(torch),
    )
    return state


def _built(torch):
    """The compiled library, from the user's cache folder if it is there already."""
    version = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "probe_runner_tests"
    library = cache / f"stand_in_{version}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        root, partial = Path(torch.__file__).parent, library.with_suffix(f".{os.getpid()}")
        command = [COMPILER, "-std=c++20", "-shared", "-fPIC", "-w", SOURCE, "-o", partial]
        command += [f"-I{root / 'include'}", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run(command, check=True)
        partial.replace(library)
    return library


def _register_autocast(torch):
    """The rules hold for as long as the returned objects live."""

    def cast_and_call(name, dtype, *args, **keywords):
        dtype = dtype or torch.get_autocast_dtype(NAME)
        with torch._C._DisableAutocast():
            args = [
                each.to(dtype) if torch.is_tensor(each) and each.is_floating_point() else each
                for each in args
            ]
            return getattr(torch.ops.aten, name.partition(".")[0])(*args, **keywords)

    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_AUTOCAST_TO_HALF, None), (_AUTOCAST_TO_FLOAT, torch.float32)):
        for name in names:
            aten.impl(name, functools.partial(cast_and_call, name, dtype), "AutocastPrivateUse1")
    return others, aten
