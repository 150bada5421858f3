"""What the parent itself prints. A closed pipe or terminal changes no exit code."""

import os
import sys
from typing import TextIO

_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if code != 10}


def say(message: str) -> None:
    """A remark or a refusal, on stderr and so apart from the results."""
    _print(f"probe-runner: {message}", sys.stderr)


def show(text: str) -> None:
    _print(text, sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    printable = text.translate(_CONTROLS).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(printable, file=stream, flush=True)
    except OSError:  # Python would fail again as it flushes at exit, and exit 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
