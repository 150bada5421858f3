"""Keeps the passwords, tokens and keys of a command out of a run's files."""

import re
from collections.abc import Sequence

from probe_runner.errors import UsageError

HIDDEN = "<hidden>"

_SECRET_ENDING = re.compile(
    r"(token|key|secret|pass(word|wd|phrase)|credentials?|authorization|signature|\bsig|\bauth)$"
)
# Names such as `eos_token` and `sort_key` end like a secret's, but belong to the model or its data.
_HARMLESS_ENDING = re.compile(
    r"\b(eos|bos|pad|padding|unk|sep|cls|mask|eot|eod|start|end|stop|special|blank|class|image"
    r"|placeholder|initializer|prefix|suffix|per|next|first|last|max|min) ?token$"
    r"|\b(sort|text|label|input|output|target|metric|monitor|data|dataset|image|prompt|answer"
    r"|group|index|id|cache|model|state|dict|checkpoint|ckpt|loss|feature|column|split|primary"
    r"|json|content|caption|obs|rng|prng|d|dim|num) ?key$|\b(mon|tur|don|hot)key$"
)
_SWITCH_VALUES = ("true", "false", "none", "null", "")

_NAME = r"(?P<name>[A-Za-z][\w.-]*)"
_VALUE = r"""(?P<value>(?:Bearer |Basic )?[^\s"'\\&;,}\]]+|(?P<quote>\\?["']).*?(?P=quote))"""
# These find `name=value`, `"name": "value"` and `--name value` inside one word.
_PAIRS = (
    re.compile(rf"""(?<![\w.]){_NAME}(?=(?:\\?["'])?\s*[=:](?!//)\s*{_VALUE})"""),
    re.compile(rf"(?<![\w-])--?{_NAME}(?=\s+(?!--){_VALUE})"),
)
_URL_USER = re.compile(r"(?<=://)(?!git@)[^/\s]+(?=@)")
# Hugging Face, GitHub, GitLab, OpenAI and Slack start their tokens in a way that gives them away.
_KNOWN_TOKEN = re.compile(r"\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)[\w-]*[^\W_]{20,}")


def without_secrets(words: Sequence[str]) -> list[str]:
    """Hide secrets in arguments and URLs, and inside a JSON argument or a shell's command."""
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        flag = re.fullmatch(rf"--?{_NAME}", before)
        pair = re.fullmatch(rf"(?s)[-+]*{_NAME}=(?P<value>.*)", word)
        if re.fullmatch(r"-\w*c", before) and " " in word:  # It is a shell's whole command.
            pair = None
        if flag and not word.startswith("--") and _is_secret(flag["name"], word):
            shown.append(HIDDEN)
        elif pair and _is_secret(pair["name"], pair["value"]):
            shown.append(word[: pair.start("value")] + HIDDEN)
        else:
            shown.append(_hidden_inside(word))
    return shown


def refuse_hidden(words: Sequence[str]) -> None:
    """A command that was copied from a stored run lacks its secrets."""
    for before, word in zip(["", *words], words, strict=False):
        if HIDDEN in word:
            argument = f"{before} {word}".strip() if word == HIDDEN else word
            raise UsageError(
                f"The argument {argument} holds a secret that was not stored. "
                "Give the arguments again, with its real value, as in 'args=[...]'."
            )


def _is_secret(name: str, value: str) -> bool:
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[_.-]+", " ", name).lower()
    if value.strip("\\\"'").lower() in _SWITCH_VALUES or _HARMLESS_ENDING.search(spaced):
        return False
    return _SECRET_ENDING.search(spaced) is not None


def _hidden_inside(word: str) -> str:
    word = _KNOWN_TOKEN.sub(HIDDEN, _URL_USER.sub(HIDDEN, word))
    for pattern in _PAIRS:
        # From the right, so that a replacement does not move the matches still to come.
        for match in reversed(list(pattern.finditer(word))):
            if _is_secret(match["name"], match["value"]):
                quote = match["quote"] or ""
                start, end = match.span("value")
                word = f"{word[:start]}{quote}{HIDDEN}{quote}{word[end:]}"
    return word
