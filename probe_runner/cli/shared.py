"""Runs one node's part of a job that several nodes write into one folder."""

import time
from dataclasses import replace
from pathlib import Path

from probe_runner.cli.output import say
from probe_runner.cli.rendezvous import Rendezvous
from probe_runner.cli.reporting import report
from probe_runner.cli.request import Request
from probe_runner.cli.signals import Signals
from probe_runner.cli.supervisor import supervise
from probe_runner.errors import ExitCode, UsageError
from probe_runner.job import lifecycle as jobs
from probe_runner.job.coverage import spans
from probe_runner.results.findings import to_json
from probe_runner.store import multinode
from probe_runner.store.multinode import Node, Seat
from probe_runner.store.run import Run

# How long a node waits for another that has not joined, or for the rest after a signal.
JOIN_SECONDS = 30
LEAVE_SECONDS = 20

_TICK = 0.5
_SECONDS_PER_SEAT = 0.1


def join(request: Request, job: jobs.Job, rendezvous: Rendezvous) -> Node:
    def create() -> Path:
        return jobs.create_folder(job, request.command)

    def check(folder: Path) -> None:
        if to_json(_comparable(jobs.stored_job(Run(folder)))) != to_json(_comparable(job)):
            raise UsageError(
                f"run_id={request.run_id} is running in {folder} with other keys. "
                "Give every node the same keys, and another job another run_id."
            )

    seat = (rendezvous.index, rendezvous.size)
    return multinode.join(job.parent_folder, rendezvous.name, *seat, create, check)


def run_node(request: Request, node: Node, size: int | None, signals: Signals) -> int:
    """Run the command, wait for the other nodes, and return the exit code of the whole run."""
    with node:
        join_by = time.monotonic() + JOIN_SECONDS
        peers = _Peers(node, size)
        node.record(supervise(request.command, node.folder, node.log, signals, peers.any_lost))
        return _await_report(node, peers, join_by, signals)


class _Peers:
    """Every node reads every seat, so the more there are, the less often they look."""

    def __init__(self, node: Node, size: int | None) -> None:
        self.size = size
        self._node = node
        self._seats: list[Seat] = []
        self._next_look = 0.0

    def seats(self, fresh: bool = False) -> list[Seat]:
        if fresh or time.monotonic() > self._next_look:
            self._seats = self._node.seats()
            self._next_look = time.monotonic() + len(self._seats) * _SECONDS_PER_SEAT
        return self._seats

    def any_lost(self) -> bool:
        # With an open size the job is elastic, and may go on without a node.
        return self.size is not None and any(map(_is_lost, self.seats()))


def _await_report(node: Node, peers: _Peers, join_by: float, signals: Signals) -> int:
    leave_by, seats = float("inf"), peers.seats(fresh=True)
    while (code := node.exit_code()) is None:
        now = time.monotonic()
        leave_by = min(leave_by, now + LEAVE_SECONDS) if signals.received else leave_by
        awaited = len(seats) < (peers.size or 0) and now < join_by and not signals.received
        if not awaited and not any(seat.running for seat in seats) and node.claim_report():
            code = report(node.folder, _joint_ending(node.seats(), peers.size), signals)
            node.publish(code)
            return code
        if now > leave_by:
            say(f"Other nodes are still running. The last will report in {node.folder}")
            return ExitCode.FAILED
        time.sleep(_TICK)
        seats = peers.seats()
    say(f"Another node wrote the report, with exit code {code}, in {node.folder}")
    return code


def _comparable(job: jobs.Job) -> list[object]:
    # These may differ by node, as a mount point or an argument that names the node does.
    return [replace(job.settings, args=[], entrypoint=None, output_dir="."), job.options]


def _is_lost(seat: Seat) -> bool:
    return seat.ending["status"] != "finished" if seat.ending else not seat.alive


def _joint_ending(seats: list[Seat], size: int | None) -> jobs.Ending:
    died = jobs.Ending("failed", "It died without saying how its command ended.")
    endings = {seat.index: jobs.Ending(**seat.ending) if seat.ending else died for seat in seats}
    by_reason: dict[str | None, list[int]] = {}
    for index, ending in endings.items():
        by_reason.setdefault(ending.reason, []).append(index)
    reasons = [f"Node {spans(indices)}: {text}" for text, indices in by_reason.items() if text]
    if size is not None and len(seats) < size:
        reasons.append(
            f"Only {len(seats)} of {size} nodes joined. They need one output_dir on a shared "
            "disk, and the same keys and rendezvous address, or the same run_id."
        )
    notes = [f"Node {index}: {note}" for index, each in endings.items() for note in each.notes]
    interrupted = any(ending.status == "interrupted" for ending in endings.values())
    status = "interrupted" if interrupted else "failed" if reasons else "finished"
    return jobs.Ending(status, " ".join(reasons) or None, notes)
