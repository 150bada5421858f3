"""Tells from a job's command and environment whether it is one node of a larger run."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from probe_runner.cli.entrypoint import starts_ranks
from probe_runner.cli.request import Request
from probe_runner.results.findings import to_json

# accelerate's names for torchrun's flags.
_ALIASES = {
    "num_machines": "nnodes",
    "machine_rank": "node_rank",
    "main_process_ip": "master_addr",
    "main_process_port": "master_port",
}


@dataclass
class Rendezvous:
    """`name` is the same on every node. `index` and `size` are None where nothing fixes them."""

    name: str
    index: int | None = None
    size: int | None = None


def find_rendezvous(request: Request, environ: Mapping[str, str] = os.environ) -> Rendezvous | None:
    if not request.command:
        return None
    if starts_ranks(request.command):
        found = _of_agent(_launcher_flags(request.command, environ))
    else:
        found = _of_rank(environ) or _of_slurm_task(environ)
    if request.run_id is not None:
        found = found or Rendezvous("")
        found.name = f"run_id {request.run_id}"
    elif found is None:
        return None
    else:
        # Tasks of one job that were given different keys are different runs.
        found.name += json.dumps(to_json([request.settings, request.options]), sort_keys=True)
    return found


def _launcher_flags(command: list[str], environ: Mapping[str, str]) -> dict[str, str]:
    """torchrun's options, which it takes from PET_* variables as well."""
    flags = {name[4:].lower(): value for name, value in environ.items() if name.startswith("PET_")}
    for word, following in zip(command[1:], [*command[2:], ""], strict=False):
        if word == "--" or word.endswith(".py"):
            break
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            flags[_ALIASES.get(name, name)] = value if equals else following
    return flags


def _of_agent(flags: dict[str, str]) -> Rendezvous | None:
    nodes = re.fullmatch(r"(?:([0-9]+):)?([0-9]+)", flags.get("nnodes", "1"))
    if nodes is None or int(nodes[2]) < 2 or "standalone" in flags:
        return None
    static = f"{flags.get('master_addr', '127.0.0.1')}:{flags.get('master_port', '29500')}"
    name = f"torchrun {flags.get('rdzv_endpoint', static)} {flags.get('rdzv_id')}"
    is_static = flags.get("rdzv_backend", "static") == "static"
    index = _number(flags.get("node_rank")) if is_static else None
    return Rendezvous(name, index, int(nodes[2]) if nodes[1] in (None, nodes[2]) else None)


def _of_rank(environ: Mapping[str, str]) -> Rendezvous | None:
    index, size = _number(environ.get("RANK")), _number(environ.get("WORLD_SIZE"))
    if index is None or size is None or size < 2 or "MASTER_PORT" not in environ:
        return None
    names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
    return Rendezvous(f"ranks {[environ.get(name) for name in names]}", index, size)


def _of_slurm_task(environ: Mapping[str, str]) -> Rendezvous | None:
    index, size = _number(environ.get("SLURM_PROCID")), _number(environ.get("SLURM_STEP_NUM_TASKS"))
    # Under `srun --pty bash`, only one task of the step runs what is typed.
    if index is None or size is None or size < 2 or "SLURM_PTY_PORT" in environ:
        return None
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return Rendezvous(f"srun {[environ.get(name) for name in names]}", index, size)


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None
