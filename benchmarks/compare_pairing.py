"""The time that compare takes to pair parameters by their values, as their number grows.

Every name differs, every matrix is transposed, and one layer in two is split in three.
"""

import time

import torch

from probe_compare.inputs.outcomes import Outcome
from probe_compare.inputs.values import Value
from probe_compare.outcome.pairing import Pairing

LAYERS = (250, 1000, 4000, 16000)


def add(side: Outcome, module: str, name: str, x: torch.Tensor) -> None:
    statistics = (float(each) for each in (x.min(), x.max(), x.mean(), x.double().norm()))
    place = f"{module}.{name}", module, (None, None)
    side.add("weight", Value(*place, "float32", x.shape, x.numel(), False, *statistics, None, None))


def sides(layers: int) -> tuple[Outcome, Outcome]:
    baseline, candidate = Outcome(0), Outcome(0)
    for layer in range(layers):
        weight = torch.randn(48, 16)
        add(baseline, f"h.{layer}", "weight", weight)
        add(baseline, f"h.{layer}", "bias", torch.zeros(48))
        for number, part in enumerate(weight.chunk(3 if layer % 2 else 1)):
            add(candidate, f"layers.{layer}.{number}", "weight", part.T)
            add(candidate, f"layers.{layer}.{number}", "bias", torch.zeros(len(part)))
    return baseline, candidate


def main() -> None:
    torch.manual_seed(0)
    print("| parameters of the baseline | CPU seconds | microseconds for each | paired |")
    print("|---:|---:|---:|---:|")
    for layers in LAYERS:
        pairing, both = Pairing(str), sides(layers)
        start = time.process_time()
        pairing.extend(*both)
        seconds, count = time.process_time() - start, 2 * layers
        print(f"| {count:,} | {seconds:.2f} | {seconds / count * 1e6:.0f} | {pairing.share:.1%} |")


if __name__ == "__main__":
    main()
