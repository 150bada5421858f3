"""Runs the probe in a process of the command, from its `import torch` to its exit."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from types import FrameType, TracebackType

from probe_runner.attach import RUN_VARIABLE
from probe_runner.capture.user_files import is_own_file
from probe_runner.errors import StopRun
from probe_runner.job.observation import Observation, current
from probe_runner.job.planning import stored_job
from probe_runner.store.run import Run
from probe_runner.store.writer import ProcessWriter


def attach() -> None:
    if _observe(forked=False):
        atexit.register(_close)
        multiprocessing.util.register_after_fork(attach, _observe_forked)
        _trim_tracebacks()
        if threading.current_thread() is threading.main_thread():
            _flush_on_termination()


def _observe(forked: bool) -> bool:
    folder = Path(os.environ[RUN_VARIABLE])
    try:
        # A requested stop exits 0. torchrun would take any other code for a crash, and restart.
        observation = Observation(stored_job(Run(folder)), folder, lambda *_: StopRun(0))
        observation.start(existing_objects=forked, reseed=not forked)
    except Exception:
        writer = ProcessWriter(folder, lambda state: None)
        writer.state.status, writer.state.error = "probe_failed", traceback.format_exc()
        writer.write_state()
        return False
    return True


def _observe_forked(_: object) -> None:
    # A DataLoader's worker, which runs `_worker_loop`, is not observed.
    target = getattr(multiprocessing.current_process(), "_target", None)
    if getattr(target, "__name__", "") != "_worker_loop" and _observe(forked=True):
        # A forked process leaves through os._exit, which skips atexit.
        multiprocessing.util.Finalize(None, _close, exitpriority=0)


def _close() -> None:
    if (observation := current()) is not None:
        if signal.getsignal(signal.SIGTERM) is _on_termination:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # So that it cannot cut the flush short.
        observation.close(getattr(sys, "last_value", None))


def _flush_on_termination() -> None:
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_termination)


def _on_termination(number: int, frame: FrameType | None) -> None:
    if signal.getsignal(number) is not _on_termination:
        return  # The script's own handler called this one, so the script decides what follows.
    # Slurm, torchrun and the parent each send SIGTERM. A second must not cut the flush short.
    signal.signal(number, signal.SIG_IGN)

    def flush_and_die() -> None:
        if (observation := current()) is not None:
            observation.close(KeyboardInterrupt())
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)

    if (observation := current()) is None:
        flush_and_die()
    else:
        observation.between_handlers(flush_and_die)


def _trim_tracebacks() -> None:
    """Show the script's own traceback, without the frames that the probe's wrappers add to it."""
    show = sys.excepthook

    def show_trimmed(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        error.__traceback__ = _without_own_frames(trace)
        show(kind, error, error.__traceback__)

    sys.excepthook = show_trimmed


def _without_own_frames(trace: TracebackType | None) -> TracebackType | None:
    entries = []
    while trace is not None:
        entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        if not is_own_file(entry.tb_frame.f_code.co_filename):
            trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace
