"""The entries of the common key `ignore`."""

import os
import re
from pathlib import PurePath
from typing import NamedTuple

from probe_runner.errors import UsageError

_SHAPE = re.compile(r"(?P<kind>[\w.-]+)(@(?P<file>.*[^:\s])(:(?P<line>[1-9][0-9]{0,8})))?")


class IgnoreEntry(NamedTuple):
    """`text` is the entry as it was written. An entry with no `file` holds everywhere."""

    text: str
    kind: str
    file: str | None
    line: int | None

    @classmethod
    def parse(cls, text: str) -> "IgnoreEntry":
        match = _SHAPE.fullmatch(text.strip())
        if match is None:
            raise UsageError(
                f"ignore: {text!r} is neither KIND nor KIND@FILE:LINE. "
                "Write 'ignore=[spike,origin@train.py:12]'."
            )
        line = int(match["line"]) if match["line"] else None
        return cls(match[0], match["kind"], match["file"], line)

    def names_place(self, file: str | None, line: int | None) -> bool:
        """The entry's file may be any end of the path, so that it holds in every checkout."""
        if self.file is None:
            return True
        if file is None or line != self.line:
            return False
        ending = tuple(part for part in PurePath(os.path.normpath(self.file)).parts if part != "..")
        return PurePath(file).parts[-len(ending) :] == ending
