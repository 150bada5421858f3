"""Runs every benchmark of this folder, and prints their Markdown tables under the hardware's."""

import argparse
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil
import torch
from _harness import FOLDER, print_table

PACKAGES = ("probe-runner", "torch", "numba", "triton", "transformers", "mindstudio-probe")
# These take `--device`. The others measure what only the host does.
ON_A_DEVICE = ["overhead", "summary_speed"]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def device_name(device: str) -> str:
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        sys.exit(f"The device {device} cannot be used here ({reason}). Try cpu.")
    return getattr(torch.get_device_module(device), "get_device_name", str)(device)


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_machine() -> list[tuple[str, str]]:
    return [
        ("processor", f"{processor()}, {os.cpu_count()} logical cores"),
        ("memory", f"{psutil.virtual_memory().total / 2**30:.0f} GiB"),
        ("load at the start", f"{os.getloadavg()[0]:.1f}"),
        ("system", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"),
        *((package, version(package)) for package in PACKAGES),
    ]


def main() -> None:
    scripts = [path.stem for path in sorted(FOLDER.glob("[!_]*.py")) if path.stem != "run_all"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=scripts)
    parser.add_argument("--device", default="cpu", help="such as cuda or mps")
    args = parser.parse_args()
    chosen = args.only or (scripts if args.device == "cpu" else ON_A_DEVICE)

    print("## Hardware and versions\n")
    print_table(["part", "value"], [*describe_machine(), ("device", device_name(args.device))])
    failed = []
    for name in chosen:
        print(f"## `python benchmarks/{name}.py`\n", flush=True)
        flags = ["--device", args.device] if name in ON_A_DEVICE else []
        if subprocess.run([sys.executable, FOLDER / f"{name}.py", *flags]).returncode:
            failed.append(name)
        print(flush=True)
    if failed:
        sys.exit(f"These benchmarks failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
