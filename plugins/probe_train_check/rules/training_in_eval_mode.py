"""A validation that leaves the model in eval mode for the epochs after it."""

import weakref
from dataclasses import dataclass, field

from torch import Tensor, nn

from probe_runner.observing import Call, FunctionCall, Site, tensors_in
from probe_runner.plugin import counted
from probe_train_check.facts.gradients import Applied
from probe_train_check.facts.modes import (
    DROPPING,
    depends_on_mode,
    drop_rate,
    drops,
    is_frozen_batch_norm,
)
from probe_train_check.rule import OCCURRENCES, Rule, listed


@dataclass
class _History:
    """One model's modes.

    calls      the mode of each call with gradients since the model's last update
    evaluated  whether it has been evaluated since the script last set its mode
    """

    calls: set[bool] = field(default_factory=set)
    awaits_backward: bool = False
    evaluated: bool = False
    trained: bool = False
    first_step: int = 0
    updates_in_eval: int = 0


class TrainingInEvalMode(Rule):
    kind = "training_in_eval_mode"
    purpose = "A model with dropout or batch norm goes back to train mode after an evaluation."
    reason = "No model with dropout or batch norm was trained."
    ops = frozenset(DROPPING)

    def start(self) -> None:
        self._models: weakref.WeakKeyDictionary[nn.Module, _History] = weakref.WeakKeyDictionary()
        self._dropping: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._set_at: weakref.WeakKeyDictionary[nn.Module, Site] = weakref.WeakKeyDictionary()
        self.loop.follow(nn.Module, "train", before=self._mode_set)

    def _mode_set(self, module: nn.Module, *_: object, **__: object) -> None:
        if module._modules or module in self._models:
            self._set_at[module] = self.session.site()
        if history := self._models.get(module):
            history.evaluated = history.awaits_backward = False

    def function_ran(self, call: FunctionCall) -> None:
        module = call.module
        if module is not None and drop_rate(call) and module.training == drops(call):
            self._dropping.add(module)

    def model_ran(self, call: Call) -> None:
        model = call.func
        history = self._models.setdefault(model, _History())
        has_gradients = any(each.requires_grad for each in tensors_in(call.result))
        # A call with gradients is an evaluation too, if no backward follows it.
        if not model.training and (history.awaits_backward or not has_gradients):
            history.evaluated = True
        if not (model.training or has_gradients):
            self._part_evaluated(model)
        history.awaits_backward = has_gradients and not model.training
        if has_gradients:
            history.calls.add(model.training)

    def _part_evaluated(self, part: nn.Module) -> None:
        """A method such as `sample` evaluates a model through its layers, without calling it."""
        for model, history in self._models.items():
            if history.trained and not (model.training or history.evaluated or history.calls):
                history.evaluated = any(each is part for each in model.modules())

    def backward_begins(self, roots: list[Tensor]) -> None:
        for history in self._models.values():
            history.awaits_backward = False

    def updated(self, applied: Applied) -> None:
        updated = set(map(id, applied.parameters))
        for model, history in self._models.items():
            if history.calls and any(id(each) in updated for each in model.parameters()):
                self._model_updated(model, history)
                history.calls.clear()

    def _model_updated(self, model: nn.Module, history: _History) -> None:
        if not self.checked and self._layers(model):
            self.checked = "No update followed an evaluation without a return to train mode."
        if True in history.calls:
            history.trained = True
        elif history.evaluated and model in self._set_at:
            if not history.updates_in_eval:
                history.first_step = self.session.step
            history.updates_in_eval += 1
            if history.updates_in_eval == OCCURRENCES:
                self._report(model, history)

    def _layers(self, model: nn.Module) -> list[nn.Module]:
        return [each for each in model.modules() if depends_on_mode(each) or each in self._dropping]

    def _report(self, model: nn.Module, history: _History) -> None:
        layers = [x for x in self._layers(model) if not (x.training or is_frozen_batch_norm(x))]
        if not layers:
            return
        paths = [self.path(each) or type(each).__name__ for each in layers]
        named = [f"{x} ({type(each).__name__})" for x, each in zip(paths, layers, strict=True)]
        message = (
            f"After an evaluation, the model trains in eval mode from step {history.first_step} "
            f"on, which switches off {counted(len(layers), 'layer')}: {listed(named)}."
        )
        if not history.trained:
            message += " That is deliberate if it is meant to train without them from the start."
        self.fail(
            "high" if history.trained else "medium",
            self._set_at[model],
            message,
            "Call model.train() after the evaluation, or at the start of each epoch.",
            step=history.first_step,
            module=self.path(layers[0]),
        )
