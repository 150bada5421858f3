"""How fast a summary reads a tensor, beside the bandwidth that a plain copy reaches."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import torch
from _harness import print_table

from probe_runner.observing import begin_summary

ROUNDS = 5
_NEW_VALUES = itertools.count()


def seconds(work: Callable[[], object], tensor: torch.Tensor) -> float:
    """The median after a warm-up. A device gets several calls at once, so that it never idles."""
    calls, times = 1 if tensor.is_cpu else 8, []
    for _ in range(ROUNDS + 1):
        tensor[0, 0] = next(_NEW_VALUES)  # The CPU would recognise values that it has seen.
        synchronize(tensor)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize(tensor)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def synchronize(tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        torch.accelerator.synchronize(tensor.device)


def measure(tensor: torch.Tensor, layout: str) -> list[str]:
    target, gigabytes = torch.empty_like(tensor), tensor.nbytes / 1e9
    # A copy moves each byte twice.
    bandwidth = 2 * gigabytes / seconds(lambda: target.copy_(tensor), tensor)
    fused = gigabytes / seconds(lambda: begin_summary(tensor), tensor)
    plain = gigabytes / seconds(lambda: begin_summary(tensor, fused=False), tensor)
    speeds = (f"{each:.3g}" for each in (bandwidth, plain, fused))
    return [f"{tensor.dtype}, {layout}", *speeds, f"{fused / bandwidth:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--side", type=int, help="of the matrix: 4096 on a CPU, else 16384")
    args = parser.parse_args()
    side = args.side or (4096 if args.device == "cpu" else 16384)

    torch.set_num_threads(1)
    rows = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        tensor = torch.randn(side, side, device=args.device).to(dtype)
        rows += [measure(tensor, "contiguous"), measure(tensor.T, "transposed")]
    print(f"A matrix of {side} x {side} on {args.device}, in GB/s:\n")
    print_table(["tensor", "copy", "torch's ops", "as tasks read it", "share of the copy's"], rows)


if __name__ == "__main__":
    main()
