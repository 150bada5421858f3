"""What torch itself knows about an operation. Where it knows, that wins over the table."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch

from probe_runner.ops.info import OpInfo, op_info

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def function_info(op: str, family: str) -> OpInfo:
    """For a function of torch's API. Most have a kernel of the same name, which has the tags."""
    info = op_info(op, family)
    kernels = getattr(torch.ops.aten, info.name, None)
    overloads: list[str] = getattr(kernels, "overloads", list)()
    tags = {tag for each in overloads for tag in getattr(kernels, each).tags}
    return replace(info, pointwise=torch.Tag.pointwise in tags)


def is_custom(func: Any) -> bool:
    """Whether a function or kernel is a custom operator, or not torch's at all."""
    module = getattr(func, "__module__", None) or "torch"
    if module.startswith("torch._ops."):
        return module not in ("torch._ops.aten", "torch._ops.inductor") and "c10d" not in module
    return module.partition(".")[0] != "torch"


def kernel_info(kernel: Any) -> OpInfo:
    op = kernel.__name__.partition(".")[0]
    if not hasattr(kernel, "_schema"):  # A higher-order operator such as torch.cond.
        return OpInfo(op)
    # A custom kernel may be called `round` or `empty`, and do something else.
    info = OpInfo(op) if is_custom(kernel) else op_info(op, "Aten")
    role = "view" if _only_views(kernel) and info.role != "import" else info.role
    if role == "factory" and "Tensor" in kernel._overloadname:
        role = "compute"  # It reads values, as `linspace` does when its ends are tensors.
    return replace(
        info,
        role=role,
        in_place=any(position == 0 for position, _ in written_arguments(kernel)),
        pointwise=torch.Tag.pointwise in kernel.tags,
    )


@cache
def written_arguments(kernel: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that a kernel may write to."""
    schema = getattr(kernel, "_schema", None)
    if schema is None:
        return ()
    # SchemaInfo knows of writes that the schema hides, such as batch norm's running statistics.
    known = torch._C._SchemaInfo(schema)
    names = enumerate(argument.name for argument in schema.arguments)
    return tuple((position, name) for position, name in names if known.is_mutable(name))


def _only_views(kernel: Any) -> bool:
    # A composite kernel such as `to` is declared as a view, and yet may copy.
    return kernel.is_view and not kernel.has_kernel_for_dispatch_key(_COMPOSITE)
