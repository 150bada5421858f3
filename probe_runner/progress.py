"""Tells a user at a terminal what a long wait is for."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

PATIENCE_SECONDS = 2

_STDERR = 2
_ERASE_LINE = "\r\x1b[K"


# The waits that are open, outermost first. The innermost is shown.
_labels: list[str] = []


@contextlib.contextmanager
def waiting(what: str) -> Iterator[Callable[[float], None]]:
    """If the block takes long, show `what` and the seconds so far, in a line that is erased.

    The function that it yields takes the share of the work that is done.
    """
    depth = len(_labels)

    def advance(share: float) -> None:
        _labels[depth] = f"{what}, {share:.0%}"

    done = threading.Event()
    ticker = threading.Thread(target=_tick, args=(done,), daemon=True)
    _labels.append(what)
    if depth == 0 and os.isatty(_STDERR):
        ticker.start()
    try:
        yield advance
    finally:
        done.set()
        if ticker.is_alive():
            ticker.join()
        _labels.pop()


def _tick(done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(PATIENCE_SECONDS):
        return
    with contextlib.suppress(OSError):
        while not done.is_set():
            line = f"probe-runner: {_labels[-1]} ({time.monotonic() - start:.0f} s)"
            os.write(_STDERR, f"{_ERASE_LINE}{line}".encode())
            done.wait(1)
        os.write(_STDERR, _ERASE_LINE.encode())
