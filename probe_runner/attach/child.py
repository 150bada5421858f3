"""Runs the probe in a process of the command, from its `import torch` to its exit."""

import atexit
import os
import signal
import sys
import threading
import traceback
import unittest
from dataclasses import replace
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, NoReturn

from probe_runner.attach import RUN_VARIABLE, leave_test
from probe_runner.capture.user_files import is_own_file
from probe_runner.errors import StopRun
from probe_runner.job.environment import TEST_VARIABLE
from probe_runner.job.observation import Observation, current, forks_for_the_script, parents_step
from probe_runner.job.planning import stored_job
from probe_runner.store.run import Run
from probe_runner.store.writer import ProcessWriter

_in_unittest = False


def attach() -> None:
    if _observe(is_first=True):
        atexit.register(_close)
        os.register_at_fork(after_in_child=_observe_forked)
        _trim_tracebacks()
        _follow_unittest()
        if threading.current_thread() is threading.main_thread():
            _flush_on_termination()


def end_test() -> None:
    if (observation := current()) is not None and observation.state.status == "running":
        observation.end_test()


def restart_if_stopped() -> None:
    """After a stop that ended only one test, observe the next tests afresh."""
    if (observation := current()) is not None and observation.state.status == "stopped":
        observation.close(None)
        _observe(is_first=False)


def _follow_unittest() -> None:
    """Do for `python -m unittest` what `pytest_plugin.py` does for pytest."""
    run = unittest.TestCase.run

    def run_by_itself(case: unittest.TestCase, result: Any = None) -> Any:
        global _in_unittest
        if TEST_VARIABLE in os.environ:  # pytest is running it.
            return run(case, result)
        os.environ[TEST_VARIABLE], _in_unittest = case.id(), True
        case.addCleanup(end_test)
        try:
            return run(case, result)
        finally:
            restart_if_stopped()
            leave_test()
            _in_unittest = False

    setattr(unittest.TestCase, "run", run_by_itself)  # noqa: B010


def _observe(is_first: bool, first_step: int | None = None) -> bool:
    folder = Path(os.environ[RUN_VARIABLE])
    try:
        job = stored_job(Run(folder))
        if first_step is not None:
            job.settings = replace(job.settings, first_step=first_step)
        observation = Observation(job, folder, _stopping_error)
        observation.follows_forks = True
        observation.start(existing_objects=not is_first, reseed=is_first)
    except Exception:
        writer = ProcessWriter(folder, lambda state: None)
        writer.state.status, writer.state.error = "probe_failed", traceback.format_exc()
        writer.write_failure()
        return False
    return True


def _stopping_error(reason: str, abort: bool) -> BaseException:
    if _in_unittest:
        return AssertionError(f"probe_runner: {reason}")
    if TEST_VARIABLE in os.environ and "pytest" in sys.modules:
        return sys.modules["pytest"].fail.Exception(f"probe_runner: {reason}", pytrace=False)
    # A requested stop exits 0. torchrun would take any other code for a crash, and restart.
    return StopRun(0)


def _observe_forked() -> None:
    if forks_for_the_script() and _observe(is_first=False, first_step=parents_step()):
        # A forked process usually leaves through os._exit, which skips atexit.
        leave = os._exit

        def close_and_leave(status: int) -> NoReturn:
            try:
                _close()
            finally:
                leave(status)

        os._exit = close_and_leave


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
