"""How several nodes that share only a disk meet in one run's folder, and agree on its end.

The first node to arrive creates the version, and leaves its name in a pointer file for the others.
Each node then keeps a state file. It touches that file to show that it is alive, and writes into it
how its command ended.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from probe_runner.store import files, folders

BEAT_SECONDS = 2
DEAD_SECONDS = 60

_NODES = "nodes"
_REPORTER = "reporter.json"


@dataclass
class NodeState:
    index: int
    alive: bool
    ending: dict[str, Any] | None

    @property
    def running(self) -> bool:
        return self.alive and self.ending is None


class Node:
    """This node in a run of several. Inside its `with` block, it keeps touching its state file."""

    def __init__(self, folder: Path, index: int, pointer: Path) -> None:
        self.folder = folder
        self.index = index
        self._pointer = pointer
        self._file = folder / _NODES / f"node{index}.json"
        self._left = threading.Event()

    def __enter__(self) -> "Node":
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()

    @property
    def log(self) -> Path:
        # Each node has its own log, because appends from several machines collide on NFS.
        log = self.folder / files.LOG
        return log.with_suffix(f".node{self.index}{log.suffix}") if self.index else log

    def record(self, ending: object | None) -> None:
        self._file.parent.mkdir(exist_ok=True)
        files.write_json(self._file, {"machine": _machine(), "pid": os.getpid(), "ending": ending})

    def states(self) -> list[NodeState]:
        return list(_states(self.folder, self._now()))

    def claim_report(self) -> bool:
        """Whether this node is the one to write the report. If so, no more nodes can join.

        Another node can claim the report only if this one dies.
        """
        if self._has_reporter():
            return False
        with _locked(self._pointer):
            # Another node may have joined since the caller saw that none was running.
            if self._has_reporter() or any(state.running for state in self.states()):
                return False
            files.write_json(self.folder / _NODES / _REPORTER, {"node": self.index})
            if _pointed_at(self._pointer) == self.folder:
                self._pointer.unlink()
            return True

    def publish(self, code: int) -> None:
        files.write_json(self.folder / _NODES / _REPORTER, {"node": self.index, "code": int(code)})

    def exit_code(self) -> int | None:
        return self._reporter().get("code")

    def _has_reporter(self) -> bool:
        reporter = self._reporter()
        if not reporter or "code" in reporter:
            return bool(reporter)
        return _state(self._file.with_name(f"node{reporter['node']}.json"), self._now()).alive

    def _now(self) -> float:
        os.utime(self._file)
        return self._file.stat().st_mtime

    def _reporter(self) -> dict[str, Any]:
        path = self.folder / _NODES / _REPORTER
        # Path.exists would not do, because NFS remembers for a while that a file was missing.
        return files.read_json(path) if _REPORTER in os.listdir(path.parent) else {}

    def _beat(self) -> None:
        while not self._left.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._file)


def join(
    parent: Path,
    name: str,
    index: int | None,
    size: int | None,
    create: Callable[[], Path],
    check: Callable[[Path], None],
) -> Node:
    """Join the open run of this name, or start one in the folder that `create` returns.

    `check` is called with an open run's folder, and raises to refuse it.
    """
    pointer = parent / f".joining-{_digest(name)}"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with _locked(pointer) as now:
            folder = _pointed_at(pointer)
            if folder is not None and _has_room(folder, index, size, now):
                check(folder)
            else:
                folder = create()
                files.write_text(pointer, folder.name)
            node = Node(folder, _free_index(folder) if index is None else index, pointer)
            node.record(None)
            return node
    except OSError as error:
        raise folders.unwritable(parent, error) from None


def _has_room(folder: Path, index: int | None, size: int | None, now: float) -> bool:
    """Whether a node may join. A requeued job must not join the run that its last attempt left."""
    taken = _state_files(folder)
    if index in taken or len(taken) == size:
        return False
    return any(state.alive for state in _states(folder, now))


def _free_index(folder: Path) -> int:
    taken = _state_files(folder)
    return next(index for index in itertools.count() if index not in taken)


def _pointed_at(pointer: Path) -> Path | None:
    try:
        return pointer.with_name(pointer.read_text())
    except (FileNotFoundError, ValueError):
        return None


def _state_files(folder: Path) -> dict[int, Path]:
    return {_index(path): path for path in (folder / _NODES).glob("node*.json")}


def _index(state_file: Path) -> int:
    return int(state_file.stem.removeprefix("node"))


def _states(folder: Path, now: float) -> Iterator[NodeState]:
    return (_state(path, now) for _, path in sorted(_state_files(folder).items()))


def _state(path: Path, now: float) -> NodeState:
    """`now` is the time of a file that was just touched, because the nodes' clocks may differ."""
    stored = files.read_json(path)
    alive = now - path.stat().st_mtime < DEAD_SECONDS and not _died_here(stored)
    return NodeState(_index(path), alive, stored["ending"])


@functools.cache
def _machine() -> str:
    # Containers may share a host name but have their own process ids, so the namespace counts too.
    namespace = Path("/proc/self/ns/pid")
    space = namespace.stat().st_ino if namespace.exists() else 0
    return _digest(f"{socket.gethostname()} {space} {psutil.boot_time():.0f}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _died_here(stored: dict[str, Any]) -> bool:
    if stored["machine"] != _machine():
        return False
    try:
        return psutil.Process(stored["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


@contextlib.contextmanager
def _locked(pointer: Path) -> Iterator[float]:
    """Lock with `mkdir`, which works on every shared file system. Yields the file server's time."""
    lock = pointer.with_name(f"{pointer.name}.lock")
    holder, since = None, time.monotonic()
    while not _made(lock):
        with contextlib.suppress(FileNotFoundError):
            if holder != (stamp := lock.stat().st_mtime_ns):
                holder, since = stamp, time.monotonic()
            elif time.monotonic() - since > DEAD_SECONDS / 2:  # The lock's holder was killed.
                lock.rmdir()
        time.sleep(0.05)
    try:
        yield lock.stat().st_mtime
    finally:
        with contextlib.suppress(FileNotFoundError):
            lock.rmdir()


def _made(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True
