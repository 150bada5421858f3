"""Time and peak memory of analysing a run of 64 and of 640 ranks, reports and CSV included.

Each run is generated from a real one on two ranks: the last rank is a copy of rank 1, and all
others of rank 0. Ten times the ranks must cost no more than ten times the time and memory.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from _harness import WORKLOADS, print_table, probe_command

from probe_runner import load_run

CASES = {
    "grad_probe, DDP, last rank at fault": ("task=grad_probe", ["--tamper"]),
    "grad_probe, FSDP2": ("task=grad_probe", ["--fsdp"]),
    "tensor_check": ("task=tensor_check", ["--steps", "3"]),
    "overflow_check": ("task=overflow_check", ["--steps", "3"]),
    "free_benchmark": ("task=free_benchmark", ["--steps", "3"]),
}

# In a process of its own, so that the peak is this analysis's alone.
CONCLUDE = """
import sys
from pathlib import Path
from probe_runner.job import planning, verdict
verdict.conclude(Path(sys.argv[1]), verdict.Ending())
"""


def record(folder: Path, task: str, flags: list[str]) -> Path:
    keys = [task, "nproc=2", "fail_on=never"]
    command = [*probe_command(*keys), WORKLOADS / "rank_steps.py", *flags]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return next(folder.glob("outputs/*/v001"))


def generate(source: Path, target: Path, ranks: int) -> None:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("rank*", "report.*"))
    for rank in range(ranks):
        copy = shutil.copytree(source / f"rank{int(rank == ranks - 1)}", target / f"rank{rank}")
        state = json.loads((copy / "state.json").read_text())
        (copy / "state.json").write_text(json.dumps(state | {"rank": rank, "world_size": ranks}))


def measure(folder: Path) -> tuple[float, float, float]:
    """MiB of data, CPU seconds and peak MiB."""
    data = sum(file.stat().st_size for file in folder.glob("rank*/*"))
    process = subprocess.Popen([sys.executable, "-c", CONCLUDE, folder])
    _, status, usage = os.wait4(process.pid, 0)
    if status or load_run(folder).status == "failed":
        sys.exit(f"The analysis failed: {load_run(folder).report.get('error')}")
    return data / 2**20, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**10


def verdict(folder: Path) -> str:
    run = load_run(folder)
    if run.status == "clean":
        return "clean"
    return f"{run.findings[0].kind} on rank {run.findings[0].rank}"


def rows_of(case: str, sizes: list[int], scratch: Path) -> list[list[object]]:
    source, rows, first = record(scratch, *CASES[case]), [], None
    for ranks in sizes:
        folder = scratch / f"generated{ranks}" / "v001"
        generate(source, folder, ranks)
        figures = measure(folder)
        first = first or figures
        cells = [
            f"{now:,.1f} ({now / then:.1f}x)" for now, then in zip(figures, first, strict=True)
        ]
        rows.append([case, ranks, *cells, verdict(folder)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 640])
    parser.add_argument("--only", default="", help="the cases whose name holds this text")
    args = parser.parse_args()
    rows = []
    for case in (case for case in CASES if args.only in case):
        with tempfile.TemporaryDirectory() as scratch:
            rows += rows_of(case, args.ranks, Path(scratch))
    print_table(["run", "ranks", "data, MiB", "CPU seconds", "peak MiB", "verdict"], rows)


if __name__ == "__main__":
    main()
