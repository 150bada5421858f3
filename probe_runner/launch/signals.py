"""Catches the signals that ask a job to end, so that it still writes its report."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from probe_runner.launch.process_tree import WARNINGS

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Signals:
    """Inside the `with` block, signals are listed in `received` and end nothing by themselves.

    When the block ends, they are passed to the handlers that were set before it. That lets a sweep
    stop, and submitit requeue the job. A scheduler's warnings end nothing: they are listed in
    `warnings`, for the script.
    """

    def __init__(self, notify: Callable[[], None] = lambda: None) -> None:
        self.received: list[signal.Signals] = []
        self.warnings: list[signal.Signals] = []
        self._notify = notify
        # SIGUSR2 is how submitit ends a job at its time limit or pre-emption.
        self._ending = (*_ENDING, signal.SIGUSR2) if _under_submitit() else _ENDING
        self._raising: tuple[signal.Signals, ...] = ()
        self._before: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "Signals":
        if _can_handle():
            for number in {*self._ending, *WARNINGS}:
                # Under nohup, a hang-up stays ignored.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    self._before[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        for number in dict.fromkeys(self.received):
            handler = self._before[number]
            if callable(handler) and handler is not signal.default_int_handler:
                handler(number, None)

    @contextlib.contextmanager
    def raising(self, only: signal.Signals | None = None) -> Iterator[None]:
        """Inside this block, the first signal also raises KeyboardInterrupt."""
        self._raising = (only,) if only else self._ending
        try:
            yield
        finally:
            self._raising = ()

    @property
    def reason(self) -> str:
        return f"The job was interrupted by {(self.received or [signal.SIGINT])[0].name}."

    def _note(self, number: int, _: object) -> None:
        if number not in self._ending:
            self.warnings.append(signal.Signals(number))
            return
        self.received.append(signal.Signals(number))
        self._notify()
        if number in self._raising:
            self._raising = ()
            raise KeyboardInterrupt


@contextlib.contextmanager
def sparing_children() -> Iterator[None]:
    """Processes started here ignore submitit's SIGUSR2, which would kill them before they flush."""
    if not _under_submitit() or not _can_handle():
        yield
        return
    before = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR2, before)


def _under_submitit() -> bool:
    return "SUBMITIT_EXECUTOR" in os.environ


def _can_handle() -> bool:
    return threading.current_thread() is threading.main_thread()
