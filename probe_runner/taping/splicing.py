"""Brings a saved step up to date with the script's current code.

A model runs its current code anyway. But what the script does outside its models, such as a loss
formula, is on the tape as the calls that it once made. So the saved tape is lined up with that of
the script's own first step, and the calls of statements that were edited are taken from there.
Every other call stays as it was saved, with the numbers and branches of the step that failed.
"""

import ast
import difflib
import itertools
import linecache
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from probe_runner.capture.sites import Frame
from probe_runner.capture.user_files import is_installed
from probe_runner.taping.tape import Entry, Held, Made, mapped, needed_for


class _Row(NamedTuple):
    """A saved call, one of the first step, or both. `is_live` says which of them is to run."""

    saved: Entry | None
    live: Entry | None
    is_live: bool = False


def statement_at(stack: Sequence[Frame]) -> str:
    """A hash of the statement that made a call. Comments and layout do not change it."""
    return _statements(stack[0][0]).get(stack[0][1], "") if stack else ""


def statements_in(file: str) -> set[str]:
    return set(_statements(file).values())


def code_digest(entries: list[Entry]) -> dict[str, str]:
    """A hash of each of the user's own files that the step's calls and models come from."""
    kinds = {type(m) for each in entries for state in each.states for m in state.model.modules()}
    functions = [getattr(each.forward, "__code__", None) for each in kinds]
    files = {frame[0] for each in entries for frame in each.stack}
    files |= {code.co_filename for code in functions if code is not None}
    own = sorted(each for each in files if not is_installed(each))
    texts = {Path(file).name: "".join(sorted(statements_in(file))) for file in own}
    return {name: xxhash.xxh3_64_hexdigest(text.encode()) for name, text in texts.items()}


def _statements(file: str) -> dict[int, str]:
    linecache.checkcache(file)
    return _statements_by_line("".join(linecache.getlines(file)))


@lru_cache(maxsize=64)
def _statements_by_line(source: str) -> dict[int, str]:
    by_line: dict[int, str] = {}
    try:
        nodes = [each for each in ast.walk(ast.parse(source)) if isinstance(each, ast.stmt)]
    except SyntaxError:  # The file was edited while the run went on.
        return by_line
    for node in nodes:
        text = ast.unparse(node)
        body = getattr(node, "body", None)
        if body:  # Only the head of a loop, a condition or a definition.
            text, last = text.partition("\n")[0], max(node.lineno, body[0].lineno - 1)
        else:
            last = node.end_lineno or node.lineno
        for line in range(node.lineno, last + 1):
            by_line[line] = xxhash.xxh3_64_hexdigest((by_line.get(line, "") + text).encode())[:10]
    return by_line


class Splice:
    """`entries` is the result.

    `edited` are its calls that come from the current code. `outdated` are the saved ones whose
    statement is gone, but which the script's first step gave nothing to replace with.
    """

    def __init__(
        self,
        saved: list[tuple[Entry, str]],
        saved_statements: Mapping[str, list[str]],
        live: list[Entry],
    ) -> None:
        self._statement = dict(saved) | {each: statement_at(each.stack) for each in live}
        self._saved_statements = {name: set(each) for name, each in saved_statements.items()}
        # The script may have moved, so its files are matched by name.
        self._files = {_file_name(each): each.stack[0][0] for each in live if each.stack}
        self._gone = {each for each, _ in saved if self._is_gone(each)}
        self._new = set(filter(self._is_new, live))
        self._fresh = {made: each for each in self._new for made in each.results if made}
        self._stale = {made: each for each in self._gone for made in each.results if made}
        # These say which saved tensor one of the first step stands for, and the reverse.
        self._as_saved: dict[Any, Any] = {}
        self._successor: dict[Any, Any] = {}
        self._statement_results: dict[Any, Any] = {}
        rows = list(self._aligned([each for each, _ in saved], live))
        self._match_tensors(rows)
        built = {self._built(row): row for row in rows}
        self.entries = self._needed(built)
        rows = [built[each] for each in self.entries]
        self.edited = [row.live for row in rows if row.is_live and row.live in self._new]
        self.outdated = [row.saved for row in rows if not row.is_live and row.saved in self._gone]

    def _statements_now(self, entry: Entry) -> set[str]:
        return statements_in(self._files.get(_file_name(entry), entry.stack[0][0]))

    def _is_gone(self, entry: Entry) -> bool:
        now = self._statements_now(entry) if self._statement[entry] else None
        return bool(now and self._statement[entry] not in now)

    def _is_new(self, entry: Entry) -> bool:
        """A file that the saved step did not use counts as new if an edited statement calls it."""
        for frame in entry.stack:
            known = self._saved_statements.get(Path(frame[0]).name)
            if known is not None:
                statement = statement_at([frame])
                return bool(statement) and statement not in known
        return False

    def _aligned(self, saved: list[Entry], live: list[Entry]) -> Iterator[_Row]:
        old, now = ([(each.name, self._statement[each]) for each in side] for side in (saved, live))
        for tag, a, b, c, d in difflib.SequenceMatcher(None, old, now, False).get_opcodes():
            if tag == "equal":
                yield from map(_Row, saved[a:b], live[c:d])
            else:
                yield from self._gap(saved[a:b], live[c:d])

    def _gap(self, saved: list[Entry], live: list[Entry]) -> Iterator[_Row]:
        """Each stretch of new calls takes the place of one stretch of calls that are gone."""
        for is_gone, group in itertools.groupby(saved, self._gone.__contains__):
            stretch = list(group)
            yield from (_Row(each, None) for each in stretch)
            if is_gone:
                before = list(itertools.takewhile(lambda each: each not in self._new, live))
                new = list(itertools.takewhile(self._new.__contains__, live[len(before) :]))
                if new:
                    results = zip(stretch[-1].results, new[-1].results, strict=False)
                    self._statement_results.update(results)
                    yield from (_Row(_namesake(each, stretch), each, True) for each in before + new)
                    live = live[len(before) + len(new) :]
        yield from (_Row(None, each, True) for each in live)

    def _match_tensors(self, rows: list[_Row]) -> None:
        """The surest signs go first: the arguments of unchanged calls, and then their results."""
        pairs = [(row.saved, row.live, row.is_live) for row in rows if row.saved and row.live]
        same = [(saved, live) for saved, live, is_edited in pairs if not is_edited]
        for old, current in (each for pair in same for each in _argument_pairs(*pair)):
            if old in self._stale:
                if current in self._fresh or self._was_deleted(self._stale[old]):
                    self._successor.setdefault(old, current)
            elif current not in self._statement_results.values():
                self._as_saved.setdefault(self._source(current), old)
        self._successor = self._statement_results | self._successor
        for saved, live in same:
            for old, current in zip(saved.results, live.results, strict=False):
                self._as_saved.setdefault(current, old)
        for old, current in (each for pair in pairs for each in _argument_pairs(*pair[:2])):
            if old not in self._stale:
                self._as_saved.setdefault(current, old)

    def _was_deleted(self, entry: Entry) -> bool:
        """If its file has new statements, it may rather have been edited in a branch."""
        return self._statements_now(entry) <= self._saved_statements[_file_name(entry)]

    def _source(self, reference: Any) -> Any:
        """What new calls made this tensor from, as `x` for `x.clamp(min=0)`."""
        while reference in self._fresh and (inputs := self._fresh[reference].references()):
            reference = inputs[0]
        return reference

    def _built(self, row: _Row) -> Entry:
        if row.is_live:
            assert row.live is not None
            return self._taken(row.live, row.saved)
        assert row.saved is not None
        return self._kept(row.saved, row.live)

    def _kept(self, saved: Entry, live: Entry | None) -> Entry:
        current = dict(_argument_pairs(saved, live)) if live else {}

        def rewired(old: Any) -> Any:
            if not isinstance(old, Made | Held):
                return old
            if old in self._successor and saved not in self._gone:
                return self._from_first_step(self._successor[old])
            now = current.get(old)
            is_inserted = now in self._fresh and now not in self._statement_results.values()
            return now if is_inserted else old

        entry = saved.with_arguments(mapped(saved.arguments, rewired))
        if live is not None:  # Lines may have moved, and an autocast may have been added.
            entry.stack, entry.autocast, entry.is_compiled = (
                live.stack,
                live.autocast,
                live.is_compiled,
            )
        return entry

    def _taken(self, live: Entry, saved: Entry | None) -> Entry:
        entry = live.with_arguments(mapped(live.arguments, self._from_first_step))
        entry.states = saved.states if saved else ()
        entry.random = saved.random if saved else live.random
        # The first step's index would pick the first step's batch.
        if saved and saved.picks and len(saved.references()) == len(entry.references()) == 1:
            entry.arguments = (
                (entry.references()[0], *saved.arguments[0][1:]),
                *saved.arguments[1:],
            )
        return entry

    def _from_first_step(self, value: Any) -> Any:
        if not isinstance(value, Made | Held) or value in self._fresh:
            return value
        return self._as_saved.get(value) or value

    def _needed(self, built: dict[Entry, _Row]) -> list[Entry]:
        """The calls that run for sure, and those of the others that they need."""
        sure = {entry for entry, row in built.items() if self._runs_for_sure(row)}
        wanted = [each for entry in sure for each in entry.references()]
        needed = sure.union(needed_for(list(built), wanted, keep_writes=False))
        return [each for each in built if each in needed]

    def _runs_for_sure(self, row: _Row) -> bool:
        if row.is_live and row.live is not None:
            return row.live in self._new and (row.live.writes or row.live.kind != "op")
        return row.saved not in self._gone


def _file_name(entry: Entry) -> str:
    return Path(entry.stack[0][0]).name


def _namesake(entry: Entry, others: list[Entry]) -> Entry | None:
    """Take the first call of the same function out of `others`."""
    found = next((each for each in others if each.name == entry.name), None)
    if found is not None:
        others.remove(found)
    return found


def _argument_pairs(saved: Entry, live: Entry) -> list[tuple[Any, Any]]:
    old, current = saved.references(), live.references()
    return list(zip(old, current, strict=True)) if len(old) == len(current) else []
