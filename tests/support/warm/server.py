"""Imports what is slow, and forks for each command. It ends when its stdin closes."""

import atexit
import contextlib
import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types

import numpy as np
import psutil
import torch

from probe_runner.tensors.cpu import load_kernels

SLOW = """
    torch._dynamo torch.distributed.run torch.distributed.fsdp torch.distributed.tensor.parallel
    pandas pyarrow.compute pyarrow.csv hydra jinja2 rich.table safetensors.torch
    probe_runner.attach.child probe_runner.observing probe_runner.plugin probe_runner.cli
"""


def next_command(listener):
    """Returns only in a forked process, with the connection that it is to serve."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return connection
        connection.close()
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    psutil.wait_procs(psutil.Process().children(), 5)
    os._exit(0)


def report_exit(connection, worker):
    """Send the worker's exit code. If the process that asked is killed, kill the worker too."""

    def kill_when_abandoned():
        with contextlib.suppress(OSError):
            connection.recv(1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    threading.Thread(target=kill_when_abandoned, daemon=True).start()
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % worker)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
    os._exit(0)


def become(request, received):
    """Take on the files, folder and environment of the process that asked."""
    above = [fcntl.fcntl(each, fcntl.F_DUPFD, max(request["files"]) + 300) for each in received]
    for each in received:
        os.close(each)
    for each, number in zip(above, request["files"], strict=True):
        os.dup2(each, number)
        os.close(each)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    worker, real_parent = os.getpid(), os.getppid
    os.getppid = lambda: request["parent"] if os.getpid() == worker else real_parent()
    torch.seed()
    np.random.seed()
    sys.path[:1] = os.environ["PYTHONPATH"].split(os.pathsep)
    sys.modules.pop("sitecustomize", None)
    importlib.import_module("sitecustomize")


def run(first, *rest):
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    if first == "-c":
        sys.argv, sys.path[:0] = [first, *rest[1:]], [""]
        exec(rest[0], vars(main))
    elif first.startswith("-"):
        sys.argv, sys.path[:0] = list(rest), [os.getcwd()]
        runpy._run_module_as_main(rest[0])
    else:
        main.__file__ = path = os.path.abspath(first)
        sys.argv, sys.path[:0] = [first, *rest], [os.path.dirname(path)]
        with open(path, "rb") as source:
            exec(compile(source.read(), path, "exec"), vars(main))


def exit_code(words):
    try:
        run(*words)
    except SystemExit as leaving:
        if not isinstance(leaving.code, int | None):
            print(leaving.code, file=sys.stderr)
            return 1
        return leaving.code or 0
    except BaseException as error:
        sys.last_value = error
        sys.excepthook(*sys.exc_info())
        return 1
    return 0


def serve():
    for name in SLOW.split():
        importlib.import_module(name)
    load_kernels()
    gc.freeze()
    connection = next_command(socket.socket(fileno=int(sys.argv[1])))
    received = socket.recv_fds(connection, 1, 250)[1]
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    if worker := os.fork():
        for each in received:
            os.close(each)
        report_exit(connection, worker)
    connection.close()
    become(request, received)
    code = exit_code(request["words"])
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(code)  # Tearing torch down would take most of a second.


if __name__ == "__main__":
    serve()
