"""Tells when torch.compile or torch.jit is tracing, so that our code stays out of their graph."""

import torch

_is_compiling = torch.compiler.is_compiling
_tracing_state = torch._C._get_tracing_state


def is_tracing() -> bool:
    return _is_compiling() or _tracing_state() is not None
