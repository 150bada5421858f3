"""The key `replay`: lets the script build its models, runs a capsule's step, and ends the job."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from probe_runner.capture.bus import Subscriber
from probe_runner.capture.events import Handlers
from probe_runner.capture.sources.compiled import install_compile_policy
from probe_runner.capture.tracker import Tracker
from probe_runner.config.patterns import Ranges
from probe_runner.errors import UsageError
from probe_runner.results.findings import Finding, site_details
from probe_runner.store import capsules
from probe_runner.store.writer import ProcessWriter
from probe_runner.taping.entries import Entry
from probe_runner.taping.loading import CapsuleReader
from probe_runner.taping.player import Player
from probe_runner.taping.splicing import Splice
from probe_runner.taping.statements import code_digest
from probe_runner.taping.tape import Tape
from probe_runner.taping.taping import Taping
from probe_runner.taping.updates import Updater

MAX_STEPS_TO_WAIT = 10

_NEVER_REPRODUCED = (
    "The replayed step is finite, but so was the guard's own replay of it. The fault depends on "
    "something that the capsule lacks, so this says nothing about a fix."
)
_PYTHON_IS_NOT_RUN = "Its conditions and its arithmetic on Python numbers were not redone."
_NOTHING_CHANGED = (
    "The step is finite now, though its source files are as they were. If no argument, config or "
    "package has changed either, the fault depends on state that the capsule lacks, such as a "
    "step counter outside the model, and is not fixed."
)


class CapsuleReplay:
    """Tapes the script's first step, which no task watches. `end` gets why it failed, or None."""

    def __init__(
        self, tracker: Tracker, writer: ProcessWriter, end: Callable[[str | None], None]
    ) -> None:
        self._tracker = tracker
        self._writer = writer
        self._end = end
        self._capsules = capsules.find(tracker.settings.replay or "")
        self._facts = capsules.read_manifest(self._capsules[0])
        self._attempts: list[Tape] = []
        handlers = Handlers(
            after_backward=self._after_backward,
            before_update=lambda update: self._begin(),
            step_end=lambda step: self.tape_ends(),
        )
        subscriber = Subscriber(Ranges("steps", ()), tracker.owner.failed, [handlers])
        tracker.bus.subscribers.append(subscriber)
        if not self._facts["compiled"]:  # Compiling would only delay the answer.
            install_compile_policy(tracker, tracker.patches)
        self._taping = Taping(tracker, subscriber, self)
        self._taping.install(tracker.patches)

    def _after_backward(self) -> None:
        if not self._taping.optimizers():
            self._begin()

    def gradients_ready(self) -> None:
        self._begin()

    def tape_ends(self) -> None:
        tape, tracker = self._taping.tape, self._tracker
        # An evaluation before the training has not run the code that a training step needs.
        is_whole = tape.has_backward and not tape.has_graph or not self._facts["trains"]
        has_ended = tracker.closing and (tape.models or tracker.crash or self._attempts)
        if has_ended or tape.models and is_whole:
            self._begin()

    def before_write(self, write: Any, values: Any) -> None: ...
    def model_returned(self, model: Any, result: Any) -> None: ...
    def tested(self, scalar: Any) -> None: ...
    def clipped(self, norm: Any) -> None: ...
    def bad_number_read(self, value: float) -> None: ...

    def _begin(self) -> None:
        live = self._taping.tape
        if self._tracker.closing or not self._attempts or live is not self._attempts[-1]:
            self._attempts.append(live)
            self._taping.later(self._attempt)

    def _attempt(self) -> None:
        """Replay, unless a later step of the script may still run code that this one did not.

        That is so for the second loss of a GAN, or for a term that is added every few steps.
        """
        if not self._tracker.running:
            return
        is_last = self._tracker.closing or len(self._attempts) >= MAX_STEPS_TO_WAIT
        fitted = self._fit(self._attempts[-1])
        if isinstance(fitted, str) or fitted[1].outdated:
            if not is_last:
                return
            fitted = self._fit(self._attempts[0])
        self._end(fitted if isinstance(fitted, str) else self._replay(*fitted))

    def _own_capsule(self) -> Path:
        """A script with ranks gives each its own. One without takes that of the faulty rank."""
        world = self._tracker.world
        own = (
            each for each in self._capsules if capsules.read_manifest(each)["rank"] == world.rank
        )
        return next(own, self._capsules[0]) if world.size > 1 else self._capsules[0]

    def _fit(self, live: Tape) -> tuple[CapsuleReader, Splice] | str:
        """Return why the capsule does not fit, if it does not."""
        try:
            if self._facts["together"] and len(self._capsules) != self._tracker.world.size:
                raise UsageError(f"It holds the shards of {len(self._capsules)} ranks.")
            reader = CapsuleReader(self._own_capsule(), self._tracker, live)
            statements = reader.stored["statements"]
            return reader, Splice(reader.entries(), statements, live.steps_to_run())
        except UsageError as error:
            return self._misfit(error)

    def _misfit(self, error: UsageError) -> str:
        return f"The capsule {self._own_capsule()} does not fit this script. {error}"

    def _replay(self, reader: CapsuleReader, splice: Splice) -> str | None:
        try:
            reader.load_weights()
            reader.load_optimizers()
        except UsageError as error:
            return self._misfit(error)
        self._say_what_runs(reader.stored, splice)
        self._tracker.begin_at(reader.stored["step"])
        if reader.stored["compiled"]:
            self._check_compiled(splice.entries)
        return self._play(reader.stored, splice)

    def _play(self, stored: dict[str, Any], splice: Splice) -> str | None:
        tracker, entries = self._tracker, splice.entries
        keeps_compiled = tracker.settings.compile == "keep"
        player = Player(tracker, compiled=keeps_compiled, alone=not stored["together"])
        with player.leaving_no_trace(entries), tracker.replaying(stored["step"], True) as findings:
            player.outcome.findings = findings
            player.play(entries)
            if stored["trains"] and player.outcome.error is None:
                Updater(tracker, player).update_all(self._taping.place, stored["scale"])
        error = tracker.crash = player.outcome.error
        if error is not None:
            return f"The replayed step raised {error!r}"
        is_cured = stored["is_bad"] and not stored["compiled"] and player.outcome.is_finite()
        if is_cured and not self._facts["at_fault"]:
            return _NEVER_REPRODUCED
        if is_cured and splice.unsure:
            return (
                f"The edited code on {_lines(splice.unsure)} uses a value that the capsule "
                "lacks, and got the first step's. So the finite result says nothing about a fix."
            )
        code = code_digest(entries)
        is_unchanged = all(code.get(name, each) == each for name, each in stored["code"].items())
        if is_cured and is_unchanged and stored["at_fault"] and not player.outcome.findings:
            self._writer.note(_NOTHING_CHANGED)
        return None

    def _check_compiled(self, entries: list[Entry]) -> None:
        """The step was bad only when compiled, so an eager replay alone would be an all-clear."""
        player, step = Player(self._tracker, compiled=True), self._facts["step"]
        with player.leaving_no_trace(entries), self._tracker.replaying(step, watched=False):
            player.play(entries)
        if not player.outcome.is_finite():
            message = "The step still makes a NaN or Inf when it runs compiled."
            finding = Finding("critical", "compiled_only", message, step=step)
            if (place := player.outcome.first_bad) and place.stack:
                finding.file, finding.line, _ = place.stack[0]
                finding.details = site_details(finding.file, finding.line, place.stack)
            self._writer.put_finding(finding.kind, finding)

    def _say_what_runs(self, stored: dict[str, Any], splice: Splice) -> None:
        note = self._writer.note
        note(f"Only step {stored['step']} was checked, as a replay of its capsule.")
        if splice.edited:
            note(f"The replay ran the edited code on {_lines(splice.edited)}. {_PYTHON_IS_NOT_RUN}")
        if splice.outdated:
            note(
                f"The code that was on {_lines(splice.outdated)} has changed, but the script's "
                "first steps did not run the new code. The replay ran the old."
            )
        for what in stored["left_out"]:
            note(f"The capsule lacks {what}, so the script's own stood in.")


def _lines(entries: list[Entry]) -> str:
    places = (f"{Path(each.stack[0][0]).name}:{each.stack[0][1]}" for each in entries if each.stack)
    return ", ".join(dict.fromkeys(places))
