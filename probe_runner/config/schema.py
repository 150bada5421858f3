"""Checks plain config values against a flat dataclass, and words the refusals."""

import dataclasses
import difflib
import re
import typing
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from probe_runner.errors import UsageError

T = TypeVar("T")


def one_of(key: str, value: str, choices: Iterable[str]) -> str:
    """Return the choice that `value` spells, in any letter case."""
    choices = list(choices)
    for choice in choices:
        if choice.lower() == value.strip().lower():
            return choice
    raise UsageError(f"{key}: {value!r} is not known. {suggestion(value, choices)}")


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    listed = f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
    return f"Did you mean {close[0]}? {listed}" if close else listed


def build(schema: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Check plain values against a flat dataclass, and construct it. `prefix` is for messages."""
    types = typing.get_type_hints(schema)
    config = OmegaConf.structured(schema)
    for key, value in values.items():
        if key not in types:
            known = [prefix + name for name in types]
            raise UsageError(f"{prefix}{key} is not a key. {suggestion(f'{prefix}{key}', known)}")
        try:
            config[key] = escaped(as_list(value) if _is_list(types[key]) else value)
        except OmegaConfBaseException as error:
            raise UsageError(f"{prefix}{key}: {str(error).splitlines()[0]}.") from None
    try:
        return typing.cast(T, OmegaConf.to_object(config))
    except MissingMandatoryValue as error:
        key = f"{prefix}{error.key}"
        raise UsageError(f"{key} is required. Set it with {key}=...") from None
    except ValueError as error:
        # A task words its errors for `task.OPTION`. As a member, its keys have a longer prefix.
        message = str(error).split("\n    full_key")[0]
        raise UsageError(re.sub(r"\btask\.(?=\w)", prefix or "task.", message)) from None


def known_fields(schema: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The stored values for which the dataclass has a field, whichever version stored them."""
    names = {field.name for field in dataclasses.fields(schema)}
    return {key: value for key, value in values.items() if key in names}


def defaults(schema: type) -> dict[str, Any]:
    """A dataclass's defaults as plain values, with `???` where there is none."""
    return typing.cast(dict[str, Any], OmegaConf.to_container(OmegaConf.structured(schema)))


def escaped(value: Any) -> Any:
    """Protect `${` in plain values from OmegaConf's interpolation."""
    if dataclasses.is_dataclass(value):
        return escaped(vars(value))
    if isinstance(value, str | PurePath):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    if isinstance(value, Mapping):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    return value


def _is_list(annotation: Any) -> bool:
    return typing.get_origin(annotation) is list


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | range) else [value]
