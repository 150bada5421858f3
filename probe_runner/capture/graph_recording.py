"""Tells when torch.compile or torch.jit is tracing, so that our code stays out of their graph."""

from typing import Any

import torch

_frames: Any = torch._C._dynamo.eval_frame
_is_compiling = torch.compiler.is_compiling
_tracing_state = torch._C._get_tracing_state


def is_tracing() -> bool:
    return _is_compiling() or _tracing_state() is not None


def never_compile(*functions: Any, nor_its_callees: bool = False) -> None:
    """Keep torch.compile from starting a graph in these functions.

    It compiles every Python frame that runs under a compiled call. A wrapper of ours would take
    the place of the user's function, and the script would get other graphs than in a bare run.
    """
    skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
    strategy = _frames._FrameExecStrategy(skip, skip if nor_its_callees else default)
    for function in functions:
        _frames.set_code_exec_strategy(function.__code__, strategy)


never_compile(is_tracing, nor_its_callees=True)
