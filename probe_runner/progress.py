"""Tells a user at a terminal what a long wait is for."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

PATIENCE_SECONDS = 2

_STDERR = 2
_ERASE_LINE = "\r\x1b[K"


@contextlib.contextmanager
def waiting(what: str) -> Iterator[None]:
    """If the block takes long, show `what` and the seconds so far, in a line that is erased."""
    if not os.isatty(_STDERR):
        yield
        return
    done = threading.Event()
    ticker = threading.Thread(target=_tick, args=(what, done), daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def _tick(what: str, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(PATIENCE_SECONDS):
        return
    with contextlib.suppress(OSError):
        while not done.is_set():
            line = f"probe-runner: {what} ({time.monotonic() - start:.0f} s)"
            os.write(_STDERR, f"{_ERASE_LINE}{line}".encode())
            done.wait(1)
        os.write(_STDERR, _ERASE_LINE.encode())
