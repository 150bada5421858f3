"""Time and peak memory of comparing two runs of a million records each, CSV included.

The runs are real recordings of a small decoder at level mix, repeated up to that size: float32
with hand-written attention against bfloat16 autocast with fused attention. So no tensor is
identical, calls lack partners, and no step can be skipped for coming after a divergence.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

import probe_runner

DECODER = Path(__file__).parent.parent / "tests" / "cases" / "divergence" / "decoder.py"
COMMAND = [sys.executable, "-m", "probe_runner"]
TABLES = ("records", "outcomes")
LAYOUTS = {"many steps": False, "one step": True}


def record(folder: Path, *flags: str) -> Path:
    command = [*COMMAND, "task=tensor_check", "level=mix", "fail_on=never", "--", str(DECODER)]
    folder.mkdir()
    subprocess.run([*command, *flags], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return (folder / "outputs" / "tensor_check" / "latest").resolve()


def enlarge(source: Path, target: Path, repeats: int, one_step: bool) -> int:
    """Copy a run with its records repeated, and return their number."""
    shutil.copytree(source, target)
    counts = [repeat_table(source, target, name, repeats, one_step) for name in TABLES]
    return counts[0]


def repeat_table(source: Path, target: Path, name: str, repeats: int, one_step: bool) -> int:
    table = pa.Table.from_batches(probe_runner.load_run(source).batches(name))
    table = table.drop_columns("rank").combine_chunks()
    steps = pc.max(table["step"]).as_py() + 1
    file = target / "rank0" / f"{name}.arrow"
    with pa.ipc.new_stream(str(file), table.schema) as writer:
        for repeat in range(repeats):
            step = pc.multiply(pc.add(table["step"], repeat * steps), int(not one_step))
            copy = table.set_column(table.schema.get_field_index("step"), "step", step)
            if name == "records":
                seq = pc.add(table["seq"], repeat * (pc.max(table["seq"]).as_py() + 1))
                copy = copy.set_column(table.schema.get_field_index("seq"), "seq", seq)
            writer.write_table(copy)
    seal(file, 1 if one_step else repeats * steps)
    return repeats * table.num_rows


def seal(file: Path, steps: int) -> None:
    digest = xxhash.xxh3_64()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    state = json.loads(file.with_name("state.json").read_text())
    state["tables"][file.stem] = {"bytes": file.stat().st_size, "xxh3": digest.hexdigest()}
    file.with_name("state.json").write_text(json.dumps(state | {"steps": steps}))


def measure(folder: Path) -> str:
    """Run the real command, and return the cells for its time, memory and verdict."""
    command = [*COMMAND, "task=compare", "task.baseline=baseline", "task.candidate=candidate"]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    status = probe_runner.load_run(folder / "outputs" / "compare" / "latest").status
    cpu = usage.ru_utime + usage.ru_stime
    return f"{seconds:.1f} | {cpu:.1f} | {usage.ru_maxrss / 2**20:.2f} | {status}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="at least, in each run")
    args = parser.parse_args()
    print("| layout | records in the smaller run | seconds | CPU seconds | peak GiB | status |")
    print("|---|---:|---:|---:|---:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        sources = {
            "baseline": record(Path(scratch, "plain")),
            "candidate": record(Path(scratch, "fused"), "--fused", "--bf16"),
        }
        smallest = min(len(probe_runner.load_run(path).records) for path in sources.values())
        repeats = -(-args.records // smallest)
        for layout, one_step in LAYOUTS.items():
            folder = Path(scratch, layout)
            counts = [
                enlarge(path, folder / side, repeats, one_step) for side, path in sources.items()
            ]
            print(f"| {layout} | {min(counts):,} | {measure(folder)} |", flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
