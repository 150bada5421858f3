"""Prints the probe's own output. No character and no closed pipe can make that fail."""

import contextlib
import os
import sys
from typing import TextIO

_CONTROLS = {code: f"\\x{code:02x}" for code in [*range(32), *range(127, 160)] if code != 10}


def say(message: str) -> None:
    """Print a remark or a refusal on stderr, apart from the results."""
    write(f"probe-runner: {message}\n".translate(_CONTROLS), sys.stderr)


def show(text: str) -> None:
    """Print plain text on stdout, with its control characters escaped."""
    write(f"{text}\n".translate(_CONTROLS), sys.stdout)


def write(text: str, stream: TextIO | None) -> None:
    """Write text that may hold colour codes, escaping only what the stream cannot encode."""
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except (OSError, ValueError):
        # The reader has left, as `| head` does. Python flushes the stream again at exit, and
        # would replace our exit code with 120 if that failed too.
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
