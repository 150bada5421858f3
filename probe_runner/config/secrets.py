"""Keeps the passwords, tokens and keys of a command out of a run's files."""

import re
from collections.abc import Sequence

from probe_runner.errors import UsageError

HIDDEN = "<hidden>"

# These three are matched against a name's words, as in "wandb api key".
_ALWAYS_SECRET = re.compile(
    r"(secrets?|pass(word|wd|phrase)|credentials?|authorization|signature|api ?keys?|cookie|webhook"
    r"|\b(auth|pwd|jwt|bearer|(db|user|admin|proxy) pass))( (id|value|url))?$"
)
_OFTEN_SECRET = re.compile(r"(token|key|access key id|\b(sig|pw|pat|sas)|^pass)$")
# Names such as `eos_token` and `sort_key` end like a secret's, but belong to the model or its data.
_HARMLESS = re.compile(
    r"\b(eos|bos|pad|padding|unk|sep|cls|mask|eot|eod|start|end|stop|special|blank|class|image"
    r"|instance|placeholder|initializer|prefix|suffix|per|next|first|last|max|min) ?token$"
    r"|\b(sort|text|label|input|output|target|metric|monitor|data|dataset|image|prompt|answer"
    r"|question|response|messages|reward|layer|group|index|id|cache|model|state|dict|checkpoint"
    r"|ckpt|loss|feature|column|split|primary|json|content|caption|obs|rng|prng|d|dim|num) ?key$"
    r"|\b(mon|tur|don|hot)key$"
)
_SWITCH_VALUES = ("true", "false", "none", "null", "")
# A tokenizer's marker such as <|user|> or [PAD], or a small number.
_HARMLESS_VALUE = re.compile(r"<[|/]?\w{1,20}\|?>|\[[A-Z]{3,5}\]|-?\d{1,5}(\.\d+)?")

_NAME = r"(?P<name>[A-Za-z][\w.-]*)"
_QUOTED = r"""(?P<quote>\\?["']).*?(?<!\\)(?P=quote)"""
_IN_SHELL = rf"""(?P<value>{_QUOTED}|[^\s"'\\&;}}\]]+)"""
_IN_JSON = rf"""(?P<value>{_QUOTED}|\[.*?\]|(?:Bearer |Basic |Token )?[^\s"'\\&;,}}\]]+)"""
# These find `name=value`, `--name value` and `"name": "value"` inside one word.
_PAIRS = (
    re.compile(rf"(?<![\w.]){_NAME}(?=\s*=\s*{_IN_SHELL})"),
    re.compile(rf"(?<![\w-])--?{_NAME}(?=[\s\\]*\s(?!--){_IN_SHELL})"),
    re.compile(rf"""(?<![\w.]){_NAME}(?=(?:\\?["'])?\s*:(?!//)\s*{_IN_JSON})"""),
)
_URL_USER = re.compile(r"(?<=://)(?!git@)([^/\s]+|[^/\s:]+:(?!\d+/)[^\s@]+)(?=@)")
_WANDB_LOGIN = re.compile(r"(?<=wandb login )[^\s;&-][^\s;&]*")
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


def secrets_in(words: Sequence[str]) -> list[str]:
    """The texts that `without_secrets` hides, in their order."""
    found: list[str] = []
    for word, shown in zip(words, without_secrets(words), strict=True):
        pattern = "(.*?)".join(map(re.escape, shown.split(HIDDEN)))
        if word != shown and (match := re.fullmatch(pattern, word, re.DOTALL)):
            found += match.groups()
    return found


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
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[_.-]+", " ", name).lower().rstrip("0123456789 ")
    value = value.strip("\\\"'")
    if value.lower() in _SWITCH_VALUES:
        return False
    if _ALWAYS_SECRET.search(words):
        return True
    is_harmless = _HARMLESS.search(words) or _HARMLESS_VALUE.fullmatch(value)
    return bool(_OFTEN_SECRET.search(words)) and not is_harmless


def _hidden_inside(word: str) -> str:
    for secret in (_URL_USER, _KNOWN_TOKEN, _WANDB_LOGIN):
        word = secret.sub(HIDDEN, word)
    for pattern in _PAIRS:
        # From the right, so that a replacement does not move the matches still to come.
        for match in reversed(list(pattern.finditer(word))):
            if _is_secret(match["name"], match["value"]):
                quote = match["quote"] or ""
                start, end = match.span("value")
                word = f"{word[:start]}{quote}{HIDDEN}{quote}{word[end:]}"
    return word
