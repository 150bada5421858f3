"""The ways to change a call's inputs that should hardly change its result."""

from functools import cache

import torch
from torch import Tensor

from probe_free_benchmark.subject import Subject, is_float, raised
from probe_runner.observing import Skip
from probe_runner.plugin import dtype_info, is_mask_constant

# A prime, so that the pattern of signs never lines up with a tensor's rows.
_PERIOD = 32_749
_BITS_AS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Perturbation:
    """The base class is the perturbation `no_change`, which only copies the inputs."""

    name = "no_change"
    is_noise = False

    def require(self, subject: Subject) -> None:
        """Raise Skip if the call cannot be judged in this way."""

    def precision(self, subject: Subject) -> str | None:
        """The precision to raise the call to, if any."""
        return None

    def apply(self, subject: Subject, number: int) -> Tensor:
        """A perturbed copy of one input."""
        return subject.inputs[number].clone()

    def aligned(self, tensor: Tensor) -> Tensor:
        """Takes elements from the original's order to the rerun's, or back."""
        return tensor


class AddNoise(Perturbation):
    name = "add_noise"
    is_noise = True

    def __init__(self) -> None:
        self._draws = 0

    def apply(self, subject: Subject, number: int) -> Tensor:
        tensor = subject.inputs[number]
        if not is_float(tensor):
            return tensor.clone()
        # Autocast rounds a float32 input first, which would wipe out noise of float32's size. So
        # a single op gets noise in the precision that it computes in. A module may use the input
        # before any rounding, so it gets noise in the input's own precision.
        eps = dtype_info(tensor.dtype if subject.composite else subject.precision).eps
        self._draws += 1
        # Operands start with opposite signs, or two scalars would move together half of the time.
        start = _starts(number % 2 == 0)[self._draws * 7919 % 10_000]
        return _scaled(tensor, _factors(tensor.dtype, eps, tensor.device), start)


class BitNoise(Perturbation):
    name = "bit_noise"
    is_noise = True

    def apply(self, subject: Subject, number: int) -> Tensor:
        tensor = subject.inputs[number].clone()
        if is_float(tensor):
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            real.view(_BITS_AS[real.element_size()]).bitwise_xor_(real.isfinite() & (real != 0))
        return tensor


class ImprovePrecision(Perturbation):
    name = "improve_precision"

    def require(self, subject: Subject) -> None:
        if subject.wider is None:
            raise Skip("no dtype is finer than float64")
        if not subject.is_portable():
            raise Skip("it would draw other random numbers")

    def precision(self, subject: Subject) -> str | None:
        return subject.wider

    def apply(self, subject: Subject, number: int) -> Tensor:
        tensor = subject.inputs[number]
        return tensor.to(raised(tensor.dtype, subject.wider), copy=True)


class ChangeValue(Perturbation):
    """Reverses every dimension of every input, so that broadcast operands still line up."""

    name = "change_value"

    def require(self, subject: Subject) -> None:
        if not subject.is_symmetric():
            raise Skip("its result depends on where an element is")

    def apply(self, subject: Subject, number: int) -> Tensor:
        return self.aligned(subject.inputs[number])

    def aligned(self, tensor: Tensor) -> Tensor:
        return tensor.flip(list(range(tensor.dim())))


class ToCpu(Perturbation):
    name = "to_cpu"

    def require(self, subject: Subject) -> None:
        if subject.rerun.draws and not all(tensor.is_cpu for tensor in subject.inputs):
            raise Skip("it would draw other random numbers")

    def apply(self, subject: Subject, number: int) -> Tensor:
        return subject.inputs[number].to("cpu", copy=True)


class InexactOnly(Perturbation):
    """Noise that leaves out the values that carry no rounding error: masks, labels, positions."""

    def __init__(self, noise: Perturbation) -> None:
        self._noise = noise

    def apply(self, subject: Subject, number: int) -> Tensor:
        tensor, noisy = subject.inputs[number], self._noise.apply(subject, number)
        # A solver rounds its own intermediate values, however exact its matrix is.
        if not is_float(tensor) or tensor.is_complex() or subject.info.solves:
            return noisy
        spared = torch.zeros_like(tensor, dtype=torch.bool)
        if number not in subject.inexact:
            # Large values are whole numbers whether or not they are exact.
            limit = 2.0 ** (dtype_info(tensor.dtype).fraction_bits - 2)
            spared = (tensor == tensor.round()) & (tensor.abs() <= limit)
        if subject.composite or subject.info.takes_masks:
            spared |= is_mask_constant(tensor)
        return torch.where(spared, tensor, noisy, out=noisy)


UNCHANGED = Perturbation()


def by_name() -> dict[str, Perturbation]:
    known = (AddNoise(), BitNoise(), ImprovePrecision(), ChangeValue(), UNCHANGED, ToCpu())
    return {each.name: each for each in known}


def with_random_signs(tensor: Tensor) -> Tensor:
    return _scaled(tensor, _signs().to(tensor.device, tensor.dtype), 0)


def _scaled(tensor: Tensor, factors: Tensor, start: int) -> Tensor:
    """`tensor` times the repeating `factors`, in the same memory layout."""
    result = torch.empty_like(tensor)
    source = tensor if result.stride() == tensor.stride() else result.copy_(tensor)
    count = tensor.numel()
    rows, rest = divmod(count, _PERIOD)
    pieces = [((rows, _PERIOD), (_PERIOD, 1), 0), ((rest,), (1,), count - rest)]
    for shape, strides, offset in pieces[0 if rows else 1 :]:
        piece = source.as_strided(shape, strides, source.storage_offset() + offset)
        out = result.as_strided(shape, strides, offset)
        torch.mul(piece, factors[start : start + shape[-1]], out=out)
    return result


@cache
def _signs() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        signs = torch.randint(2, (_PERIOD,), generator=generator, device="cpu") * 2 - 1
        return signs.repeat(2)


@cache
def _starts(positive: bool) -> list[int]:
    return ((_signs()[:_PERIOD] > 0) == positive).nonzero().flatten().tolist()


@cache
def _factors(dtype: torch.dtype, eps: float, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return (1 + _signs().double() * eps).to(dtype).to(device)
