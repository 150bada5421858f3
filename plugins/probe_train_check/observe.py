"""Runs the rules in a probed process."""

import contextlib
from collections.abc import Iterator

from probe_runner.observing import Session
from probe_train_check.loop import Loop
from probe_train_check.options import Options
from probe_train_check.rules import RULES


@contextlib.contextmanager
def observe(session: Session, options: Options) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        loop = Loop(session, options, RULES, undo)
        yield
        loop.store_verdicts()
