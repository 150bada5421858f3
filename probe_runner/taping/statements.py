"""Tells which statement of the user's made a call, in a way that outlasts edits elsewhere."""

import ast
import inspect
import linecache
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import xxhash

from probe_runner.capture.sites import Frame
from probe_runner.capture.user_files import is_installed
from probe_runner.taping.entries import Entry


class Statement(NamedTuple):
    """Comments and layout do not change `digest`. `literals` are the numbers written in it."""

    digest: str = ""
    literals: Sequence[str] = ()

    def spells(self, number: object) -> bool:
        return isinstance(number, int | float) and repr(abs(number)) in self.literals


def statement_at(stack: Sequence[Frame]) -> Statement:
    return _statements(stack[0][0]).get(stack[0][1], Statement()) if stack else Statement()


def digests_in(file: str) -> set[str]:
    return {each.digest for each in _statements(file).values()}


def code_digest(entries: list[Entry]) -> dict[str, str]:
    """A hash of each of the user's own files that the step's calls and models come from."""
    kinds = {type(m) for each in entries for state in each.states for m in state.model.modules()}
    functions = [
        getattr(inspect.getattr_static(each, "forward"), "__code__", None) for each in kinds
    ]
    files = {frame[0] for each in entries for frame in each.stack}
    files |= {code.co_filename for code in functions if code is not None}
    own = sorted(each for each in files if not is_installed(each))
    return {Path(file).name: _digest("".join(sorted(digests_in(file)))) for file in own}


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())[:10]


def _statements(file: str) -> dict[int, Statement]:
    linecache.checkcache(file)
    return _statements_by_line("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _statements_by_line(source: str) -> dict[int, Statement]:
    by_line: dict[int, Statement] = {}
    try:
        nodes = [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.stmt)]
    except SyntaxError:  # The file was edited while the run went on.
        return by_line
    for node in nodes:
        text, last = ast.unparse(node), node.end_lineno or node.lineno
        constants = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
        literals = [repr(each) for each in constants if isinstance(each, int | float)]
        if body := getattr(node, "body", None):  # Only the head of a loop, condition or definition.
            text, last = text.partition("\n")[0], max(node.lineno, body[0].lineno - 1)
        for line in range(node.lineno, last + 1):
            earlier = by_line.get(line, Statement())  # A line may hold several statements.
            by_line[line] = Statement(
                _digest(earlier.digest + text), [*earlier.literals, *literals]
            )
    return by_line
