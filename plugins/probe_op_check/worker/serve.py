"""The fork server, and the loop in which each worker answers the parent's requests.

The server imports torch once, and forks a worker whenever the parent asks. It runs no user code and
no kernel itself, so it has no threads and no CUDA context to break a fork.
"""

import contextlib
import faulthandler
import importlib
import json
import os
import resource
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Iterable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import torch

from probe_op_check.cases import generate
from probe_op_check.cases.case import Case
from probe_op_check.cases.generate import largest_input
from probe_op_check.options import Options
from probe_op_check.worker import judge, timing
from probe_op_check.worker.inputs import Inputs, describe
from probe_op_check.worker.load import Announce, Subject, given_case, load_subjects
from probe_runner.plugin import UsageError

# Smaller cases are checked on one thread. On a busy machine, torch's threads wait for one another
# in each tiny kernel, and a check of seconds takes minutes. The larger cases can still show a race.
THREADED_ELEMENTS = 4096


def serve(connection: Connection, setup: dict[str, Any]) -> None:
    def send(**message: Any) -> None:
        connection.send_bytes(json.dumps(message).encode())

    with open(setup["stack_file"], "w") as stacks:
        faulthandler.enable(stacks, all_threads=False)
        faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
        worker = Worker(setup, lambda role, phase: send(at=[role, phase]))
        while True:
            request = json.loads(connection.recv_bytes())
            try:
                send(answer=getattr(worker, request.pop("do"))(**request))
            except UsageError as error:
                send(refused=str(error))
            except Exception:
                send(broken=traceback.format_exc())


class Worker:
    """Each public method is a request."""

    def __init__(self, setup: dict[str, Any], announce: Announce) -> None:
        self._setup = setup
        self._options = Options(**setup["options"])
        self._announce = announce
        self._subjects: list[Subject] = []
        self._threads = 1

    def load(self) -> None:
        if self._setup["ranks"]:
            _join_ranks(self._setup["store_file"], self._setup["rank"], self._setup["ranks"])
        self._subjects = load_subjects(self._options, self._setup["seed"], self._announce)
        self._threads = torch.get_num_threads()

    def plan(self) -> list[dict[str, Any]]:
        return [_plan(subject) for subject in self._subjects]

    def describe(self, subject: int, case: str) -> dict[str, Any]:
        return describe(self._subjects[subject], Case.parse(case))

    def check(self, subject: int, case: str) -> dict[str, Any]:
        elements = largest_input(self._subjects[subject].suite, Case.parse(case))
        torch.set_num_threads(self._threads if elements >= THREADED_ELEMENTS else 1)
        inputs = self._inputs(subject, case)
        if not inputs.case.mesh:
            return vars(judge.check(inputs))
        # Imported here because DTensor takes a second to load, which most checks do not need.
        from probe_op_check.worker import sharding

        return vars(sharding.check(inputs))

    def time(self, subject: int, case: str) -> dict[str, Any]:
        torch.set_num_threads(self._threads)
        return vars(timing.measure(self._inputs(subject, case), ddp=bool(self._setup["ranks"])))

    def _inputs(self, subject: int, case: str) -> Inputs:
        self._announce("setup", "forward")
        return Inputs.make(self._subjects[subject], Case.parse(case))


def _plan(subject: Subject) -> dict[str, Any]:
    suite, options = subject.suite, subject.options
    if options.case:
        cases, timed = [("the given case", given_case(subject, options.case))], []
    else:
        cases = list(generate.unsharded_cases(suite, options, subject.seed))
        cases += generate.sharded_cases(suite, options) if options.sharded else []
        timed = list(generate.timed_cases(suite, options)) if options.speed else []
    return {
        "name": subject.name,
        "suite": subject.source,
        "has_reference": subject.reference is not None,
        "site": subject.candidate.site,
        "device": timing.device_name(subject.device),
        "grid_size": generate.grid_size(suite),
        "cases": _first_labels(cases),
        "timed": list(dict.fromkeys(map(str, timed))),
    }


def _first_labels(cases: Iterable[tuple[str, Case]]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for label, case in cases:
        labels.setdefault(str(case), label)
    return labels


def _join_ranks(store_file: str, rank: int, ranks: int) -> None:
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    store = torch.distributed.FileStore(store_file, ranks)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


def main(parent: Connection, mode: str, scratch: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if mode == "ranks":
        _import_for_ranks()
    workers: set[int] = set()
    # The connection closes when the parent ends, even by SIGKILL, and that ends this loop.
    with contextlib.suppress(EOFError, OSError):
        while True:
            request = json.loads(parent.recv_bytes())
            if "end" in request:
                workers.remove(request["end"])
                answer = _end(request["end"])
            else:
                answer = _fork(parent, request)
                workers.add(answer)
            parent.send_bytes(json.dumps(answer).encode())
    for pid in workers:
        _end(pid)
    shutil.rmtree(scratch, ignore_errors=True)  # A parent that was killed cannot remove it.


def _import_for_ranks() -> None:
    """Load once what DTensor and DDP load at first use, and every rank would otherwise repeat."""
    importlib.import_module("probe_op_check.worker.sharding")
    torch.compiler.disable(print)  # This imports the compiler, and compiles nothing.


def _fork(parent: Connection, setup: dict[str, Any]) -> int:
    with Connection(recv_handle(parent)) as connection:
        os.set_inheritable(connection.fileno(), False)
        if pid := os.fork():
            os.setpgid(pid, pid)  # A group of its own, so that what it starts ends with it.
            return pid
        try:
            parent.close()
            serve(connection, setup)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)


def _end(pid: int) -> int:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), *sys.argv[2:])
    os._exit(0)  # Tearing torch down takes a noticeable time, and nothing here needs it.
