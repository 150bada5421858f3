"""A task without an entrypoint that ends as it is told to. It makes sweeps cheap to test."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from probe_runner.plugin import Analysis, Finding, Task, UsageError, hookimpl


@dataclass
class Options:
    act: str = "pass"
    text: str = ""
    rate: float = 0.5
    anything: Any = None


@hookimpl
def probe_task():
    return Task("offline", Options, "Does as it is told.", needs_entrypoint=False)


@hookimpl
def probe_analyze(run, options):
    if options.act == "refuse":
        raise UsageError("Told to refuse.")
    if options.act == "crash":
        raise RuntimeError("Told to crash.")
    if options.act == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if options.act == "wait":
        Path(f"waiting{options.text}").touch()
        time.sleep(200)
    if options.act == "slow":
        time.sleep(4)
    found = [Finding("high", "told", "Told to find this.")] if options.act == "find" else []
    return Analysis(found)
