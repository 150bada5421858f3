"""Follows each call from event to event in the user's process, and has it checked or fixed."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from probe_free_benchmark.accumulation import Accumulation
from probe_free_benchmark.checks import Checker, PendingBackward, RoundedTensors
from probe_free_benchmark.fix import Fixer
from probe_free_benchmark.narrow_dtypes import NarrowDtypes
from probe_free_benchmark.options import PHASES, Options, listed_scope
from probe_free_benchmark.records import CheckTables
from probe_free_benchmark.subject import Subject
from probe_runner.observing import (
    Call,
    Rerun,
    Session,
    Skip,
    isolated,
)
from probe_runner.plugin import Settings, parse_record

_RECURRENT = re.compile("rnn|lstm|gru")
_HIDDEN_BACKWARD = (
    "A module's backward is checked without the custom autograd functions and reentrant "
    "checkpoints in it. Levels L1 and L2 check those."
)


@dataclass
class _Memo:
    """What a call carries to its next event. If it cannot be checked, `obstacle` says why."""

    subject: Subject | None = None
    fix_inputs: list[Tensor] | None = None
    waiting: PendingBackward | None = None
    obstacle: str = "an earlier backward has gone through the same graph"


@contextlib.contextmanager
def observe(session: Session, options: Options) -> Iterator[None]:
    follower = CallFollower(session, options)
    session.subscribe(**follower.handlers())
    try:
        yield
    finally:
        follower.close()


class CallFollower:
    def __init__(self, session: Session, options: Options) -> None:
        self._session = session
        self._selection = Selection(session.settings, options)
        self._tables = CheckTables(session, options)
        self._checker = Checker(options, self._tables)
        self._rounded = RoundedTensors()
        self._narrow = NarrowDtypes(session)
        self._accumulation = Accumulation(session)
        self._fixer = Fixer(self._narrow.integers.exact)

    def handlers(self) -> dict[str, Any]:
        handlers: dict[str, Any] = {
            "before_call": self._before_call,
            "after_call": self._after_call,
            "step_end": self._end_step,
        }
        if self._session.settings.level in ("L0", "mix"):
            handlers |= {"before_kernel": _before_kernel, "after_kernel": _after_kernel}
        if self._session.settings.level == "L0":
            handlers |= {"before_kernel": self._before_kernel, "after_kernel": self._after_kernel}
        if self._selection.splits_phases:
            handlers |= {"before_unselected": self._before_call}
            handlers |= {"after_unselected": self._after_call}
        if self._selection.follows_accumulation:
            handlers |= {
                "before_backward": self._accumulation.before_backward,
                "after_backward": self._accumulation.remove_hooks,
                "before_update": self._accumulation.before_update,
            }
        return handlers

    def _before_kernel(self, kernel: Call) -> None:
        """At L0 there are no API calls, so the checks of narrow dtypes follow the kernels."""
        _before_kernel(kernel)
        if self._selection.checks_part(kernel):
            self._narrow.before(kernel)

    def _after_kernel(self, kernel: Call) -> None:
        _after_kernel(kernel)
        self._narrow.after(kernel)

    def _end_step(self, step: int) -> None:
        self._tables.end_step(step)
        self._narrow.small_steps.report()

    def close(self) -> None:
        self._accumulation.remove_hooks()
        self._end_step(self._session.step)
        for name in sorted(self._selection.unmatched):
            self._session.note(f"scope: {name} matched nothing.")

    def _before_call(self, call: Call) -> None:
        selection = self._selection
        if selection.checks(call):
            self._narrow.before(call)
        if call.func is None:
            return
        if call.collective:  # Count it now, since an asynchronous one gets no `after_call`.
            if selection.checks(call):
                self._tables.skip(call, None, "it communicates")
        elif selection.checks(call) or selection.fixes(call) or selection.may_check_backward(call):
            call.memo = memo = _Memo()
            try:
                memo.subject = Subject(call)
                if selection.fixes(call):
                    memo.fix_inputs = self._fixer.prepare(memo.subject)
            except Skip as skip:
                memo.obstacle = str(skip)

    def _after_call(self, call: Call) -> None:
        self._selection.unmatched.discard(call.name)
        self._narrow.after(call)
        if call.func is not None and call.memo is not None:
            self._after_forward(call, call.memo)
        elif call.func is None and self._selection.checks(call):
            with self._tables.skipping(call, None):
                self._after_backward(call, call.forward.memo if call.forward else None)

    def _after_forward(self, call: Call, memo: _Memo) -> None:
        subject, memo.subject = memo.subject, None
        fix_inputs, memo.fix_inputs = memo.fix_inputs, None
        try:
            if subject is None:
                raise Skip(memo.obstacle)
            results = subject.finish(call)
            _spare_cudnn_dropout(self._session, subject.rerun)
        except Skip as skip:
            memo.obstacle = str(skip)
            self._pass_over(call, memo.obstacle)
            return
        with isolated(dict.fromkeys(subject.rerun.autocast)):
            self._check_forward(call, memo, subject, results)
        if self._selection.fixes(call):
            with self._tables.skipping(call, "fix"):
                self._fixer.fix(call, subject, results, fix_inputs)
                self._tables.fixed(call)
        subject.rerun.release()

    def _check_forward(
        self, call: Call, memo: _Memo, subject: Subject, results: list[Tensor]
    ) -> None:
        subject.inexact = self._rounded.among(subject.rerun.originals)
        self._rounded.notice(subject, results)
        if any(each.requires_grad for each in results) and self._selection.may_check_backward(call):
            try:
                memo.waiting = self._checker.wait_for_backward(call, subject, results)
            except Skip as skip:
                memo.obstacle = str(skip)
        if self._selection.checks(call):
            self._checker.forward(call, subject, results, memo.waiting)

    def _pass_over(self, call: Call, obstacle: str) -> None:
        if self._selection.checks(call):
            self._tables.skip(call, None, obstacle)
        if self._selection.fixes(call):
            with contextlib.suppress(Skip):
                self._fixer.follow(call)

    def _after_backward(self, call: Call, memo: _Memo | None) -> None:
        if memo is None or memo.waiting is None:
            raise Skip(memo.obstacle if memo else "its forward was not observed")
        waiting, memo.waiting = memo.waiting, None
        if waiting.subject.rerun.hides_backward:
            self._session.note(_HIDDEN_BACKWARD)
        with isolated(dict.fromkeys(waiting.subject.rerun.autocast)):
            self._checker.backward(call, waiting)


def _spare_cudnn_dropout(session: Session, rerun: Rerun) -> None:
    """An RNN's dropout has a state in cuDNN, which cannot be saved and which any rewind resets."""
    if all(each.is_cpu for each in rerun.inputs):
        return
    infos = [each.info for each in rerun.operations]
    may_draw = any(x.random or x.contracts or _RECURRENT.search(x.name) for x in infos)
    for _, module in session.modules() if rerun.draws or may_draw else ():
        if isinstance(module, torch.nn.RNNBase) and module.dropout:
            raise Skip("running it again would change the dropout of a recurrent layer")


def _before_kernel(kernel: Call) -> None:
    copies: dict[int, Tensor] = {}
    for rerun in _enclosing_modules(kernel):
        rerun.before_kernel(kernel, copies)


def _after_kernel(kernel: Call) -> None:
    copies: dict[int, Tensor] = {}
    for rerun in _enclosing_modules(kernel):
        rerun.after_kernel(kernel, copies)


def _enclosing_modules(kernel: Call) -> Iterator[Rerun]:
    call = kernel.parent
    while call is not None:
        if call.kind == "module" and call.memo is not None and call.memo.subject is not None:
            yield call.memo.subject.rerun
        call = call.parent


class Selection:
    """Which calls the settings and options choose for a check or a fix."""

    def __init__(self, settings: Settings, options: Options) -> None:
        self._options = options
        self._listed = set(listed_scope(settings))
        self.unmatched = set(self._listed)
        # A filter that names a direction may select a backward and leave out its forward, which
        # the check of that backward needs.
        self.splits_phases = any("backward" in each for each in settings.scope + settings.include)
        self.splits_phases |= any("forward" in each for each in settings.exclude)
        # At L0 and L2, autograd's sums of gradients are followed as kernels.
        sees_no_kernel = settings.level in ("L1", "mix") and "backward" in options.phases
        self.follows_accumulation = sees_no_kernel and not (settings.scope or settings.include)

    def checks(self, call: Call) -> bool:
        return PHASES[call.is_backward] in self._options.phases and self._selects(call)

    def checks_part(self, kernel: Call) -> bool:
        """Whether a kernel is checked at L0, where it is chosen with the module that it runs in."""
        chosen = kernel.selected and not self._listed
        chosen |= kernel.parent is not None and kernel.parent.name in self._listed
        return chosen and PHASES[kernel.is_backward] in self._options.phases

    def fixes(self, call: Call) -> bool:
        return self._options.fix and not call.is_backward and self._selects(call)

    def may_check_backward(self, call: Call) -> bool:
        """At L2 a backward is made of kernels, which are checked like any other."""
        if call.kind == "kernel" or "backward" not in self._options.phases:
            return False
        listed = not self._listed or parse_record(call.name).backward in self._listed
        return listed and torch.is_grad_enabled()

    def _selects(self, call: Call) -> bool:
        return call.selected and (not self._listed or call.name in self._listed)
