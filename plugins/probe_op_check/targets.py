"""Names of user code, such as `ops.py:my_op` and `package.module:my_op`."""

import os
from dataclasses import dataclass

from probe_runner.plugin import UsageError

BUNDLED = ("cumprod", "where", "skip_layer_norm")


@dataclass(frozen=True)
class Target:
    """A file's absolute path or a module's name, and a dotted name in it, which may be empty."""

    key: str
    place: str
    attribute: str

    def __str__(self) -> str:
        return f"{self.place}:{self.attribute}" if self.attribute else self.place

    @property
    def is_file(self) -> bool:
        return self.place.endswith(".py")

    @classmethod
    def of_function(cls, key: str, text: str) -> "Target":
        separator = ":" if ":" in text or text.endswith(".py") else "."
        place, _, attribute = text.rpartition(separator)
        if not place or not _is_dotted_name(attribute):
            raise UsageError(
                f"{key}: {text!r} names no function. Write file.py:name or package.module:name."
            )
        return cls(key, _checked_place(key, place), attribute)

    @classmethod
    def of_suite(cls, text: str) -> "Target":
        whole = ":" not in text or text.endswith(".py")
        place, attribute = (text, "") if whole else text.rsplit(":", 1)
        return cls("task.suite", _checked_place("task.suite", place), attribute)


def _checked_place(key: str, place: str) -> str:
    if not place.endswith(".py"):
        if not _is_dotted_name(place):
            raise UsageError(f"{key}: {place!r} is neither a .py file nor the name of a module.")
        return place
    path = os.path.abspath(os.path.expanduser(place))
    if not os.path.isfile(path):
        raise UsageError(f"{key}: cannot import {place}, as there is no file {path}.")
    return path


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))
