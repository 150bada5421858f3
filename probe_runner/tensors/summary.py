"""What is kept of a tensor, and the one line that shows it."""

from typing import NamedTuple


class Summary(NamedTuple):
    """A tensor's statistics.

    `num_inf` counts both signs. `min`, `max`, `mean` and `norm` are float64 over the finite values
    (magnitudes for complex), and None if there are none. `hash` and `sketch` follow the values in
    row-major order, whatever the strides and the device. `sketch` holds 64 float32: multiplied by
    `norm`, two sketches are about as far apart as the finite values of their tensors.
    """

    device: str
    dtype: str
    shape: tuple[int, ...]
    numel: int
    num_nan: int
    num_inf: int
    num_neg_inf: int
    num_zero: int
    min: float | None
    max: float | None
    mean: float | None
    norm: float | None
    hash: str
    sketch: bytes

    def __str__(self) -> str:
        words = [f"{self.dtype}[{', '.join(map(str, self.shape))}]", *self._values()]
        counts = {
            "NaN": self.num_nan,
            "+Inf": self.num_inf - self.num_neg_inf,
            "-Inf": self.num_neg_inf,
        }
        words += [f"{label}={count}!" for label, count in counts.items() if count]
        return " ".join(words if self.device == "cpu" else [*words, self.device])

    def __repr__(self) -> str:
        return f"<Summary {self}>"

    def _values(self) -> list[str]:
        if self.min is None:
            return [] if self.numel else ["empty"]
        if self.numel == 1:
            return [f"{self.min:.6g}"]
        if self.num_zero == self.numel:
            return ["all zeros"]
        spread = f"min={self.min:.4g} max={self.max:.4g} mean={self.mean:.4g} norm={self.norm:.4g}"
        return [spread, f"zeros={self.num_zero}"] if self.num_zero else [spread]
