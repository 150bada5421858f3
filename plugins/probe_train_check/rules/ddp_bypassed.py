"""A training forward through `.module`, after which DDP averages no gradients."""

import weakref
from dataclasses import dataclass

import torch
from torch.nn.parallel import DistributedDataParallel

from probe_runner.observing import Call, Site
from probe_runner.plugin import counted
from probe_train_check.facts.gradients import Applied
from probe_train_check.rule import OCCURRENCES, Rule


@dataclass
class _Wrapper:
    """`was_called` and `inner_site` cover the time since the model's last update."""

    was_called: bool = False
    inner_site: Site | None = None
    bypasses: int = 0
    first_step: int = 0


class DdpBypassed(Rule):
    kind = "ddp_bypassed"
    purpose = "A model that is wrapped in DDP trains through the wrapper."
    reason = "No model that is wrapped in DistributedDataParallel was trained."

    def start(self) -> None:
        self._wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, _Wrapper]
        self._wrappers = weakref.WeakKeyDictionary()
        self._updates = 0
        self.loop.follow(DistributedDataParallel, "__init__", after=self._built)
        self.loop.follow(DistributedDataParallel, "forward", before=self._called)

    def _built(self, _: None, wrapper: DistributedDataParallel, *__: object, **___: object) -> None:
        self._wrappers[wrapper] = _Wrapper()

    def _called(self, wrapper: DistributedDataParallel, *_: object, **__: object) -> None:
        self._wrappers.setdefault(wrapper, _Wrapper()).was_called |= torch.is_grad_enabled()

    def model_ran(self, call: Call) -> None:
        for wrapper, state in self._wrappers.items():
            if call.func is wrapper.module and torch.is_grad_enabled():
                state.inner_site = call.site

    def updated(self, applied: Applied) -> None:
        if not self._wrappers or not applied.passes:
            return
        updated = set(map(id, applied.parameters))
        by_hand = any(each.reduced_by_hand for each in applied.passes)
        for wrapper, state in self._wrappers.items():
            if any(id(each) in updated for each in wrapper.parameters()):
                self._updates += 1
                self.checked = f"The wrapper ran before each of {counted(self._updates, 'update')}."
                if not (state.was_called or by_hand):
                    self._bypassed(wrapper, state, min(applied.passes, key=lambda x: x.step).site)
                state.was_called, state.inner_site = False, None

    def _bypassed(self, wrapper: DistributedDataParallel, state: _Wrapper, backward: Site) -> None:
        if not state.bypasses:
            state.first_step = self.session.step
        state.bypasses += 1
        if state.bypasses != OCCURRENCES:
            return
        ranks = wrapper.process_group.size()
        harm = f"the {ranks} ranks drift apart" if ranks > 1 else "several ranks would drift apart"
        self.fail(
            "high" if ranks > 1 else "medium",
            state.inner_site or backward,
            f"In {OCCURRENCES} updates from step {state.first_step} on, the model was trained "
            f"without a call of its DDP wrapper. No gradients are averaged, so {harm}.",
            "Call the wrapper itself, not its .module or a method of that.",
            step=state.first_step,
        )
