"""Deliberately wrong operators, each as a suite named for its fault."""

import ctypes
import os
import time

import torch

from probe_op_check.suite import Suite, Tensor

ROWS = {"x": Tensor("B D")}
BIASED = {"x": Tensor("B D"), "bias": Tensor("D")}


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, upstream):
            return backward(upstream, *ctx.saved_tensors)

    return Function.apply


def doubled(x):
    return x * 2


def row_sums(x):
    return x.sum(-1)


def assumes_contiguous(x):
    return x.as_strided(x.shape, (x.shape[1], 1)) * 2


def sums_in_its_own_dtype(x):
    total = x.new_zeros(x.shape[0])
    for column in x.unbind(-1):
        total = total + column
    return total


def segfaults_on_one_row(x):
    if x.shape[0] == 1:
        ctypes.string_at(0)  # The crash.
    return x * 2


def exits_on_no_columns(upstream, x):
    return os._exit(7) if x.shape[1] == 0 else upstream * 2


def hangs_on_one_column(x):
    if x.shape == (3, 1):
        time.sleep(600)  # The hang.
    return x * 2


def _rows(candidate, reference=doubled, **more):
    return Suite(candidate=candidate, reference=reference, inputs=ROWS, **more)


_unsummed = with_backward(torch.add, lambda g, x, bias: (g, g[:1].sum(0)))
_all_ones = with_backward(doubled, lambda g, x: torch.full_like(g, 2))

gradient = Suite(candidate=_unsummed, reference=torch.add, inputs=BIASED)
gradient_alone = Suite(candidate=_unsummed, inputs=BIASED)
ignores_upstream = _rows(_all_ones)
detached = Suite(candidate=lambda x, bias: x + bias.detach(), reference=torch.add, inputs=BIASED)
stride = _rows(assumes_contiguous)
stride_alone = _rows(assumes_contiguous, None)
accumulation = _rows(sums_in_its_own_dtype, row_sums)
accumulation_alone = _rows(sums_in_its_own_dtype, None)
through_half = _rows(lambda x: x.half().to(x.dtype) * 2)
slightly_off = _rows(lambda x: x * 2.0001)
tiny_values = _rows(lambda x: x * 2e-8, lambda x: x * 1e-8)
wrong_at_size_one = _rows(lambda x: x * (2.5 if x.shape[1] == 1 and x.element_size() == 2 else 2))
wrong_tail = _rows(lambda x: x * 2 * (torch.arange(x.shape[1]) < 40))
tanh_gelu = _rows(torch.nn.GELU("tanh"), torch.nn.functional.gelu)
nan_gradient = _rows(lambda x: torch.where(x > 0, x.sqrt(), 0), lambda x: x.clamp(min=0).sqrt())
shape = _rows(lambda x: (x * 2).squeeze())
dtype = _rows(lambda x: x.float() * 2)
second_output = _rows(lambda x: (x * 2, x.sum(-1) + 1), lambda x: (x * 2, x.sum(-1)))
in_place = _rows(lambda x: x.mul_(2))
in_place_for_inference = _rows(lambda x: x * 2 if x.requires_grad else x.mul_(2))
in_place_upstream = _rows(with_backward(doubled, lambda g, x: g.mul_(2)))
accepts_anything = _rows(doubled, rejected={"a vector": {"x": Tensor("D")}})
segfault = _rows(segfaults_on_one_row)
exits = _rows(with_backward(doubled, exits_on_no_columns))
