"""What a rule is: the facts that it may be told, and how it gives its verdict."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from probe_runner.observing import Call, FunctionCall, Site
from probe_runner.plugin import Finding, is_installed, site_details
from probe_train_check.facts.batches import Epoch
from probe_train_check.facts.experiments import Budget
from probe_train_check.facts.forward import Forward
from probe_train_check.facts.gradients import Applied, Clip, Pass

if TYPE_CHECKING:
    from probe_train_check.loop import Loop

# Once or twice can be a warm-up, a last partial batch or a recovery. More often is the loop itself.
OCCURRENCES = 3


class Rule:
    """A rule overrides the methods for the facts that it needs.

    kind      the kind of its findings
    purpose   what holds if it passes
    ops       the torch functions that `function_ran` gets; None for all of them
    checked   what it has checked, in words. While that is empty, the rule is not applicable
    reason    why it is not applicable
    gap       what it should have checked and could not. That also becomes a note in the report
    """

    kind: ClassVar[str]
    purpose: ClassVar[str]
    ops: ClassVar[Collection[str] | None] = ()
    checked = ""
    reason = ""
    gap = ""

    def __init__(self, loop: "Loop") -> None:
        self.loop = loop
        self.session = loop.session
        self.findings: dict[object, Finding] = {}
        self.start()

    def start(self) -> None:
        """Set up the rule's state, and follow the functions that only it needs."""

    def function_ran(self, call: FunctionCall) -> None: ...

    def model_ran(self, call: Call) -> None:
        """An outermost module with parameters has returned. It is `call.func`."""

    def layer_ran(self, call: Call) -> None:
        """An outermost module without parameters has returned, such as a loss or a dropout."""

    def batch_drawn(self, epoch: Epoch, batch: Any) -> None: ...

    def backward_begins(self, roots: list[Tensor]) -> None: ...

    def pass_discarded(self, lost: Pass, cleared_at: Site) -> None: ...

    def clipped(self, clip: Clip) -> None: ...

    def updated(self, applied: Applied) -> None: ...

    def forward_recorded(self, forward: Forward, budget: Budget) -> None:
        """A few times early in the run, after the backward pass: the moment for experiments."""

    def review(self) -> None:
        """Judge what needs the run so far. It is called ever more rarely, and at the end."""

    def fail(
        self,
        severity: str,
        site: Site,
        message: str,
        remedy: str,
        *,
        step: int | None = None,
        module: str | None = None,
        key: object = None,
        **details: Any,
    ) -> None:
        """Report a finding. It replaces this rule's earlier one at that site, or with that key.

        Without a `step`, the fault is one of the code that is there from the first step on.
        """
        file, line = own_line(site)
        finding = Finding(
            severity, self.kind, message, step=self.loop.first_step if step is None else step,
            module=module or None, file=file, line=line,
            details={**site_details(file, line, site.stack), "remedy": remedy, **details},
        )  # fmt: skip
        key = (file, line) if key is None else key
        self.findings[key] = finding
        self.session.report(finding, (self.kind, key))

    def has_failed_at(self, site: Site) -> bool:
        return own_line(site) in self.findings

    def retract(self, key: object = None) -> None:
        """Take back the finding with this key, or all of them."""
        for each in list(self.findings) if key is None else {key} & set(self.findings):
            del self.findings[each]
            self.session.retract((self.kind, each))

    def names(self, parameters: Iterable[Tensor]) -> list[str]:
        known = {id(each): name for name, each in self.session.parameters().items()}
        return [known.get(id(each), f"a {list(each.shape)} tensor") for each in parameters]

    def path(self, module: nn.Module | None) -> str | None:
        return next((path for path, each in self.session.modules() if each is module), None)


def own_line(site: Site) -> tuple[str | None, int | None]:
    """Under a trainer, the line to change is the script's and not the library's."""
    own = (frame[:2] for frame in site.stack if not is_installed(frame[0]))
    return next(own, (site.file, site.line))


def listed(items: Sequence[object], limit: int = 3) -> str:
    words = [str(each) for each in items[:limit]]
    if len(items) > limit:
        words.append(f"{len(items) - limit:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def is_sampled(count: int) -> bool:
    """Whether to look at the values of the count-th call: the 1st, 2nd, 4th, 8th and so on."""
    return count & (count - 1) == 0
