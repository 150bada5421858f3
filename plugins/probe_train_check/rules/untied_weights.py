"""Weights that were tied, and that a move or a load has parted."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from probe_runner.observing import Site, readable
from probe_runner.plugin import counted
from probe_train_check.facts.marks import Marks
from probe_train_check.rule import Rule

Slot = tuple[weakref.ref[nn.Module], str]


@dataclass
class _Tie:
    slots: tuple[Slot, Slot]
    site: Site
    parted_at: Site | None = None

    def parameters(self) -> list[Tensor]:
        return [each for each in map(_in_slot, self.slots) if each is not None]

    def is_parted(self) -> bool:
        found = self.parameters()
        return len(found) == 2 and found[0] is not found[1]


class UntiedWeights(Rule):
    kind = "untied_weights"
    purpose = "Weights that were tied are still one tensor in training."
    reason = "No weights were tied while the probe ran."

    def start(self) -> None:
        self._first_slots: Marks[Slot] = Marks()
        self._ties: list[_Tie] = []
        self._loading = False
        self.loop.follow(nn.Module, "register_parameter", after=self._registered)
        self.loop.follow(nn.Module, "load_state_dict", before=self._load_begins, after=self._moved)
        for name in ("to", "to_empty"):
            self.loop.follow(nn.Module, name, after=self._moved)

    def _load_begins(self, *_: Any, **__: Any) -> None:
        self._loading = True

    def _moved(self, *_: Any, **__: Any) -> None:
        self._loading = False
        for tie in self._ties:
            if tie.parted_at is None and tie.is_parted():
                tie.parted_at = self.session.site()

    def _registered(self, _: None, module: nn.Module, name: str, param: Tensor | None) -> None:
        if self._loading:
            return
        # The script has chosen what this slot holds, so an earlier tie ends on purpose.
        self._ties = [
            tie
            for tie in self._ties
            if all(
                held() is not None and (held() is not module or x != name) for held, x in tie.slots
            )
        ]
        if param is None:
            return
        slot, first = (weakref.ref(module), name), self._first_slots.get(param)
        if first is not None and _in_slot(first) is param:
            if first[0]() is not module or first[1] != name:
                self._ties.append(_Tie((first, slot), self.session.site()))
        else:
            self._first_slots[param] = slot

    def backward_begins(self, roots: list[Tensor]) -> None:
        self._loading = False  # A load that raised has no end.
        if self._ties:
            self.checked = f"{counted(len(self._ties), 'tie')} held."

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
                f"{first} and {second} were tied on line {tie.site.line}. They are now two tensors "
                f"of {both[0].numel():,} values, and each gets a gradient of its own.",
                "Tie them again after to_empty(), to() or load_state_dict(assign=True), and before "
                "the optimizer is built.",
                module=second.rpartition(".")[0],
            )


def _in_slot(slot: Slot) -> Tensor | None:
    module = slot[0]()
    return None if module is None else module._parameters.get(slot[1])
