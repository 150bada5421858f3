"""Quotes the values in overrides, so that they stay as they were typed.

Hydra and YAML read `1.10` as a number and hand back `1.1`, and Hydra's grammar refuses `=`, `~`
and non-ASCII letters. So such values are quoted first. A key that wants a number still gets one,
because its type converts the text.
"""

import re

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from probe_runner.config.secrets import without_secrets
from probe_runner.errors import UsageError

MAX_DEPTH = 16

TEXT_KEYS = (
    "entrypoint",
    "args",
    "scope",
    "include",
    "exclude",
    "ignore",
    "output_dir",
    "run_id",
    "replay",
)

_BOOLEANS = ("true", "false", "yes", "no", "on", "off")
_NULLS = ("null", "~", "")
_NUMBER = re.compile(r"[-+]?([0-9.][0-9a-fA-F_.:xXoO+-]*|\.?inf|\.?nan)", re.IGNORECASE)
_BARE = re.compile(r"[A-Za-z0-9_/+.%*@?|:-]*")
_QUOTED = re.compile(r"""\s*("(\\.|[^"\\])*"|'(\\.|[^'\\])*')\s*""", re.DOTALL)
_ESCAPE = re.compile(r"\\([\\()\[\]{}:=, \t])")
_FUNCTION = re.compile(r"(range|glob|interval|sort|shuffle|tag|int|float|str|bool)\(.*\)")


def needs_quotes(key: str, text: str) -> bool:
    """Whether the unquoted value of this dotted key could be changed by being parsed."""
    root = key.split(".")[0]
    if root == "args":
        return True
    if root in TEXT_KEYS:
        return text.lower() not in _NULLS
    if root in ("task", "steps", "ranks", "seed") and _NUMBER.fullmatch(text):
        return not _is_plain_number(text)
    return root == "task" and text.lower() in _BOOLEANS


def unquoted(value: object) -> object:
    """Parse a value that was quoted here after all, for an option that takes several types."""
    if isinstance(value, str) and needs_quotes("task", value):
        return OmegaConf.create(f"value: {value}").value
    return value


def with_quotes(override: str) -> str:
    """The override with each value quoted that Hydra would change or refuse."""
    prefixed_key, equals, value = override.partition("=")
    key = prefixed_key.lstrip("+~")
    if not equals or (key == "args" and not value.strip()):
        return f"{prefixed_key}=[]" if equals else override
    return f"{prefixed_key}={_sequence(key, value, 0)}"


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def as_typed(override: str) -> str:
    """An override for display: without secrets, or the `++` and quotes that Hydra needed."""
    text = re.sub(r"'([\w/+.%*@?|:=~-]+)'", r"\1", override.removeprefix("++"))
    # The arguments may also be inside an option, as in `task.vary={args:[...]}`.
    if match := re.fullmatch(r"(.*?\bargs[=:] ?\[)(.*)(\].*)", text):
        return match[1] + ",".join(without_secrets(match[2].split(","))) + match[3]
    return text


def _is_plain_number(text: str) -> bool:
    try:
        return text == str(float(text) if "." in text else int(text))
    except ValueError:
        return False


def _sequence(key: str, text: str, depth: int) -> str:
    if depth > MAX_DEPTH:
        raise _too_deep(key)
    return ",".join(_element(key, piece.strip(), depth) for piece in _pieces(key, text))


def _element(key: str, text: str, depth: int) -> str:
    if text.startswith("[") and text.endswith("]"):
        return f"[{_sequence(key, text[1:-1], depth + 1)}]" if text[1:-1].strip() else "[]"
    if text.startswith("choice(") and text.endswith(")"):
        return f"choice({_sequence(key, text[7:-1], depth + 1)})"
    if text.startswith("{") and text.endswith("}") and key not in TEXT_KEYS:
        pairs = [
            _pair(key, piece, depth + 1) for piece in _pieces(key, text[1:-1]) if piece.strip()
        ]
        return f"{{{','.join(pairs)}}}"
    if _QUOTED.fullmatch(text) or _FUNCTION.fullmatch(text):
        return text
    if _BARE.fullmatch(text) and not needs_quotes(key, text):
        return text
    return quoted(_ESCAPE.sub(r"\1", text))


def _pair(key: str, text: str, depth: int) -> str:
    name, _, value = (part.strip() for part in text.partition(":"))
    if needs_quotes(key, name):
        raise UsageError(
            f"{key}: Hydra would respell the name {name}, and takes no quotes there. "
            "Put this mapping in a preset file."
        )
    return f"{name}:{_element(key, value, depth)}"


def _pieces(key: str, text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    pieces, start, position, depth = [], 0, 0, 0
    while position < len(text):
        starts_value = position == 0 or text[position - 1] in ",[({:"
        in_quotes = _QUOTED.match(text, position) if starts_value else None
        if skipped := in_quotes or _ESCAPE.match(text, position):
            position = skipped.end()
            continue
        depth = max(0, depth + (text[position] in "[({") - (text[position] in "])}"))
        if depth > MAX_DEPTH:
            raise _too_deep(key)
        if text[position] == "," and not depth:
            pieces.append(text[start:position])
            start = position + 1
        position += 1
    if depth and text.lstrip().startswith("["):
        raise UsageError(
            f"{key}: the list {text} is not closed. Quote the whole word, as in '{key}=[a, b]'."
        )
    return [*pieces, text[start:]]


def _too_deep(key: str) -> UsageError:
    return UsageError(f"{key}: the value is nested deeper than the limit of {MAX_DEPTH} levels.")
