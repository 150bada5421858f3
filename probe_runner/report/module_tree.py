"""The module tree, with the findings marked on it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from markupsafe import escape

from probe_runner.report.listings import Budget
from probe_runner.report.text import printable
from probe_runner.results.findings import Finding

MAX_DEPTH = 24
NAME_LENGTH = 80

_NODE_MARKUP = 200  # Bytes.


@dataclass
class Node:
    """`findings` are the module's own, and `below` counts those of the modules inside it."""

    name: str
    class_name: str = ""
    findings: list[Finding] = field(default_factory=list)
    below: int = 0
    children: dict[str, "Node"] = field(default_factory=dict)


def module_tree(
    classes: Mapping[str, str], findings: Iterable[Finding], size: int
) -> tuple[Node, int]:
    """The root, and how many modules did not fit in `size` bytes. Those with findings go last."""
    marked: dict[str, list[Finding]] = {}
    for finding in findings:
        if isinstance(finding.module, str) and finding.module in classes:
            marked.setdefault(finding.module, []).append(finding)
    kept = _fitting([*marked, *classes], classes, Budget(size))
    root = Node("")
    for path in filter(kept.__contains__, classes):
        node = root
        for part in _parts(path):
            node.below += len(marked.get(path, ()))
            node = node.children.setdefault(part, Node(printable(part, NAME_LENGTH)))
        node.class_name = printable(classes[path], NAME_LENGTH)
        node.findings = marked.get(path, [])
    return root, len(classes) - len(kept)


def _fitting(paths: Iterable[str], classes: Mapping[str, str], budget: Budget) -> set[str]:
    kept: set[str] = set()
    nodes: set[tuple[str, ...]] = set()
    for path in dict.fromkeys(paths):
        parts = _parts(path)
        new = {parts[: depth + 1] for depth in range(len(parts))} - nodes
        names = [classes[path], *(node[-1] for node in new)]
        html = escape("".join(printable(name, NAME_LENGTH) for name in names))
        if not budget.spend(html, _NODE_MARKUP * len(new)):
            break
        kept.add(path)
        nodes |= new
    return kept


def _parts(path: str) -> tuple[str, ...]:
    return tuple(path.split(".", MAX_DEPTH)) if path else ()
