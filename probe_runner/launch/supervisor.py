"""Runs a job's command to its end, and says how it ended."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from probe_runner.attach import child_environment
from probe_runner.errors import UsageError
from probe_runner.job.verdict import Ending
from probe_runner.launch.command import search_path, starts_ranks
from probe_runner.launch.output import OutputRelay
from probe_runner.launch.process_tree import ProcessTree
from probe_runner.launch.signals import Signals, sparing_children
from probe_runner.launch.size_forecast import SizeForecast
from probe_runner.progress import waiting
from probe_runner.report.text import counted
from probe_runner.store import folders

# Slurm kills 30 s after its SIGTERM by default, and the report needs some of that.
SIGNAL_SECONDS = 15
STOP_SECONDS = 10

_TICK = 0.1
_INTERRUPTIONS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def supervise(
    command: Sequence[str],
    folder: Path,
    log: Path,
    signals: Signals,
    peer_lost: Callable[[], bool] = lambda: False,
    forecasts: bool = True,
) -> Ending:
    """When this returns, no process of the command is left."""
    with OutputRelay(log) as relay, ProcessTree() as tree:
        try:
            with sparing_children():
                child = _start(command, folder, relay)
        except OSError as error:
            return Ending("failed", f"{command[0]} could not be started: {error.strerror}.")
        tree.start_watchdog(child.pid)
        forecast = SizeForecast(folder, forecasts)
        notes = _wait(child, tree, signals, _HangWatch(folder, peer_lost), forecast)
        code = child.poll()
    child.poll()
    forecast.say_when_known(now=True)
    ending = Ending("interrupted", signals.reason) if signals.received else _ending(code)
    ending.notes = [*notes, *relay.notes]
    return ending


def _start(command: Sequence[str], folder: Path, relay: OutputRelay) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        command,
        env={"PYTHONUNBUFFERED": "1", **child_environment(folder), "PATH": search_path()},
        stdout=relay.ends[0],
        stderr=relay.ends[-1],
        close_fds=False,  # The script may need what the shell opened, as in `--config <(...)`.
        # On a terminal the command stays in our process group, or it could not read the keyboard.
        start_new_session=_foreground_group() is None,
    )


def _wait(
    child: "subprocess.Popen[bytes]",
    tree: ProcessTree,
    signals: Signals,
    watch: "_HangWatch",
    forecast: SizeForecast,
) -> list[str]:
    """Return once the command has ended or has to be ended, with notes for the report."""
    while not signals.received:
        if _ended(child, _TICK):
            left = tree.stragglers()
            note = f"The command left {counted(left, 'process')} running, now ended."
            return [note] if left else []
        tree.reap()
        while signals.warnings:
            if not tree.all_were_sent(number := signals.warnings.pop(0)):
                _warn(child, number)
        forecast.say_when_known()
        if cause := watch.hangs_after():
            return [f"The command made no progress after {cause}, so it was ended."]
    with waiting("waiting for the script to end; a second Ctrl-C kills it"):
        return _interrupt(child, tree, signals)


def _warn(child: "subprocess.Popen[bytes]", number: int) -> None:
    """A launcher such as torchrun would die of a scheduler's warning, so its ranks get it."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(child.pid)
        for each in process.children() if starts_ranks(process.cmdline()) else [process]:
            each.send_signal(number)


def _interrupt(child: "subprocess.Popen[bytes]", tree: ProcessTree, signals: Signals) -> list[str]:
    _pass_on(child, signals.received[0])
    deadline = time.monotonic() + SIGNAL_SECONDS
    while time.monotonic() < deadline and signals.received.count(signal.SIGINT) < 2:
        if _ended(child, _TICK):
            return []
    # After a single Ctrl-C the command has had no SIGTERM yet. It is not killed here, because
    # leaving the ProcessTree sends it one, which lets it flush its data.
    if signals.received != [signal.SIGINT]:
        tree.kill()
    return ["The command did not end at the signal, so it was killed."]


def _ended(child: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode is not None


def _pass_on(child: "subprocess.Popen[bytes]", received: signal.Signals) -> None:
    if received != signal.SIGINT:
        child.send_signal(signal.SIGHUP if received == signal.SIGHUP else signal.SIGTERM)
    elif _foreground_group() is None:
        with contextlib.suppress(ProcessLookupError):
            # The whole group gets it, as from a terminal, since a shell does not forward SIGINT.
            os.killpg(child.pid, signal.SIGINT)
    elif _foreground_group() != os.getpgrp():  # In the foreground, it got the Ctrl-C itself.
        child.send_signal(signal.SIGINT)


def _foreground_group() -> int | None:
    """The process group that our terminal's Ctrl-C goes to, or None without a terminal."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno())
    except OSError:
        return None


def _ending(code: int | None) -> Ending:
    if code == 0:
        return Ending()
    if code is None:
        return Ending("failed", "The command hung and was ended.")
    if code > 0:
        return Ending("failed", f"The command exited with code {code}.")
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    if -code in _INTERRUPTIONS:
        return Ending("interrupted", f"The command was interrupted by {name}.")
    hint = " The system may have run out of memory." if -code == signal.SIGKILL else ""
    return Ending("failed", f"The command was killed by {name}.{hint}")


class _HangWatch:
    """Notices when ranks hang, waiting in a collective for a rank that has stopped or failed.

    They count as hung when none has written its state for much longer than the slowest step took.
    """

    def __init__(self, folder: Path, peer_lost: Callable[[], bool]) -> None:
        self._folder = folder
        self._peer_lost = peer_lost
        self._looked = self._changed = time.monotonic()
        self._progress: tuple[str | None, int] = (None, 0)
        self._slowest_step = 0.0

    def hangs_after(self) -> str | None:
        """What made a rank leave, if the others have hung since. Otherwise None."""
        now = time.monotonic()
        if now - self._looked < 1:
            return None
        self._looked = now
        cause = self._cause()
        # Until a rank has left, only rank 0 is timed: there may be hundreds, on a shared disk.
        progress = (cause, self._last_write(every_rank=cause is not None))
        if progress != self._progress:
            if self._progress[1]:
                self._slowest_step = max(self._slowest_step, now - self._changed)
            self._progress, self._changed = progress, now
        return cause if now - self._changed > STOP_SECONDS + 2 * self._slowest_step else None

    def _cause(self) -> str | None:
        with contextlib.suppress(OSError, UsageError):  # A failed read must not end the job.
            if folders.stop_requested(self._folder):
                return "the task stopped the run"
            if self._peer_lost():
                return "another node failed"
        return None

    def _last_write(self, every_rank: bool) -> int:
        try:
            return folders.last_progress(self._folder, every_rank)
        except OSError:
            return self._progress[1]
