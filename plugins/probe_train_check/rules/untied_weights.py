"""Weights that were tied, and that a move or a load has parted."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from probe_runner.observing import Site, readable
from probe_runner.plugin import counted
from probe_train_check.facts.marks import Marks
from probe_train_check.rule import Rule


class _Slot(NamedTuple):
    """The place of a parameter in a module."""

    module: weakref.ref[nn.Module]
    name: str

    def parameter(self) -> Tensor | None:
        module = self.module()
        if module is None or self.name not in module._parameters:
            return None
        return module._parameters[self.name]

    def is_same(self, other: "_Slot") -> bool:
        return self.module() is other.module() and self.name == other.name


@dataclass
class _Tie:
    """`site` is where the script made it or, in a model that was copied, where it was found."""

    slots: tuple[_Slot, _Slot]
    site: Site
    parted_at: Site | None = None

    def parameters(self) -> list[Tensor]:
        return [each for each in map(_Slot.parameter, self.slots) if each is not None]

    def exists(self) -> bool:
        return len(self.parameters()) == 2

    def is_parted(self) -> bool:
        found = self.parameters()
        return len(found) == 2 and found[0] is not found[1]


class UntiedWeights(Rule):
    kind = "untied_weights"
    purpose = "Weights that were tied are still one tensor in training."
    reason = "No weights were tied while the probe ran."

    def start(self) -> None:
        self._first_slots: Marks[_Slot] = Marks()
        self._ties: list[_Tie] = []
        self._is_moving = False
        self.loop.follow(nn.Module, "register_parameter", after=self._registered)
        for name in ("to", "to_empty", "load_state_dict"):
            self.loop.follow(nn.Module, name, before=self._move_begins, after=self._moved)

    def _move_begins(self, model: nn.Module, *_: Any, **__: Any) -> None:
        self._note_slots(model)  # A copied or unpickled model has registered nothing.
        self._is_moving = True

    def _moved(self, _: Any, model: nn.Module, *__: Any, **___: Any) -> None:
        self._is_moving = False
        self._note_slots(model)
        for tie in self._ties:
            if tie.parted_at is None and tie.is_parted():
                tie.parted_at = self.session.site()

    def _registered(self, _: None, module: nn.Module, name: str, param: Tensor | None) -> None:
        if self._is_moving:
            return
        # The script has chosen what this slot holds, so an earlier tie ends on purpose.
        slot = _Slot(weakref.ref(module), name)
        self._ties = [x for x in self._ties if x.exists() and not any(map(slot.is_same, x.slots))]
        self._note_slot(slot)

    def _note_slots(self, model: nn.Module) -> None:
        for module in model.modules():
            for name in list(module._parameters.keys()):
                self._note_slot(_Slot(weakref.ref(module), name))

    def _note_slot(self, slot: _Slot) -> None:
        if (parameter := slot.parameter()) is None:
            return
        first = self._first_slots.get(parameter)
        if first is None or first.parameter() is not parameter:
            self._first_slots[parameter] = slot
        elif not any(map(slot.is_same, [first, *(x for tie in self._ties for x in tie.slots)])):
            self._ties.append(_Tie((first, slot), self.session.site()))

    def backward_begins(self, roots: list[Tensor]) -> None:
        self._is_moving = False  # A move that raised has no end.
        if ties := sum(tie.exists() for tie in self._ties):
            self.checked = f"{counted(ties, 'tie')} held."

    def review(self) -> None:
        for tie in self._ties:
            both = tie.parameters()
            if not tie.is_parted() or not all(self.loop.ledger.account(x).steps for x in both):
                continue
            values = [readable(each) for each in both]
            if len({each is not None and each.data_ptr() for each in values}) == 1:
                continue
            first, second = self.names(both)
            self.fail(
                "high",
                tie.parted_at or tie.site,
                f"{first} and {second} were one tensor at line {tie.site.line}. They are now two, "
                f"of {both[0].numel():,} values, and each gets a gradient of its own.",
                "Tie them again after to_empty(), to() or load_state_dict(assign=True), and before "
                "the optimizer is built.",
                module=second.rpartition(".")[0],
            )
