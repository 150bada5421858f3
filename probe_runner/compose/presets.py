"""Reads a config file, within limits, and names the file and the cause when it cannot."""

from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml.reader import Reader, ReaderError

from probe_runner.compose.overrides import MAX_DEPTH, needs_quotes
from probe_runner.errors import UsageError

MAX_BYTES = 64 * 1024
MAX_VALUES = 2000

_HINTS = {
    "\t": "Use spaces, not tabs.",
    "\xa0": "Replace the no-break space there with a plain one.",
    "```": "Remove the ``` lines.",
    "*": "Put quotes around a value that starts with *.",
}


def read_text(path: Path) -> str:
    """The file's text, without a byte order mark. PyYAML decodes it, as UTF-8 or UTF-16."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(
            f"{path} is larger than the limit of {MAX_BYTES // 1024} KiB for a config."
        )
    try:
        # The reader keeps the byte order mark, and ends the text with a NUL.
        return Reader(data).prefix(len(data)).strip("\ufeff\0")
    except ReaderError as error:
        raise _not_text(path, data, error) from None


def parse(path: Path, text: str, package: str) -> dict[str, Any]:
    """The file's keys as plain values. `package` is the dotted key that they will land under."""
    try:
        _check_size(path, text)
        root = yaml.compose(text, yaml.SafeLoader)
        if root is None or root.tag.endswith(":null"):
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(f"{path} holds no keys. Write one on each line, as in `level: L1`.")
        _quote_text(path, root, package)
        return OmegaConf.to_container(OmegaConf.create(yaml.serialize(root)))  # type: ignore[return-value]
    except yaml.MarkedYAMLError as error:
        raise _not_yaml(path, text, error) from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UsageError(f"{path}: {str(error).splitlines()[0]}.") from None


def _check_size(path: Path, text: str) -> None:
    """Refuse a document that is too deep, or would be too large once its aliases are expanded."""
    total = 0
    anchors: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            anchors[event.anchor] = MAX_VALUES + 1  # So a collection that holds itself is refused.
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            anchors[anchor] = total - before
        elif isinstance(event, yaml.NodeEvent):
            total += anchors.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise UsageError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.")
        if total > MAX_VALUES:
            raise UsageError(
                f"{path} holds more than the limit of {MAX_VALUES} keys and values, "
                "counting what its aliases expand to."
            )


def _quote_text(path: Path, node: yaml.Node, key: str) -> None:
    """Quote the values that YAML would change, such as `1.10`. `key` is the node's dotted key."""
    if isinstance(node, yaml.MappingNode):
        _check_keys(path, node)
        for name, value in node.value:
            # An option may be a mapping, whose names stay as typed too.
            if key.startswith("task."):
                _quote_text(path, name, key)
            if name.value != "defaults" and value.tag != "tag:yaml.org,2002:null":
                _quote_text(path, value, f"{key}.{name.value}".lstrip("."))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _quote_text(path, item, key)
    elif isinstance(node, yaml.ScalarNode) and needs_quotes(key, node.value):
        node.tag, node.style = "tag:yaml.org,2002:str", '"'


def _check_keys(path: Path, mapping: yaml.MappingNode) -> None:
    seen = set()
    for name, _ in mapping.value:
        where = f"{path}, line {name.start_mark.line + 1}"
        if not isinstance(name, yaml.ScalarNode):
            raise UsageError(f"{where}: a key must be a plain name.")
        if name.value in seen:
            raise UsageError(f"{where}: {name.value} is set twice. Keep one.")
        seen.add(name.value)


def _not_text(path: Path, data: bytes, error: ReaderError) -> UsageError:
    if error.encoding == "unicode":  # PyYAML decoded the file, but refuses one of its characters.
        return UsageError(
            f"{path} holds the character U+{error.character:04X}, which YAML does not allow. "
            "Remove it, or save the file as UTF-8."
        )
    line = data.count(b"\n", 0, error.position) + 1
    return UsageError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.")


def _not_yaml(path: Path, text: str, error: yaml.MarkedYAMLError) -> UsageError:
    mark = error.problem_mark
    if mark is None or isinstance(error, yaml.constructor.ConstructorError):
        return UsageError(f"{path} is not valid YAML: {error.problem}.")
    nearby = "".join(text.splitlines()[max(mark.line - 1, 0) : mark.line + 1])
    remedy = next((f" {hint}" for sign, hint in _HINTS.items() if sign in nearby), "")
    cause = ", ".join(filter(None, [error.context, error.problem]))
    return UsageError(f"{path}, line {mark.line + 1} is not valid YAML: {cause}.{remedy}")
