"""Brings a saved step up to date with the script's current code.

A model runs its current code anyway. But what the script does outside its models, such as a loss
formula, is on the tape as the calls that it once made. So the saved tape is lined up with that of
the script's own first step, and the calls of statements that were edited are taken from there.
Every other call stays as it was saved, with the numbers and branches of the step that failed.
"""

import difflib
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from probe_runner.taping.entries import Entry, Held, Made, mapped, needed_for
from probe_runner.taping.statements import Statement, digests_in, statement_at
from probe_runner.tensors.nested import map_leaves


class _Row(NamedTuple):
    """A saved call, one of the first step, or both. `is_live` says which of them is to run."""

    saved: Entry | None
    live: Entry | None
    is_live: bool = False


class Splice:
    """`entries` is the result.

    `edited` are its calls that come from the current code. `outdated` are the saved ones whose
    statement is gone, but which the script's first step gave nothing to replace with.
    `unsure` are edited ones with a tensor or number of the first step that nothing saved matches.
    """

    def __init__(
        self,
        saved: list[tuple[Entry, Statement]],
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
        self._stretches: list[tuple[list[Entry], list[Entry]]] = []
        self._numbers: dict[Entry, list[Any]] = {}
        self._doubtful: set[Entry] = set()
        rows = list(self._aligned([each for each, _ in saved], live))
        self._match_tensors(rows)
        self._match_numbers(rows)
        built = {self._built(row): row for row in rows}
        self.entries = self._needed(built)
        rows = [built[each] for each in self.entries]
        self.edited = [row.live for row in rows if row.is_live and row.live in self._new]
        self.unsure = [each for each in self.edited if each in self._doubtful]
        self.outdated = [row.saved for row in rows if not row.is_live and row.saved in self._gone]

    def _statements_now(self, entry: Entry) -> set[str]:
        return digests_in(self._files.get(_file_name(entry), entry.stack[0][0]))

    def _is_gone(self, entry: Entry) -> bool:
        digest = self._statement[entry].digest
        now = self._statements_now(entry) if digest else None
        return bool(now and digest not in now)

    def _is_new(self, entry: Entry) -> bool:
        """A file that the saved step did not use counts as new if an edited statement calls it."""
        for frame in entry.stack:
            known = self._saved_statements.get(Path(frame[0]).name)
            if known is not None:
                statement = statement_at([frame]).digest
                return bool(statement) and statement not in known
        return False

    def _aligned(self, saved: list[Entry], live: list[Entry]) -> Iterator[_Row]:
        old, now = (
            [(each.name, self._statement[each].digest) for each in side] for side in (saved, live)
        )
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
                    self._stretches.append((stretch.copy(), new))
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
                # A write to a held tensor has no result of its own.
                self._as_saved.setdefault(current, old or next(iter(saved.references()), None))
        for old, current in (each for pair in pairs for each in _argument_pairs(*pair[:2])):
            if old not in self._stale and _likeness(old, current):
                self._as_saved.setdefault(current, old)
        for gone, new in self._stretches:
            self._match_inputs(gone, new)
        for entry in self._new:
            unmatched = [each for each in self._inputs([entry]) if each not in self._as_saved]
            if any(each.form and each.form[0] for each in unmatched):
                self._doubtful.add(entry)

    def _inputs(self, entries: list[Entry]) -> list[Any]:
        """The data that these edited calls take from unchanged code."""
        used = dict.fromkeys(each for entry in entries for each in entry.references())
        data = [each for each in used if not (isinstance(each, Held) and each.is_weight)]
        return [each for each in data if each not in self._fresh and each not in self._stale]

    def _match_inputs(self, gone: list[Entry], new: list[Entry]) -> None:
        """A tensor that only the edited statement uses is known by its shape and dtype alone."""
        taken = [self._as_saved.get(each) for each in self._inputs(new)]
        spare = [each for each in self._inputs(gone) if each not in taken]
        for current in self._inputs(new):
            old = max(spare, key=partial(_likeness, current), default=None)
            if current not in self._as_saved and old is not None and _likeness(current, old):
                self._as_saved[current] = old
                spare.remove(old)

    def _match_numbers(self, rows: list[_Row]) -> None:
        """A number that a statement does not spell out is a variable, and gets its saved value."""
        namesakes = {row.live: row.saved for row in rows if row.is_live}
        for gone, new in self._stretches:
            spare, waiting = dict.fromkeys(gone), []
            for entry in new:
                saved, numbers = namesakes[entry], _numbers_of(entry)
                self._numbers[entry] = numbers
                if saved is not None and len(_numbers_of(saved)) == len(numbers):
                    del spare[saved]
                    self._numbers[entry] = self._merged_numbers(saved, entry)
                else:
                    waiting += [(entry, at) for at in self._variables(entry)]
            values = [_numbers_of(each)[at] for each in spare for at in self._variables(each)]
            if len(values) == len(waiting):
                for (entry, at), value in zip(waiting, values, strict=True):
                    self._numbers[entry][at] = value
            elif values:
                self._doubtful.update(entry for entry, _ in waiting)

    def _variables(self, entry: Entry) -> list[int]:
        spells = self._statement[entry].spells
        return [at for at, number in enumerate(_numbers_of(entry)) if not spells(number)]

    def _merged_numbers(self, saved: Entry, live: Entry) -> list[Any]:
        """A variable's value in the first step may by chance be written in the statement too."""
        was, now = self._statement[saved].spells, self._statement[live].spells
        pairs = zip(_numbers_of(saved), _numbers_of(live), strict=True)
        return [new if was(old) or now(new) and not was(new) else old for old, new in pairs]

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
        arguments = live.arguments
        if values := self._numbers.get(live):
            saved_values = iter(values)
            arguments = _with_numbers(live, lambda _: next(saved_values)), *arguments[1:]
        entry = live.with_arguments(mapped(arguments, self._from_first_step))
        entry.states = saved.states if saved else ()
        entry.random = saved.random if saved else live.random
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
    """Take the call of the same function that is most like `entry` out of `others`."""
    candidates = [each for each in others if each.name == entry.name]
    found = max(candidates, key=partial(_likeness_of_calls, entry), default=None)
    if found is not None:
        others.remove(found)
    return found


def _argument_pairs(saved: Entry, live: Entry) -> list[tuple[Any, Any]]:
    old, current = saved.references(), live.references()
    return list(zip(old, current, strict=True)) if len(old) == len(current) else []


def _likeness_of_calls(first: Entry, second: Entry) -> int:
    return sum(itertools.starmap(_likeness, _argument_pairs(first, second)))


def _likeness(first: Made | Held, second: Made | Held) -> int:
    """0 if one tensor cannot stand for the other. Sizes may change from batch to batch."""
    if first.form is None or second.form is None:
        return 0
    (shape, dtype), (other_shape, other_dtype) = first.form, second.form
    if len(shape) != len(other_shape) or dtype.is_floating_point != other_dtype.is_floating_point:
        return 0
    return 1 + (dtype == other_dtype) + sum(map(operator.eq, shape, other_shape))


def _numbers_of(entry: Entry) -> list[Any]:
    found: list[Any] = []
    _with_numbers(entry, found.append)
    return found


def _with_numbers(entry: Entry, change: Callable[[Any], Any]) -> Any:
    """The entry's positional arguments, with `change` applied to each number or NumPy array."""

    def visit(value: Any) -> Any:
        if isinstance(value, slice):
            return slice(visit(value.start), visit(value.stop), visit(value.step))
        is_number = isinstance(value, int | float | np.number | np.ndarray)
        return change(value) if is_number and not isinstance(value, bool) else value

    return map_leaves(entry.arguments[0], visit)
