"""What each task adds to one call of torch, and so the worst slowdown that a script can see.

The loops work on four values, so that no arithmetic hides the cost. Bare and probed runs take turns
in this process, and are timed in CPU time. The `empty modes` row is the part that torch itself
charges for showing each call and kernel to Python.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from _harness import print_table
from torch.overrides import TorchFunctionMode

import probe_runner
from probe_runner.capture.modes import DispatchMode

ITERATIONS = 100
CALLS = 3 * ITERATIONS
WARM_UP, TIMED = 2, 5
TASKS = [
    ("guard", "L1"),
    ("overflow_check", "L1"),
    ("tensor_check", "L1"),
    ("tensor_check", "L2"),
    ("free_benchmark", "L1"),
    ("train_check", "L1"),
    ("grad_probe", "L1"),
]


class Loop(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = torch.nn.Parameter(torch.full((4,), 0.5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gain = self.gain
        for _ in range(ITERATIONS):
            x = (x * gain + x).tanh()
        return x


def inference() -> Callable[[], object]:
    return partial(torch.no_grad()(Loop()), torch.ones(4))


def training() -> Callable[[], object]:
    model, x = Loop(), torch.ones(4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    return step


class EmptyFunctionMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class EmptyDispatchMode(DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def empty_modes() -> Iterator[None]:
    with EmptyFunctionMode(), EmptyDispatchMode():
        yield


@contextlib.contextmanager
def probed(task: str, level: str) -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        probe_runner.probe(task, level=level, output_dir=folder),
    ):
        yield


def microseconds_per_call(workload: Callable, context: Callable) -> float:
    seconds = []
    with context():
        step = workload()
        for _ in range(WARM_UP + TIMED):
            start = time.process_time()
            step()
            seconds.append(time.process_time() - start)
    return 1e6 * statistics.median(seconds[WARM_UP:]) / CALLS


def cells(workload: Callable, context: Callable, rounds: int) -> list[str]:
    contexts = (contextlib.nullcontext, context)
    pairs = [[microseconds_per_call(workload, each) for each in contexts] for _ in range(rounds)]
    bare, watched = map(min, zip(*pairs, strict=True))  # The least disturbed turn of each.
    return [f"{watched:.1f} us", f"{watched / bare:.3g}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="turns of each row")
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    rows = {"bare": contextlib.nullcontext, "empty modes": empty_modes}
    rows |= {f"{task} {level}": partial(probed, task, level) for task, level in TASKS}
    print_table(
        ["run", "inference, per call", "ratio", "training, per call", "ratio"],
        (
            [name, *cells(inference, context, rounds), *cells(training, context, rounds)]
            for name, context in rows.items()
        ),
    )


if __name__ == "__main__":
    main()
