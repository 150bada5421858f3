"""Has the warm server run this process's command, and then ends as that command did."""

import contextlib
import json
import os
import signal
import socket
import sys

# They need no torch, or look after the real process tree.
COLD = ("process_tree.py", "resource_tracker")
PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def open_files():
    numbers = []
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # One was the listing's own.
            os.fstat(number)
            numbers.append(number)
    return numbers


def hand_over(words):
    files = open_files()
    request = {"words": words, "files": files, "parent": os.getppid()}
    request |= {"environment": dict(os.environ), "folder": os.getcwd()}
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["WARM_SERVER"])
    socket.send_fds(connection, [b"!"], files)
    connection.sendall(json.dumps(request).encode() + b"\n")
    replies = connection.makefile()
    worker = int(replies.readline())
    for number in files:
        os.close(number)  # Otherwise a pipe would stay open after the command has closed it.
    for name in PASSED_ON:
        signal.signal(getattr(signal, name), lambda number, _: pass_on(worker, number))
    code = int(replies.readline())
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def pass_on(worker, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, number)


def main():
    words = sys.orig_argv[1:]
    while words and words[0] in ("-u", "-B"):
        del words[0]
    is_plain = words and (words[0] in ("-c", "-m", "-um") or not words[0].startswith("-"))
    if is_plain and not any(name in word for name in COLD for word in words[:2]):
        hand_over(words)


# The server's workers import this file again, after the probe's own sitecustomize.
if "WARM_SERVER" in os.environ and "torch" not in sys.modules:
    main()
