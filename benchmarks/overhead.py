"""Step time of workloads/gpt2_steps.py under each task, against the bare run and other tools.

Each row is a process of its own, started as a user would. They take turns, one step at a time, and
a step is compared with the bare steps just before and after it: a shared machine's speed drifts by
more than most of these overheads. The exit code is 1 if a task fails or changes the weights.
msprobe is measured where it can be imported. An accelerator has no room for all the rows at once,
so there each takes its turns with the bare run alone.

The bare run and the other tools get the allocator settings that the command line gives a script, so
that a ratio is the probe's own cost. One row shows the bare run without them.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field

from _harness import WORKLOADS, print_table, probe_command

from probe_runner.attach import ALLOCATOR

MODELS = {
    "reference": "",
    "tiny": "--width 32 --batch 1",
    "compiled": "--compile",
    "lora": "--lora",
    "124M": "--layers 12 --width 768 --heads 12 --vocabulary 50257 --length 1024 --bf16",
}
# The other tasks would switch the compiler off, and are not meant for a whole fine-tune.
FOR_THE_GUARD = ("compiled", "lora")
WARM_UP = 2
# What a task finds in a model that learns random tokens must not end the measurement.
TIMED_ONLY = "fail_on=never"
SCRIPT = WORKLOADS / "in_turns.py"


@dataclass
class Row:
    name: str
    command: list[object]
    ours: bool = False
    environment: dict[str, str] = field(default_factory=ALLOCATOR.copy)
    seconds: list[float] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    weights: str = ""


class RowFailed(SystemExit):
    pass


class Runner:
    """A row's process, which runs one step each time it is asked."""

    def __init__(self, row: Row, arguments: list[str], stack: contextlib.ExitStack) -> None:
        self.row = row
        self._errors = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = subprocess.Popen(
            [*map(str, row.command), *arguments],
            cwd=stack.enter_context(tempfile.TemporaryDirectory()),
            env={**os.environ, "OMP_NUM_THREADS": "1", **row.environment},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        stack.enter_context(self._process)
        stack.callback(self._process.terminate)

    def answer(self, key: str):
        for line in self._process.stdout:
            if line.startswith('{"') and key in (message := json.loads(line)):
                return message[key]
        return self._fail()

    def step(self) -> float:
        print(file=self._process.stdin, flush=True)
        return self.answer("seconds")

    def finish(self) -> None:
        self.row.weights = self.answer("weights")
        self._process.communicate()
        if self._process.returncode:
            self._fail()

    def _fail(self) -> None:
        self._errors.seek(0)
        raise RowFailed(f"{self.row.name} failed:\n{self._errors.read()[-2000:]}")


def task(name: str, level: str, outside_steps: bool = False) -> Row:
    # Step 0 is part of the warm-up, so no timed step is watched.
    keys = [f"task={name}", f"level={level}", TIMED_ONLY, *(["steps=0"] if outside_steps else [])]
    label = f"{name} {level}" + (", outside `steps`" if outside_steps else "")
    return Row(label, [*probe_command(*keys), SCRIPT, "none"], ours=True)


def checkup() -> Row:
    # free_benchmark checks step 0 only, which is part of the warm-up.
    command = probe_command("task=checkup", TIMED_ONLY, "task.free_benchmark.steps=0")
    return Row("checkup, outside free_benchmark's steps", [*command, SCRIPT, "none"], ours=True)


def peer(tool: str) -> Row:
    return Row(tool.replace(":", " statistics "), [sys.executable, SCRIPT, tool])


def all_rows() -> list[Row]:
    levels = ("L0", "L1", "mix") if importlib.util.find_spec("msprobe") else ()
    return [
        Row("bare, default allocator", [sys.executable, SCRIPT, "none"], environment={}),
        task("guard", "L1"),
        task("overflow_check", "L1"),
        task("overflow_check", "mix"),
        task("overflow_check", "mix", outside_steps=True),
        task("tensor_check", "L0"),
        task("tensor_check", "L1"),
        task("tensor_check", "mix"),
        task("grad_probe", "L1"),
        task("grad_probe", "L2"),
        task("free_benchmark", "L1"),
        task("train_check", "L1"),
        checkup(),
        peer("detect_anomaly"),
        *(peer(f"msprobe:{level}") for level in levels),
    ]


def measure(rows: list[Row], bare: Row, flags: list[str], rounds: int) -> None:
    """Fill in the rows, and add to the bare run's seconds."""
    with contextlib.ExitStack() as stack:
        runners = [Runner(row, with_steps(flags, rounds), stack) for row in rows]
        pace = Runner(bare, [*flags, "--steps", "100000"], stack)
        for runner in [*runners, pace]:
            runner.answer("ready")
            for _ in range(WARM_UP):
                runner.step()
        bare.seconds.append(pace.step())
        for number in range(rounds):
            print(f"{len(rows)} run(s): round {number + 1} of {rounds}", file=sys.stderr)
            for runner in runners:
                runner.row.seconds.append(runner.step())
                bare.seconds.append(pace.step())
                runner.row.ratios.append(
                    runner.row.seconds[-1] / statistics.mean(bare.seconds[-2:])
                )
        # The last step is not timed, since a process that ends disturbs the next one's.
        for runner in runners:
            runner.step()
            runner.finish()


def with_steps(flags: list[str], rounds: int) -> list[str]:
    return [*flags, "--steps", str(WARM_UP + rounds + 1)]


def bare_weights(flags: list[str], runs: int) -> str:
    """The digest of the bare run's weights. It is empty if the runs differ, as a GPU's may."""
    digests = set()
    for _ in range(runs):
        with contextlib.ExitStack() as stack:
            runner = Runner(Row("bare", [sys.executable, SCRIPT, "none"]), flags, stack)
            for _ in range(int(flags[-1])):
                runner.step()
            runner.finish()
            digests.add(runner.row.weights)
    return digests.pop() if len(digests) == 1 else ""


def cells(row: Row, bare: Row) -> list[str]:
    ratio, spread = statistics.median(row.ratios), ""
    if row is not bare:
        low, _, high = statistics.quantiles(row.ratios)
        spread = f"{low:.2f} to {high:.2f}"
    weights = "same" if row.weights == bare.weights else "CHANGED"
    weights = weights if bare.weights else "bare runs differ"
    step = f"{1e3 * statistics.median(row.seconds):.0f} ms"
    return [row.name, step, f"{ratio:.2f}x", spread, weights]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=[""], help="parts of names: 'tensor_check L1'")
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, help="124M on an accelerator, else the rest"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=40, help="timed steps for each row")
    args = parser.parse_args()

    sound, on_cpu, rounds = True, args.device == "cpu", max(args.rounds, 2)
    for model in args.models or (["reference", "tiny", *FOR_THE_GUARD] if on_cpu else ["124M"]):
        rows = [row for row in all_rows() if any(part in row.name for part in args.rows)]
        if not rows:
            parser.error(f"--rows matches none of: {'; '.join(row.name for row in all_rows())}")
        rows = [row for row in rows if model not in FOR_THE_GUARD or "guard" in row.name]
        if not rows:
            continue
        flags = MODELS[model].split() + ([] if on_cpu else ["--device", args.device])
        bare = Row("bare", [sys.executable, SCRIPT, "none"], ratios=[1.0])
        bare.weights = bare_weights(with_steps(flags, rounds), 1 if on_cpu else 2)
        for group in [rows] if on_cpu else [[row] for row in rows]:
            try:
                measure(group, bare, flags, rounds)
            except RowFailed as failure:  # Such as for lack of memory. The other rows still count.
                print(failure, file=sys.stderr)
                rows, sound = [row for row in rows if row not in group], False
        if not rows:
            continue
        print(f"The {model} model, `{' '.join(flags)}`:\n")
        columns = ["run", "step", "ratio", "quartiles", "weights"]
        print_table(columns, [cells(row, bare) for row in (bare, *rows)])
        sound &= not bare.weights or all(row.weights == bare.weights for row in rows if row.ours)
    sys.exit(0 if sound else 1)


if __name__ == "__main__":
    main()
