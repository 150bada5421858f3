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
        preempting = _submitits_signal()
        self._ending = (*_ENDING, preempting) if preempting else _ENDING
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
    """Processes started here ignore submitit's signal, which would kill them before they flush."""
    preempting = _submitits_signal()
    if not preempting or not _can_handle():
        yield
        return
    before = signal.signal(preempting, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(preempting, before)


def _submitits_signal() -> signal.Signals | None:
    """The signal with which submitit ends this job at its time limit or pre-emption, if any."""
    if "SUBMITIT_EXECUTOR" not in os.environ:
        return None
    return signal.Signals["SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")]


def _can_handle() -> bool:
    return threading.current_thread() is threading.main_thread()
