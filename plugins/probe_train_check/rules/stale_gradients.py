"""A missing or misplaced `zero_grad`."""

from collections import Counter

from probe_runner.observing import Site
from probe_runner.plugin import counted
from probe_train_check.facts.gradients import Applied
from probe_train_check.rule import OCCURRENCES, Rule, listed


class StaleGradients(Rule):
    kind = "stale_gradients"
    purpose = "No optimizer applies the same backward pass twice."
    reason = "Fewer than two updates applied a gradient."

    def start(self) -> None:
        self._updates = 0
        self._repeats: Counter[Site] = Counter()

    def updated(self, applied: Applied) -> None:
        self._updates += bool(applied.parameters)
        if self._updates > 1:
            self.checked = f"{counted(self._updates, 'update')} applied only new gradients."
        if not applied.repeated:
            return
        self._repeats[applied.site] += 1
        if self._repeats[applied.site] == OCCURRENCES:
            names = self.names(parameter for parameter, _ in applied.repeated)
            steps = applied.repeated[0][1]
            others = f" So were those of {listed(names[1:], 2)}." if names[1:] else ""
            self.fail(
                "high",
                applied.site,
                f"The same gradient of {names[0]} was applied at steps {listed(steps, 4)}.{others}",
                "Call optimizer.zero_grad() once for each optimizer.step(), on each optimizer.",
                cause="A backward pass adds to .grad, and nothing cleared it after the update.",
                step=steps[1],
                parameters=names,
            )
