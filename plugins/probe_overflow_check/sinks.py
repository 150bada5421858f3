"""The sinks: the loss, weights, buffers and outputs, where a bad value starts to do harm."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from probe_overflow_check.lineage import Lineage
from probe_overflow_check.metrics import Metrics
from probe_overflow_check.operands import Bad, badness, blamed_call
from probe_overflow_check.origins import Origins
from probe_overflow_check.trails import Kind, Labels, Trail
from probe_overflow_check.wider import WiderRun
from probe_runner.observing import Call, Session, Update, readable, unobserved

# Whether a tensor that holds this kind of bad value, from this trail, is harmed by it.
Matters = Callable[[Trail, Bad], bool]

_NUMBER = "a number read with .item()"


class Sinks:
    def __init__(
        self, session: Session, labels: Labels, lineage: Lineage, origins: Origins, wider: WiderRun
    ) -> None:
        self._session = session
        self._labels = labels
        self._origins = origins
        self._wider = wider
        self._outputs_without_backward: list[Trail] = []
        self._losses_unless_skipped: list[Trail] = []
        self._metrics = Metrics(lineage, origins)

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        self._origins.inference_only = False
        self._outputs_without_backward = []
        for root in roots:
            self._wider.reached(root, "the loss")
            self._metrics.trained_on(root)
        for root in roots if self._labels else ():
            trails = self._trails(root, _always if root.numel() == 1 else _spoils_a_result)
            # A penalty on scaled gradients overflows on the steps that a GradScaler then skips.
            self._losses_unless_skipped += [each for each in trails if _is_gradient(each)]
            self._origins.reached([each for each in trails if not _is_gradient(each)], "the loss")

    def after_update(self, update: Update) -> None:
        self._origins.updated(update.skipped)
        losses, self._losses_unless_skipped = self._losses_unless_skipped, []
        self._origins.reached([] if update.skipped else losses, "the loss")
        if not self._labels:
            return
        for parameter in update.parameters():
            if trails := self._trails(parameter, _spoils_a_weight):
                self._origins.reached(trails, self._parameter_name(parameter))
            for key, value in update.optimizer.state.get(parameter, {}).items():
                if isinstance(value, torch.Tensor):
                    self._check(value, f"the optimizer's {key}", _spoils_a_weight)

    def written(self, call: Call, tensor: torch.Tensor) -> None:
        """Check weights at once: no event follows a hand-written update or a moving average."""
        if call.phase == "backward" or call.module is not None:
            return
        optimizers = self._session.optimizers()
        if not optimizers:
            self._check_models()
        is_weight = (
            isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad and tensor.is_leaf
        )
        if is_weight and not (optimizers and call.phase == "optimizer"):
            self._check(tensor, "a parameter", _spoils_a_weight)

    def _check_models(self) -> None:
        for name, parameter in self._session.parameters().items():
            self._check(parameter, f"parameter {name}", _spoils_a_weight)
        for path, module in self._session.modules():
            self._check_buffers(path, module)

    def _check_buffers(self, path: str, module: torch.nn.Module) -> None:
        for name, buffer in module.named_buffers(path, recurse=False):
            trails = self._metrics.left_out_of(
                self._trails(buffer, _spoils_a_buffer), buffer, False
            )
            self._origins.reached(trails, f"buffer {name}")

    def after_module(self, call: Call) -> None:
        if not (self._labels or self._wider.stretches):
            return
        self._check_buffers(call.module or "", call.func)
        if call.phase != "forward" or _is_nested(call):
            return
        for _, tensor in call.outputs:
            self._wider.reached(tensor, "the model's output")
        # A module without parameters, such as a loss, may pass on NaN labels to be masked later.
        is_model = next(call.func.parameters(), None) is not None
        trails = []
        for _, tensor in call.outputs:
            spoiling = self._trails(tensor, _spoils_a_result)
            if not is_model:
                spoiling = [each for each in spoiling if each.birth.kind is Kind.ACCIDENT]
                spoiling = self._metrics.left_out_of(
                    spoiling, tensor, not self._origins.inference_only
                )
            elif self._origins.inference_only and not torch.is_grad_enabled():
                for trail in self._trails(tensor, _is_nan_constant):
                    self._origins.constant_in_output(trail.birth)
            trails += spoiling
        # Wait for the step's end if a later part of the model, or a loss, may still mask the value.
        if torch.is_grad_enabled() or call.module:
            self._outputs_without_backward = self._labels.ranked(
                self._outputs_without_backward + trails
            )
        else:
            self._origins.reached(trails, "the model's output")

    def number_read(self, call: Call) -> None:
        """A validation loss starts no backward, so it shows only when `.item()` reads it."""
        tensor = call.args[0]
        self._wider.reached(tensor, _NUMBER)
        if not isinstance(call.result, float):
            return
        if math.isfinite(call.result):
            self._metrics.read_finite(tensor)
            return
        trails = self._metrics.left_out_of(self._trails(tensor, _spoils_a_number), tensor, True)
        if tensor.requires_grad or not all(each.birth.is_empty_ratio for each in trails):
            self._origins.reached(trails, _NUMBER)
        else:
            self._origins.reached(self._metrics.read_undefined(tensor, trails), _NUMBER)

    def step_end(self) -> None:
        self._origins.reached(self._metrics.unexplained(), _NUMBER)
        outputs, self._outputs_without_backward = self._outputs_without_backward, []
        self._origins.reached(outputs, "the model's output")
        losses, self._losses_unless_skipped = self._losses_unless_skipped, []
        self._origins.reached(losses, "the loss")
        # A script can assign a bad tensor to a parameter or buffer without running a kernel.
        if self._labels and self._origins.unsettled:
            self._check_models()

    def run_end(self, failed_arguments: Iterable[Any]) -> None:
        for argument in failed_arguments:
            if isinstance(argument, torch.Tensor):
                self._check(argument, "a call that then raised", _spoils_a_result)
        crash = self._session.crash
        if crash is not None and _is_about_numbers(crash) and not self._origins.found:
            suspects = [trail for trail in self._labels.alive() if self._is_recent(trail)]
            sink = f"a crash ({type(crash).__name__})"
            self._origins.reached(self._labels.ranked(suspects)[:1], sink)
        if self._origins.inference_only and crash is None:
            self._check_unmasked_results()
        self._origins.finish()

    def _check_unmasked_results(self) -> None:
        """Assume that an accident in a model's code reached its output, unless it was absorbed.

        No event shows what `model.encode(x)` returns, or what an object of the user's holds.
        """
        for birth in list(self._origins.unabsorbed.values()):
            unmasked = birth.absorbed_by is None and _spoils_a_result(Trail(birth), birth.bad)
            if unmasked and birth.in_model and not self._origins.has_harmed(birth):
                self._origins.reached([Trail(birth)], "the model's output")

    def _is_recent(self, trail: Trail) -> bool:
        birth = trail.birth
        unplanned = birth.kind is Kind.DATA and trail.computed or not birth.routine
        if birth.kind > Kind.DATA or not unplanned or birth.absorbed_by is not None:
            return False
        return birth.call.step == self._session.step

    def _check(self, tensor: torch.Tensor, sink: str, matters: Matters) -> None:
        self._origins.reached(self._trails(tensor, matters), sink)

    def _trails(self, tensor: torch.Tensor, matters: Matters) -> list[Trail]:
        values = readable(tensor)
        if values is None or not (trails := self._labels.get(values)):
            return []
        try:
            with unobserved():
                bad = badness(self._session, values)
        except torch.AcceleratorError:  # A kernel tripped an assert, so only the labels are left.
            return [trail for trail in trails if matters(trail, trail.birth.bad)]
        return [trail for trail in trails if bad and matters(trail, bad)]

    def _parameter_name(self, parameter: torch.Tensor) -> str:
        if self._origins.full:
            return "a parameter"
        named = self._session.parameters().items()
        return next(
            (f"parameter {name}" for name, each in named if each is parameter), "a parameter"
        )


def _is_nested(call: Call) -> bool:
    parent = call.parent
    while parent is not None and parent.kind != "module":
        parent = parent.parent
    return parent is not None


def _is_about_numbers(crash: BaseException) -> bool:
    """Whether a NaN can explain the crash. It cannot explain a wrong shape, for example."""
    words = r"nan|\binf\b|finite|converge|diverge|between 0 and 1|constraint|singular|invalid"
    words += "|device-side assert"
    by_type = isinstance(crash, AssertionError | ArithmeticError | torch.linalg.LinAlgError)
    return by_type or re.search(words, str(crash), re.IGNORECASE) is not None


def _is_gradient(trail: Trail) -> bool:
    return trail.birth.phase == "backward"


def _always(trail: Trail, bad: Bad) -> bool:
    return True


def _is_nan_constant(trail: Trail, bad: Bad) -> bool:
    birth = trail.birth
    return birth.kind is Kind.DELIBERATE and bad == birth.bad == Bad.NAN and not trail.computed


def _spoils_a_weight(trail: Trail, bad: Bad) -> bool:
    """A parameter may hold -inf from the start, as a CRF's forbidden transitions do."""
    birth = trail.birth
    if trail.was_gradient or birth.kind is Kind.RECEIVED:
        return True
    # Data first seen in an update is a gradient edited outside torch, or loaded optimizer state.
    entered_update = birth.kind is Kind.DATA and birth.call.phase == "optimizer"
    return (birth.kind is Kind.ACCIDENT or entered_update) and bad != Bad.NEGATIVE


def _spoils_a_result(trail: Trail, bad: Bad) -> bool:
    """Outputs and buffers may hold masks, log-probabilities, sentinels and missing labels."""
    birth = trail.birth
    if birth.kind is Kind.ACCIDENT:
        expected = birth.routine or _makes_log_probabilities(birth.call)
        return bad != Bad.NEGATIVE or not expected
    if birth.kind is Kind.DELIBERATE:
        return trail.computed and bad == Bad.NAN
    log_probabilities = bad == Bad.NEGATIVE and birth.bad in (Bad.NEGATIVE, Bad.NONE)
    return trail.computed and not log_probabilities and birth.kind is not Kind.UNINITIALISED


def _makes_log_probabilities(call: Call) -> bool:
    """They are natural logs. -Inf from log2 or log10, as in decibels, is a fault."""
    info = blamed_call(call).info
    return info.logarithmic and info.name not in ("log2", "log10")


def _spoils_a_buffer(trail: Trail, bad: Bad) -> bool:
    return trail.birth.kind is not Kind.DELIBERATE and _spoils_a_result(trail, bad)


def _spoils_a_number(trail: Trail, bad: Bad) -> bool:
    """Gradients do not count: scripts log their norm even on steps that a GradScaler skips."""
    birth = trail.birth
    if trail.was_gradient or birth.kind > Kind.DATA:
        return False
    if bad == Bad.NAN:
        return _spoils_a_result(trail, bad)
    return not birth.routine and birth.call.op != "exp"  # An early perplexity may overflow.
