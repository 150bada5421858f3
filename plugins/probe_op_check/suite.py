"""What a suite file imports to declare an operator's inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from probe_op_check.cases import shapes
from probe_op_check.cases.case import DTYPES
from probe_runner.plugin import UsageError, dtype_info, one_of

__all__ = ["OMITTED", "Scalar", "Suite", "Tensor"]

# As one of a keyword's alternatives: leave the keyword out, so that its default applies.
OMITTED = object()

_TENSOR_DTYPES = (*DTYPES, "bool", "uint8", "int8", "int16", "int32", "int64", "other")


@dataclass(frozen=True)
class Tensor:
    """A random tensor: standard normal, or uniform from `low` up to `high`.

    `high` may be a dimension's name, for indices. About a fifth of the elements are drawn from
    `including`. `dtype` is the case's unless it is given, and `other` is a float dtype that
    differs from the case's.
    """

    shape: str
    _: KW_ONLY
    dtype: str | None = None
    low: float | None = None
    high: float | str | None = None
    including: Sequence[float] = ()
    grad: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.shape, str):
            raise UsageError(f'The shape {self.shape!r} must be text, such as "B D".')
        shapes.parse(self.shape)
        if self.dtype is not None:
            name = dtype_info(str(self.dtype)).name
            object.__setattr__(self, "dtype", one_of("A Tensor's dtype", name, _TENSOR_DTYPES))
        if self.low is not None and self.high is None:
            raise UsageError(f"Tensor({self.shape!r}) has low but no high. Give both.")
        if isinstance(self.high, int | float) and not (self.low or 0) < self.high:
            raise UsageError(f"Tensor({self.shape!r}) has an empty range. Put low below high.")


@dataclass(frozen=True)
class Scalar:
    """A random Python number from `low` to `high`: an int if both are ints, else a float."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not self.low <= self.high:
            raise UsageError(f"{self} has an empty range. Put low below high.")


@dataclass(frozen=True, kw_only=True)
class Suite:
    """An operator, its reference, and how to call them.

    `inputs` are passed by position and `keywords` by name. Each is a Tensor, a Scalar, a constant,
    or a list of such alternatives. `rejected` maps a description to the arguments to replace for
    a call that must raise.
    """

    candidate: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    inputs: Mapping[str, Any]
    keywords: Mapping[str, Any] = field(default_factory=dict)
    rejected: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not callable(self.candidate) or not (self.reference is None or callable(self.reference)):
            raise UsageError("A Suite's candidate and reference must be functions or modules.")
        parts = (self.inputs, self.keywords, self.rejected)
        if not all(isinstance(part, Mapping) for part in parts):
            raise UsageError("A Suite's inputs, keywords and rejected must be dicts.")
        self._check_arguments()
        for description, changes in self.rejected.items():
            if not isinstance(changes, Mapping) or not set(changes) <= set(self.arguments):
                raise UsageError(f"rejected[{description!r}] must be a dict of declared arguments.")

    @property
    def arguments(self) -> dict[str, list[Any]]:
        """The alternatives of every argument."""
        declared = {**self.inputs, **self.keywords}
        return {name: each if isinstance(each, list) else [each] for name, each in declared.items()}

    def _check_arguments(self) -> None:
        for name, alternatives in self.arguments.items():
            if not str(name).isidentifier() or (name in self.inputs and name in self.keywords):
                raise UsageError(f"The argument {name!r} needs a Python name of its own.")
            if not alternatives:
                raise UsageError(f"{name} has no alternatives. For an empty list, write [[]].")
            if name in self.inputs and any(each is OMITTED for each in alternatives):
                raise UsageError(f"{name} is positional. Move it to keywords to use OMITTED.")
