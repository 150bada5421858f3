"""Runs one node's part of a job that several nodes write into one folder.

The command and the environment tell whether a job is such a node. `store/multinode.py` has the
files through which the nodes find each other.
"""

import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from probe_runner.errors import ExitCode, UsageError
from probe_runner.job import planning, verdict
from probe_runner.job.coverage import spans
from probe_runner.launch.command import starts_ranks
from probe_runner.launch.final_report import report_job
from probe_runner.launch.request import Request
from probe_runner.launch.signals import Signals
from probe_runner.launch.supervisor import supervise
from probe_runner.report.printing import say
from probe_runner.results.findings import to_json
from probe_runner.store import multinode
from probe_runner.store.multinode import Node, NodeState
from probe_runner.store.run import Run

JOIN_SECONDS = 30  # How long after its start a node waits for nodes that have not joined.
LEAVE_SECONDS = 20  # How long after a signal a node waits for the others to end.

_TICK = 0.5
_SECONDS_PER_NODE = 0.1

# accelerate's names for torchrun's flags.
_ALIASES = {
    "num_machines": "nnodes",
    "machine_rank": "node_rank",
    "main_process_ip": "master_addr",
    "main_process_port": "master_port",
}


@dataclass
class Rendezvous:
    """Which run a node belongs to.

    `name` is the same on every node. `index` is this node's number and `size` the number of nodes,
    or None if the command and the environment do not say.
    """

    name: str
    index: int | None = None
    size: int | None = None


def find_rendezvous(request: Request, environ: Mapping[str, str] = os.environ) -> Rendezvous | None:
    if not request.command:
        return None
    if starts_ranks(request.command):
        flags = _torchrun_flags(request.command, environ)
        if "accelerate" in map(os.path.basename, request.command):
            flags = _with_accelerates_config(flags, environ)
        found = _of_deepspeed(flags) if "no_ssh" in flags else _of_torchrun(flags)
    else:
        found = _of_rank(environ) or _of_slurm_task(environ)
    if request.run_id is not None:
        found = found or Rendezvous("")
        found.name = f"run_id {request.run_id}"
    elif found is None:
        return None
    else:
        # Nodes that were given different keys are different runs, even within one Slurm job.
        found.name += json.dumps(to_json([request.settings, request.options]), sort_keys=True)
    return found


def _torchrun_flags(command: list[str], environ: Mapping[str, str]) -> dict[str, str]:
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


def _with_accelerates_config(flags: dict[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """accelerate takes the options that its command line lacks from a file."""
    home = environ.get("HF_HOME", Path(environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    path = Path(flags.get("config_file") or Path(home, "accelerate", "default_config.yaml"))
    try:
        config = yaml.safe_load(path.expanduser().read_bytes())  # A JSON file is YAML too.
    except (OSError, yaml.YAMLError):
        config = None  # If the file matters, accelerate will say what is wrong with it.
    options: dict[str, str] = {}
    if isinstance(config, dict):
        for part in (config, config.get("deepspeed_config"), config.get("mpirun_config")):
            given = part.items() if isinstance(part, dict) else ()
            options |= {_ALIASES.get(k) or k: str(v) for k, v in given if v is not None}
    options |= flags
    # With pdsh or mpirun, this one command starts the ranks of every node.
    launcher = options.get("deepspeed_multinode_launcher", "standard")
    return options if launcher in ("standard", "nossh") and "mpirun_hostfile" not in options else {}


def _of_deepspeed(flags: dict[str, str]) -> Rendezvous:
    """With `--no_ssh`, DeepSpeed's launcher is started on every node."""
    name = f"deepspeed {flags.get('master_addr')}:{flags.get('master_port')}"
    return Rendezvous(name, _number(flags.get("node_rank")), _number(flags.get("num_nodes")))


def _of_torchrun(flags: dict[str, str]) -> Rendezvous | None:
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


def join(request: Request, job: planning.Job, rendezvous: Rendezvous) -> Node:
    def create() -> Path:
        return planning.create_folder(job, request.command)

    def check(folder: Path) -> None:
        if to_json(_comparable(planning.stored_job(Run(folder)))) != to_json(_comparable(job)):
            raise UsageError(
                f"run_id={request.run_id} is running in {folder} with other keys. "
                "Give every node the same keys, and another job another run_id."
            )

    return multinode.join(
        job.parent_folder, rendezvous.name, rendezvous.index, rendezvous.size, create, check
    )


def run_node(request: Request, node: Node, size: int | None, signals: Signals) -> int:
    """Run the command, wait for the other nodes, and return the exit code of the whole run."""
    with node:
        join_by = time.monotonic() + JOIN_SECONDS
        peers = _Peers(node, size)
        node.record(supervise(request.command, node.folder, node.log, signals, peers.any_lost))
        return _await_report(node, peers, join_by, signals)


class _Peers:
    """All nodes' states. Each node reads them all, so a larger job rereads them less often."""

    def __init__(self, node: Node, size: int | None) -> None:
        self.size = size
        self._node = node
        self._states: list[NodeState] = []
        self._next_look = 0.0

    def states(self, fresh: bool = False) -> list[NodeState]:
        if fresh or time.monotonic() > self._next_look:
            self._states = self._node.states()
            self._next_look = time.monotonic() + len(self._states) * _SECONDS_PER_NODE
        return self._states

    def any_lost(self) -> bool:
        # If the number of nodes is not fixed, the job is elastic and may go on after losing one.
        return self.size is not None and any(map(_is_lost, self.states()))


def _await_report(node: Node, peers: _Peers, join_by: float, signals: Signals) -> int:
    leave_by, states = float("inf"), peers.states(fresh=True)
    while (code := node.exit_code()) is None:
        now = time.monotonic()
        leave_by = min(leave_by, now + LEAVE_SECONDS) if signals.received else leave_by
        awaited = len(states) < (peers.size or 0) and now < join_by and not signals.received
        if not awaited and not any(state.running for state in states) and node.claim_report():
            code = report_job(node.folder, _joint_ending(node.states(), peers.size), signals)
            node.publish(code)
            return code
        if now > leave_by:
            say(f"Other nodes are still running. The last will report in {node.folder}")
            return ExitCode.FAILED
        time.sleep(_TICK)
        states = peers.states()
    say(f"Another node wrote the report, with exit code {code}, in {node.folder}")
    return code


def _comparable(job: planning.Job) -> list[object]:
    # The keys that are blanked here may differ by node: paths depend on where a disk is mounted,
    # and an argument may name the node.
    return [replace(job.settings, args=[], entrypoint=None, output_dir="."), job.options]


def _is_lost(state: NodeState) -> bool:
    return state.ending["status"] != "finished" if state.ending else not state.alive


def _joint_ending(states: list[NodeState], size: int | None) -> verdict.Ending:
    died = verdict.Ending("failed", "It died without saying how its command ended.")
    endings = {
        state.index: verdict.Ending(**state.ending) if state.ending else died for state in states
    }
    by_reason: dict[str | None, list[int]] = {}
    for index, ending in endings.items():
        by_reason.setdefault(ending.reason, []).append(index)
    reasons = [f"Node {spans(indices)}: {text}" for text, indices in by_reason.items() if text]
    if size is not None and len(states) < size:
        reasons.append(
            f"Only {len(states)} of {size} nodes joined. They need one output_dir on a shared "
            "disk, and the same keys and rendezvous address, or the same run_id."
        )
    notes = [f"Node {index}: {note}" for index, each in endings.items() for note in each.notes]
    interrupted = any(ending.status == "interrupted" for ending in endings.values())
    status = "interrupted" if interrupted else "failed" if reasons else "finished"
    return verdict.Ending(status, " ".join(reasons) or None, notes)
