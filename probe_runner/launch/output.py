"""Passes a command's output through as it comes, and copies it to the job's log."""

import contextlib
import fcntl
import os
import select
import sys
import termios
import threading
import tty
from pathlib import Path


class OutputRelay:
    """The first and last of `ends` are the descriptors for the command's stdout and stderr."""

    def __init__(self, log: Path) -> None:
        self.notes: list[str] = []
        self._log = log
        self._closing = False
        self._threads: list[threading.Thread] = []
        self.ends: list[int] = []

    def __enter__(self) -> "OutputRelay":
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        # Where both go to one place, they share a channel, which keeps their lines in order.
        for target in (1,) if _streams_are_joined() else (1, 2):
            source, end = _channel(target)
            self.ends.append(end)
            self._threads.append(threading.Thread(target=self._copy, args=(source, target)))
            self._threads[-1].start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing = True
        for end in self.ends:
            os.close(end)
        for thread in self._threads:
            thread.join()

    def _copy(self, source: int, target: int) -> None:
        while data := self._read(source, target):
            self._append(data)
            with contextlib.suppress(OSError):  # A closed reader, such as `| head`, ends nothing.
                _write(target, data)
        os.close(source)

    def _read(self, source: int, target: int) -> bytes:
        # A process that we could not end may hold the channel open, so do not wait for it to close.
        while not select.select([source], [], [], 0.2)[0]:
            if self._closing:
                return b""
            _copy_size(target, source)
        _copy_size(target, source)
        try:
            return os.read(source, 1 << 16)
        except OSError:  # A closed pseudo-terminal raises where a pipe returns nothing.
            return b""

    def _append(self, data: bytes) -> None:
        try:
            with self._log.open("ab") as file:
                file.write(data)
        except OSError as error:
            self.notes[:] = [f"{self._log.name} is incomplete: {error.strerror}."]


def _streams_are_joined() -> bool:
    with contextlib.suppress(OSError):  # One may be closed.
        return os.path.sameopenfile(1, 2)
    return False


def _channel(target: int) -> tuple[int, int]:
    """A pipe, or a pseudo-terminal if `target` is a terminal, to keep colours and progress bars."""
    if os.isatty(target):
        with contextlib.suppress(OSError):
            source, end = os.openpty()
            tty.setraw(end)
            _copy_size(target, source)
            return source, end
    return os.pipe()


def _copy_size(terminal: int, ours: int) -> None:
    """Progress bars follow the window's width. This does nothing for a pipe."""
    with contextlib.suppress(OSError):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))


def _write(target: int, data: bytes) -> None:
    while data:
        select.select([], [target], [])
        data = data[os.write(target, data) :]
