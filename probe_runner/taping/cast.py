"""Names a step's models, weights and optimizers, so that a later run of the script finds them."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from probe_runner.capture.events import weights_of
from probe_runner.capture.module_paths import class_name, unwrapped
from probe_runner.capture.tracker import Tracker
from probe_runner.taping.entries import Held, contents
from probe_runner.taping.tape import Tape


class Cast:
    """A model is named by its class and its place among those of that class, as in `Net#0`.

    Those that were called come first, in that order, and then the others from the newest.

    `modules` and `weights` are named by their model and path. A weight outside any model is named
    by its place in the optimizers, and then on the tape.
    """

    def __init__(self, tracker: Tracker, tape: Tape) -> None:
        owners, entries = tracker.paths.owners, tape.steps_to_run()
        used = [each for entry in entries for each in (entry.func, *contents(entry.arguments))]
        called = [unwrapped(each) for each in used if isinstance(each, nn.Module)]
        everyone = [unwrapped(each) for each in owners.outermost()]
        is_root = set(map(id, everyone))
        roots = [each for _, each in tracker.paths.modules() if id(each) in is_root]
        roots += [owners.outermost_holder(each) for each in _once(called)]
        were_called = {id(unwrapped(each)) for each in roots}
        self.optimizers = tracker.optimizers_in_use()
        self.models: dict[str, nn.Module] = {}
        counts: Counter[str] = Counter()
        for model in _once([unwrapped(each) for each in roots + everyone[::-1]]):
            self.models[f"{class_name(model)}#{counts[class_name(model)]}"] = model
            counts[class_name(model)] += 1
        self.called = [name for name, each in self.models.items() if id(each) in were_called]
        self.modules: dict[str, nn.Module] = {}
        self.weights: dict[str, torch.Tensor] = {}
        for name, model in self.models.items():
            self.modules |= {_plain(path): each for path, each in model.named_modules(prefix=name)}
            self.weights |= {_plain(path): each for path, each in model.named_parameters(name)}
        trained = [each for opt in self.optimizers for each in weights_of(opt)]
        held = [each.tensor for each in used if isinstance(each, Held) and each.is_weight]
        known = set(map(id, self.weights.values()))
        loose = [each for each in _once(trained + held) if id(each) not in known]
        self.weights |= {f"weight#{index}": each for index, each in enumerate(loose)}
        things = [*self.modules.items(), *self.weights.items()]
        self.names = {id(thing): name for name, thing in reversed(things)}


def model_of(name: str) -> str:
    return name.partition(".")[0]


def _plain(path: str) -> str:
    """The same path whether or not a part of the model is compiled or checkpointed."""
    return path.replace("._orig_mod", "").replace("._checkpoint_wrapped_module", "")


def _once(things: list[Any]) -> list[Any]:
    return list({id(each): each for each in things}.values())
