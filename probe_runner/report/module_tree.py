"""The module tree, with the findings marked on it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from markupsafe import escape

from probe_runner.report.page_tables import Budget
from probe_runner.report.text import printable
from probe_runner.results.findings import Finding

MAX_DEPTH = 24
NAME_LENGTH = 80

_BRANCH_MARKUP = 200  # The bytes of HTML around one branch.


@dataclass
class Branch:
    """`findings` are the module's own, and `below` counts those of the modules inside it."""

    name: str
    class_name: str = ""
    findings: list[Finding] = field(default_factory=list)
    below: int = 0
    children: dict[str, "Branch"] = field(default_factory=dict)


def module_tree(
    classes: Mapping[str, str], findings: Iterable[Finding], size: int
) -> tuple[Branch, int]:
    """The root, and how many modules did not fit in `size` bytes.

    Modules with findings are the last to be left out.
    """
    marked: dict[str, list[Finding]] = {}
    for finding in findings:
        if isinstance(finding.module, str) and finding.module in classes:
            marked.setdefault(finding.module, []).append(finding)
    kept = _fitting([*marked, *classes], classes, Budget(size))
    root = Branch("")
    for path in filter(kept.__contains__, classes):
        branch = root
        for part in _parts(path):
            branch.below += len(marked.get(path, ()))
            branch = branch.children.setdefault(part, Branch(printable(part, NAME_LENGTH)))
        branch.class_name = printable(classes[path], NAME_LENGTH)
        branch.findings = marked.get(path, [])
    return root, len(classes) - len(kept)


def _fitting(paths: Iterable[str], classes: Mapping[str, str], budget: Budget) -> set[str]:
    kept: set[str] = set()
    branches: set[tuple[str, ...]] = set()
    for path in dict.fromkeys(paths):
        parts = _parts(path)
        new = {parts[: depth + 1] for depth in range(len(parts))} - branches
        names = [classes[path], *(branch[-1] for branch in new)]
        html = escape("".join(printable(name, NAME_LENGTH) for name in names))
        if not budget.spend(html, _BRANCH_MARKUP * len(new)):
            break
        kept.add(path)
        branches |= new
    return kept


def _parts(path: str) -> tuple[str, ...]:
    return tuple(path.split(".", MAX_DEPTH)) if path else ()
