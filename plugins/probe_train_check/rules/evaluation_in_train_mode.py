"""Dropout that `eval()` does not switch off, or an evaluation without `eval()`."""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from probe_runner.observing import Call, FunctionCall, Site, tensors_in
from probe_runner.plugin import counted
from probe_train_check.facts.gradients import Applied
from probe_train_check.facts.marks import Marks, results
from probe_train_check.facts.modes import DROPPING, depends_on_mode, drop_rate, drops
from probe_train_check.rule import Rule

_READING = frozenset(
    {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__format__", "__repr__"}
)
_RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
# This many calls in a row on one input are samples of the dropout, and no evaluation.
MIN_SAMPLES = 5


class _Active(NamedTuple):
    """A call that acted as in training. Batch norm and recurrent layers have no `rate`."""

    module: nn.Module
    op: str
    rate: float | None
    site: Site


@dataclass(eq=False)
class _Suspect:
    """The calls from one line that ran without gradients, in train mode."""

    site: Site
    step: int
    layer: str
    calls: int = 0
    was_read: bool = False
    was_trained_on: bool = False


class EvaluationInTrainMode(Rule):
    kind = "evaluation_in_train_mode"
    purpose = "An evaluation runs without dropout and without batch statistics."
    reason = "No model was evaluated."
    ops = None

    def start(self) -> None:
        self._active: dict[int, _Active] = {}  # By the id of each layer of the running model.
        self._suspects: dict[Site, _Suspect] = {}
        self._derived: Marks[_Suspect] = Marks()
        self._last_input: weakref.ref[Tensor] | None = None
        self._samples = 0

    def function_ran(self, call: FunctionCall) -> None:
        module = call.module
        if module is not None and _is_active(call) and id(module) not in self._active:
            rate = drop_rate(call) if call.op in DROPPING else None
            self._active[id(module)] = _Active(module, call.op, rate, self.session.site())
        if suspects := self._derived.among(call):
            learns = any(each.requires_grad for each in results(call))
            for suspect in suspects:
                suspect.was_read |= call.op in _READING
                suspect.was_trained_on |= learns
            if not learns:
                self._derived.pass_on(call, suspects[0])

    def model_ran(self, call: Call) -> None:
        model, active = call.func, list(self._active.values())
        self._active.clear()
        if not model.training:
            self.checked = "Nothing dropped values in eval mode."
            if dropping := [each for each in active if each.rate]:
                self._count_samples(call)
                self._check_dropout(model, dropping)
        elif not torch.is_grad_enabled():
            self.checked = self.checked or "No result of dropout or batch statistics was a metric."
            if in_mode := [each.module for each in active if each.module.training]:
                self._suspect(call, in_mode[0])

    def layer_ran(self, call: Call) -> None:
        self._active.clear()

    def _count_samples(self, call: Call) -> None:
        for given in tensors_in((call.args, call.kwargs))[:1]:
            is_same = self._last_input is not None and self._last_input() is given
            self._last_input, self._samples = weakref.ref(given), self._samples * is_same + 1

    def _check_dropout(self, model: nn.Module, active: list[_Active]) -> None:
        # A layer that was set to train on its own is deliberate, as for Monte Carlo dropout.
        reached = set(map(id, model.modules()))
        is_sampling = self._samples == MIN_SAMPLES
        for module, op, rate, site in active:
            is_known = self.has_failed_at(site) and not is_sampling
            if is_known or (module.training and id(module) in reached):
                continue
            message = f"{op} drops {rate:.0%} of its values in eval mode."
            remedy = "Pass training=self.training."
            if module.training:
                message += f" eval() cannot reach this {type(module).__name__}: no model holds it."
                remedy = "Make it an attribute of the model in __init__, or put it in a ModuleList."
            elif op == "scaled_dot_product_attention":
                remedy = "Pass dropout_p=p if self.training else 0.0."
            if is_sampling:
                message += " That is deliberate if the repeated calls on one input are samples."
            severity, path = "medium" if is_sampling else "high", self.path(module)
            self.fail(severity, site, message, remedy, step=self.session.step, module=path)

    def _suspect(self, call: Call, layer: nn.Module) -> None:
        suspect = self._suspects.get(call.site)
        if suspect is None:
            name = f"{self.path(layer) or 'the model'} ({type(layer).__name__})"
            suspect = self._suspects[call.site] = _Suspect(call.site, call.step, name)
        suspect.calls += 1
        for tensor in tensors_in(call.result):
            self._derived[tensor] = suspect

    def updated(self, applied: Applied) -> None:
        self._active.clear()
        self._derived.clear()
        self._samples = 0

    def review(self) -> None:
        for suspect in self._suspects.values():
            if suspect.was_read and not suspect.was_trained_on:
                self.fail(
                    "medium",
                    suspect.site,
                    f"The model ran {counted(suspect.calls, 'time')} without gradients but in "
                    f"train mode, with {suspect.layer} active, and the script read the result. "
                    "That is deliberate if it is a training metric, or sampling with dropout.",
                    "Call model.eval() before the evaluation, and model.train() after it.",
                    step=suspect.step,
                    key=suspect,
                )
            else:
                self.retract(suspect)


def _is_active(call: FunctionCall) -> bool:
    if call.op == "batch_norm":
        return bool(call.kwargs.get("training")) and call.args[1] is not None
    if call.op in _RECURRENT and isinstance(call.module, nn.RNNBase):
        return call.module.training and depends_on_mode(call.module)
    return call.op in DROPPING and drops(call)
