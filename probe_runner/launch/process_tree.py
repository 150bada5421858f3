"""Makes sure that no process of a command outlives its job.

Run by path with a command's pid, this file is the watchdog: it ends that command and its
descendants when its stdin closes, which is how it learns that the parent was killed. It also
prints the number of each warning signal that it gets.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterable

import psutil

FLUSH_SECONDS = 10
# Schedulers warn of a time limit or pre-emption with these, and scripts then save a checkpoint.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGURG)

_STRAGGLER_SECONDS = 2
_WITNESS_SECONDS = 0.5
_PR_SET_CHILD_SUBREAPER = 36


class ProcessTree:
    """The processes that this one starts inside the `with` block, and all their descendants."""

    def __enter__(self) -> "ProcessTree":
        self._unrelated = set(psutil.Process().children(recursive=True))
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._root = 0
        _adopt_orphans(True)
        return self

    def start_watchdog(self, root: int) -> None:
        """Have the process `root` and its descendants ended even if this process is killed."""
        self._root = root
        self._watchdog = subprocess.Popen(
            [sys.executable, __file__, str(root)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._unrelated.add(psutil.Process(self._watchdog.pid))

    def all_were_sent(self, number: int) -> bool:
        """Whether a signal that we got went to all of the job's processes, as `scancel` sends it.

        Nobody aims a signal at the watchdog, so it gets only those.
        """
        assert self._watchdog is not None and self._watchdog.stdout is not None
        witness = self._watchdog.stdout.fileno()
        ready = select.select([witness], [], [], _WITNESS_SECONDS)[0]
        return bool(ready) and number in os.read(witness, 64)

    def members(self) -> list[psutil.Process]:
        return _with_descendants(set(psutil.Process().children()) - self._unrelated)

    def stragglers(self) -> int:
        """Count the processes that still run a moment after their command has ended."""
        _await(self.members(), _STRAGGLER_SECONDS)
        return len(self.members())

    def kill(self) -> None:
        for process in self.members():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def reap(self) -> None:
        """Collect an adopted process that has ended, as init would have."""
        if sys.platform == "linux":
            with contextlib.suppress(ChildProcessError):
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                if ended and ended.si_pid not in {self._root, *(p.pid for p in self._unrelated)}:
                    os.waitpid(ended.si_pid, 0)

    def __exit__(self, *_: object) -> None:
        end(self.members())
        for child in set(psutil.Process().children()) - self._unrelated:
            with contextlib.suppress(psutil.Error):
                child.wait(0)
        _adopt_orphans(False)
        if self._watchdog is not None:
            self._watchdog.communicate()


def end(processes: Iterable[psutil.Process]) -> None:
    """Ask the processes to end, so that they flush their data, and kill those that do not."""
    left = _with_descendants(processes)
    for send in (psutil.Process.terminate, psutil.Process.kill):
        for process in left:
            with contextlib.suppress(psutil.Error):
                send(process)
        _await(left, FLUSH_SECONDS)
        left = _with_descendants(left)


def _await(processes: list[psutil.Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _with_descendants(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in sorted(filter(_alive, processes), key=lambda process: process.pid):
        if process not in found:
            with contextlib.suppress(psutil.Error):
                found.update([process, *process.children(recursive=True)])
    return list(filter(_alive, found))


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _adopt_orphans(on: bool) -> None:
    """On Linux, a descendant whose parent dies becomes our child, in whatever session it is."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(on), 0, 0, 0)


def _tell_parent(number: int, _: object) -> None:
    with contextlib.suppress(OSError):
        os.write(1, bytes([number]))


def _watchdog(root: int) -> None:
    for number in WARNINGS:
        signal.signal(number, _tell_parent)
    # Descendants are listed every second, because once torchrun has died, its ranks are no longer
    # its children and could not be found.
    known = [psutil.Process(root)]
    while not select.select([sys.stdin], [], [], 0)[0]:
        known = _with_descendants(known)
        select.select([sys.stdin], [], [], 1)
    end(known)


if __name__ == "__main__":
    _watchdog(int(sys.argv[1]))
