"""The texts of `--help` and `--version`."""

import json
import textwrap
from collections.abc import Iterable, Sequence
from importlib import metadata

from probe_runner.compose.keys import common_defaults
from probe_runner.config import schema
from probe_runner.errors import UsageError
from probe_runner.job.hooks import load_plugin, task_names

_WIDTH = 100

_MEANINGS = {
    "level": "L0 modules, L1 torch API calls, L2 ATen kernels, mix L0 and L1 nested",
    "entrypoint": "script.py, pkg.module, pkg.module:function or script.py:function",
    "args": "the entrypoint's arguments; can be swept",
    "steps": "steps to watch, as in 'steps=[0,10-12]'; all if empty",
    "ranks": "ranks to watch, written like steps",
    "step_on": "auto (each optimizer step), forward or manual",
    "first_step": "number of a resumed run's first step; auto asks the optimizer",
    "replay": "a guard run's folder: run its saved step, and not the script's own",
    "scope": "two record names: an inclusive window in execution order",
    "include": "patterns on record names, with * as wildcard",
    "exclude": "the same; it wins over include",
    "seed": "seed Python, NumPy and torch",
    "deterministic": "use torch's deterministic algorithms",
    "compile": "eager runs torch.compile'd code uncompiled, to see it; keep does not",
    "stack_depth": "user frames kept for a call site",
    "nproc": "ranks to start with torchrun",
    "output_dir": "root of the versioned folders",
    "disk_budget_mb": "a task stops recording when its data reaches this size",
    "fail_on": "lowest severity that exits 1: critical, high, medium, info or never",
    "ignore": "findings to accept as info, as in 'ignore=[KIND,KIND@FILE:LINE]'",
    "demo": "faulty or healthy: what runs when no script is named",
    "run_id": "nodes that give the same one write into one run",
}

_HELP = """\
usage: probe-runner [flags] [key=value ...] [-- script, module or command, with its arguments]

Names the operation, source line and step where a PyTorch script's numbers went wrong.

Tasks (task=overflow_check by default), with their options:
{tasks}

Keys, with their defaults:
{keys}
  cluster=null            local (side by side) or slurm; tune with hydra.launcher.*

Flags:
  -m, --multirun          sweep over comma-separated values
  --config-dir FOLDER     look for your own presets there
  --config-name NAME      start from that preset
  --cfg job|hydra|all     print the config and run nothing
  --report FOLDER         make a job's report again, as after a kill
  -h, --help, --version

Examples:
  probe-runner task=overflow_check level=mix
  probe-runner task=overflow_check -- train.py --lr 3e-4
  probe-runner task=overflow_check -- torchrun --nproc-per-node 2 train.py
  probe-runner task=tensor_check entrypoint=pkg.train:main 'steps=[0,10-12]'
  probe-runner -m task=tensor_check,grad_probe level=L0,L1 -- train.py
  probe-runner task=compare task.baseline=outputs/tensor_check/v001 \\
      task.candidate=outputs/tensor_check/v002

Exit codes: 0 nothing at or above fail_on, 1 findings, 2 refused before starting,
3 the script or the probe failed, was interrupted or observed nothing."""


def version() -> str:
    return f"probe-runner {metadata.version('probe-runner')}"


def help_text(overrides: Sequence[str]) -> str:
    """With `task=NAME` among the overrides, only that task is listed."""
    chosen = [name for name in task_names() if f"task={name}" in overrides]
    keys = [
        f"  {_assignment(key, value):<24}{_MEANINGS.get(key, '')}"
        for key, value in common_defaults().items()
    ]
    return _HELP.format(tasks="\n".join(map(_task, chosen or task_names())), keys="\n".join(keys))


def _task(name: str) -> str:
    try:
        task = load_plugin(name).task
        options = schema.defaults(task.options).items()
    except UsageError as error:
        return _wrapped(name, [str(error)])
    return _wrapped(name, [task.summary, " ".join(_assignment(f"task.{k}", v) for k, v in options)])


def _wrapped(name: str, paragraphs: Iterable[str]) -> str:
    lines = [line for text in paragraphs for line in textwrap.wrap(text, _WIDTH - 18)] or [""]
    return f"  {name:<15} " + f"\n{'':18}".join(lines)


def _assignment(key: str, value: object) -> str:
    text = json.dumps(value, separators=(",", ":"), default=str).replace('"', "")
    return f"{key}={'(required)' if value == '???' else text}"
