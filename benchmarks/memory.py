"""Resident memory of the probed process over a long run of a tiny model. It should stay flat."""

import argparse
import sys

from _harness import WORKLOADS, print_table, probe_command, run_workload

ROWS = {
    "bare": [sys.executable],
    "guard": probe_command("task=guard"),
    "overflow_check mix": probe_command("task=overflow_check", "level=mix"),
    "tensor_check mix": probe_command("task=tensor_check", "level=mix"),
    "train_check": probe_command("task=train_check"),
    "checkup": probe_command("task=checkup"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="10 or more")
    steps = max(parser.parse_args().steps, 10)

    rows = []
    for name, command in ROWS.items():
        resident = run_workload([*command, WORKLOADS / "many_steps.py", steps])
        sizes = [size / 1e6 for size in resident.values()]
        rows.append(
            [name, *(f"{size:.1f} MB" for size in sizes), f"{sizes[-1] - sizes[0]:+.1f} MB"]
        )
    print_table(["run", *(f"after {int(step):,} steps" for step in resident), "growth"], rows)


if __name__ == "__main__":
    main()
