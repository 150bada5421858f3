"""The parent's side of the workers: starts them, sends requests, and reports crashes and hangs."""

import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from probe_op_check.options import Options
from probe_op_check.outcome import user_site
from probe_runner.plugin import UsageError

LOG = "workers.log"
# This is long because importing an operator may compile it.
LOAD_SECONDS = 600.0
# How long ranks may go on after one has given up. They are most likely waiting for it.
GRACE_SECONDS = 2.0


class WorkerError(RuntimeError):
    """The checker failed, not the operator."""


@dataclass
class WorkerLost(Exception):
    """A worker crashed, or hung while it ran `role`'s code."""

    kind: str
    ending: str
    role: str
    phase: str
    site: tuple[str | None, int | None]


@dataclass
class _Worker:
    pid: int
    connection: Connection
    stack_file: Path
    at: tuple[str, str] = ("setup", "forward")


class Pool:
    """Teams of workers by their number of ranks. Team 0 is one process with no process group."""

    def __init__(self, server: Connection, scratch: Path, setup: dict[str, Any]) -> None:
        self._server = server
        self._scratch = scratch
        self._setup = setup
        self._teams: dict[int, list[_Worker]] = {}
        self._numbers = itertools.count()
        self.slowest_call = 0.0

    def ask(self, ranks: int, timeout: float, **request: Any) -> list[Any]:
        """The answers by rank, or WorkerLost. The timeout restarts at each call of an operator."""
        if ranks not in self._teams:
            self._start(ranks)
        return self._exchange(ranks, request, timeout)

    def dismiss(self, ranks: int) -> dict[int, int]:
        """End a team, and return its exit codes by process id."""
        codes = {}
        for worker in self._teams.pop(ranks, []):
            codes[worker.pid] = self._ask_server({"end": worker.pid})
            worker.connection.close()
        return codes

    def _start(self, ranks: int) -> None:
        store_file = str(self._scratch / f"store{next(self._numbers)}")
        setups = [{"rank": r, "ranks": ranks, "store_file": store_file} for r in range(ranks or 1)]
        self._teams[ranks] = [self._fork(setup) for setup in setups]
        slowest_call = self.slowest_call
        try:
            self._exchange(ranks, {"do": "load"}, LOAD_SECONDS)
        except WorkerLost as lost:
            where = lost.site[0] or "the operator"
            raise UsageError(f"Cannot import {where}: the process {lost.ending}.") from None
        self.slowest_call = slowest_call

    def _fork(self, setup: dict[str, Any]) -> _Worker:
        stack_file = self._scratch / f"stack{next(self._numbers)}"
        ours, theirs = Pipe()
        with theirs:
            pid = self._ask_server({**self._setup, **setup, "stack_file": str(stack_file)}, theirs)
        return _Worker(pid, ours, stack_file)

    def _ask_server(self, request: dict[str, Any], attached: Connection | None = None) -> int:
        try:
            self._server.send_bytes(json.dumps(request).encode())
            if attached is not None:
                send_handle(self._server, attached.fileno(), 0)
            return json.loads(self._server.recv_bytes())
        except (EOFError, OSError):
            raise WorkerError(f"The process that starts workers ended. See {LOG}.") from None

    def _exchange(self, ranks: int, request: dict[str, Any], timeout: float) -> list[Any]:
        team = self._teams[ranks]
        for each in team:
            with contextlib.suppress(OSError):  # A dead worker is noticed when its answer is read.
                each.connection.send_bytes(json.dumps(request).encode())
        answers: dict[int, Any] = {}
        while waiting := [worker for worker in team if worker.pid not in answers]:
            gave_up = any(_gave_up(answer) for answer in answers.values())
            worker = self._next_to_speak(waiting, GRACE_SECONDS if gave_up else timeout)
            if worker is None and gave_up:
                self.dismiss(ranks)
                break
            if worker is None:
                raise self._hung(ranks, waiting[0], timeout)
            answers |= self._listen(ranks, worker)
        return [answers.get(worker.pid) for worker in team]

    def _next_to_speak(self, workers: list[_Worker], timeout: float) -> _Worker | None:
        start = time.monotonic()
        ready = wait([worker.connection for worker in workers], min(timeout, 86_400))
        if ready:
            self.slowest_call = max(self.slowest_call, time.monotonic() - start)
        return next((worker for worker in workers if worker.connection in ready), None)

    def _listen(self, ranks: int, worker: _Worker) -> dict[int, Any]:
        try:
            message = json.loads(worker.connection.recv_bytes())
        except (EOFError, OSError):
            ending = _ending(self.dismiss(ranks)[worker.pid])
            raise WorkerLost("crash", ending, *worker.at, _last_site(worker)) from None
        if "refused" in message:
            raise UsageError(message["refused"])
        if "broken" in message:
            raise WorkerError(f"A worker failed outside the operator:\n{message['broken']}")
        if "at" in message:
            worker.at = tuple(message["at"])
            return {}
        return {worker.pid: message["answer"]}

    def _hung(self, ranks: int, worker: _Worker, timeout: float) -> WorkerLost:
        os.kill(worker.pid, signal.SIGUSR1)  # It writes its stack, even from inside a kernel.
        wait([worker.connection], 0.3)
        self.dismiss(ranks)
        return WorkerLost(
            "hang", f"gave no answer for {timeout:.3g} s", *worker.at, _last_site(worker)
        )


@contextlib.contextmanager
def open_pool(options: Options, seed: int, folder: Path) -> Iterator[Pool]:
    mode = "ranks" if options.needs_ranks else "single"
    ours, theirs = socket.socketpair()
    with tempfile.TemporaryDirectory(prefix="op_check") as scratch:
        with theirs, open(folder / LOG, "ab") as log:
            arguments = [str(theirs.fileno()), mode, scratch]
            server = subprocess.Popen(
                [sys.executable, "-um", "probe_op_check.worker.serve", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        try:
            with Connection(ours.detach()) as connection:
                yield Pool(connection, Path(scratch), {"options": vars(options), "seed": seed})
        finally:
            server.wait()  # Once the connection is closed, it ends every worker and then itself.


def _gave_up(answer: Any) -> bool:
    return isinstance(answer, dict) and (
        answer.get("status") == "skip" or "traceback" in answer.get("details", ())
    )


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _last_site(worker: _Worker) -> tuple[str | None, int | None]:
    dump = worker.stack_file.read_text(errors="replace") if worker.stack_file.exists() else ""
    return user_site(_dumped_frames(dump))


def _dumped_frames(dump: str) -> list[tuple[str, int]]:
    """Read what `faulthandler` wrote, in which characters outside ASCII are escaped."""
    frames = re.findall(r'File "(.*)", line (\d+)', dump)
    return [(_unescaped(file), int(line)) for file, line in frames]


def _unescaped(text: str) -> str:
    # Not the unicode_escape codec: a backslash in the name is written as it is.
    escape = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})"
    return re.sub(escape, lambda match: chr(int(match[1][1:], 16)), text)
