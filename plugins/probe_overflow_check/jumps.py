"""Finds jumps: finite results that are far larger than anything that went in."""

import torch

from probe_overflow_check.messages import located
from probe_overflow_check.operands import blamed_op, scalars_of
from probe_overflow_check.trails import OpSite
from probe_runner.observing import Call, Session, readable
from probe_runner.plugin import Finding, is_mask_constant

# Of an input with more elements than this, the first row is tried before the whole.
_ROW_FIRST_FROM = 4096
# The large values in the results of these ops are bounds or fillers that the script chose.
_WRITE_CONSTANTS = ("nan_to_num", "clamp", "clamp_min", "clamp_max", "index_fill", "threshold")


class Jumps:
    """One large enough input rules a jump out, so the inputs are tried from the cheapest on.

    Most inputs are recent outputs, whose norms the lineage gives as hints. A write through a raw
    pointer makes a hint stale, so a hint never reports a jump, and says nothing about NaN or Inf.
    """

    def __init__(self, session: Session, threshold: float) -> None:
        self._session = session
        self._readings = session.readings
        self.threshold = threshold
        self._findings: dict[OpSite, Finding] = {}
        self._unreported: set[OpSite] = set()

    def check(self, call: Call, output_norm: float, hinted_norm: float) -> None:
        needed = output_norm / self.threshold  # An input of this norm rules a jump out.
        if hinted_norm >= needed:
            return
        if needed <= 1 and _grows_small_values(call) or _is_intermediate(call):
            return
        overwritten = call.memo or {}
        norms = [each.norm for each in overwritten.values()]
        if max(norms, default=0) >= needed:
            return
        intact = [readable(tensor) for slot, tensor in call.inputs if slot not in overwritten]
        inputs = [values for values in intact if values is not None]
        rows = (each[0] for each in inputs if each.numel() > _ROW_FIRST_FROM)
        if (inputs or norms) and not any(self._readings.wide_norm(row) >= needed for row in rows):
            self._measure(call, inputs, norms)

    def _measure(self, call: Call, inputs: list[torch.Tensor], norms: list[float]) -> None:
        """Read the inputs in full. `norms` has those of the inputs that the call overwrote."""
        outputs = [values for _, t in call.outputs if (values := readable(t)) is not None]
        if call.phase == "forward" and not call.written:
            outputs = outputs[:1]  # The rest are side results, such as a norm layer's 1/std.
        output_norm = max(map(self._readings.wide_norm, outputs), default=0.0)
        for values in sorted(inputs, key=torch.numel):
            norms.append(self._readings.wide_norm(values))
            if not output_norm > self.threshold * norms[-1]:
                return
        largest = max(norms)
        ratio = output_norm / largest if largest else output_norm
        if ratio > self.threshold and not self._applies_mask_constant(call, outputs[0]):
            self._found(call, largest, output_norm, ratio)

    def _applies_mask_constant(self, call: Call, output: torch.Tensor) -> bool:
        """Whether this is `(1 - mask) * -1e9`, `mask * 1e9`, or a bound that stands for Inf."""
        op = call.info.name
        if op in _WRITE_CONSTANTS:
            return True
        has_constant = any(is_mask_constant(-abs(value)) for value in scalars_of(call))
        if op not in ("mul", "add", "sub", "rsub") or not has_constant:
            return False
        low, high = self._readings.extremes(output)
        values = self._readings.real_values(output)
        two_valued = bool(((values == low) | (values == high)).all())
        return two_valued and (is_mask_constant(low) and high <= 0 or low == 0)

    def _found(self, call: Call, input_norm: float, output_norm: float, ratio: float) -> None:
        op_site = call.site.file, call.site.line, blamed_op(call), call.phase
        if op_site not in self._findings:
            message = (
                f"{blamed_op(call)} raised the norm from {input_norm:.3g} to {output_norm:.3g}."
            )
            finding = located("medium", "jump", message, call, self._session.settings.level)
            finding.details.update(
                count=0, ratio=ratio, input_norm=input_norm, output_norm=output_norm
            )
            self._findings[op_site] = finding
        self._findings[op_site].details["count"] += 1
        self._unreported.add(op_site)

    def report(self) -> None:
        for op_site, finding in self._findings.items() if self._unreported else ():
            self._session.report(finding, ("jump", op_site))
        self._unreported.clear()


def _is_intermediate(call: Call) -> bool:
    """Whether this is a step of a well-known formula, which scales the result down again."""
    if call.phase == "optimizer":
        return not any(tensor.requires_grad for _, tensor in call.written)
    if call.op == "pow" and not isinstance(call.args[0], torch.Tensor):
        return call.args[0] >= 1e3  # A rotary embedding's base: the power of a large constant.
    return call.op == "pow" and call.forward is not None and call.forward.op == "rsqrt"


def _grows_small_values(call: Call) -> bool:
    """Normalising, clipping and Adam divide by small numbers, and end at usual sizes.

    So do `exp`, `cos`, `1 - x` and every other op that does not take zero to zero.
    For such calls, the result's norm must itself pass the threshold to count as a jump.
    """
    info = call.info
    scales = info.name in ("mul", "div", "reciprocal") or info.multiplies or info.convolves
    return call.phase != "forward" or not scales
