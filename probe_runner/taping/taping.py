"""What a task uses to tape each step, to run one again and to store it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from probe_runner.capture.bus import Subscriber
from probe_runner.capture.events import Handlers, Update
from probe_runner.capture.sites import Frame, LazyStack
from probe_runner.capture.tracker import Tracker
from probe_runner.store import capsules
from probe_runner.taping.boundaries import Boundaries
from probe_runner.taping.entries import Entry, Held
from probe_runner.taping.operations import Operations
from probe_runner.taping.player import Outcome, Player
from probe_runner.taping.recorder import Listener, Recorder
from probe_runner.taping.saving import CapsuleWriter
from probe_runner.taping.tape import Tape
from probe_runner.taping.updates import Updater


class Taping:
    """Tapes the steps that `subscriber` watches, from `install` until `undo` closes.

    A replay must not run inside a handler: ask for it with `later`. The tape may be cut by then,
    so take `tape` in the handler.
    """

    def __init__(self, tracker: Tracker, subscriber: Subscriber, listener: Listener) -> None:
        self._tracker = tracker
        self._subscriber = subscriber
        self.place: Sequence[Frame] = ()  # The script's frames at the latest backward or update.
        self._recorder = Recorder(tracker, listener, self._notify)
        self._recorder.mode = Operations(self._recorder)

    def install(self, undo: ExitStack) -> None:
        recorder = self._recorder
        Boundaries(recorder).install(undo)
        undo.callback(recorder.close)
        # The tape learns of a backward before the task does, and is cut after the task has seen it.
        first = Handlers(after_backward=self._after_backward, before_update=self._before_update)
        self._subscriber.handlers.insert(0, first)
        self._subscriber.handlers.append(
            Handlers(
                after_update=self._after_update,
                step_end=lambda step: recorder.step_ends(),
            )
        )
        self._tracker.bus.rewire()
        recorder.resume()

    def _before_update(self, update: Update) -> None:
        self.place = LazyStack()
        self._recorder.update_begins()

    def _after_backward(self) -> None:
        self.place = LazyStack()
        self._recorder.backward_ended()

    def _after_update(self, update: Update) -> None:
        self._recorder.cut()
        self._recorder.resume()

    def _notify(self, handler: Callable[..., None], *args: Any) -> None:
        if not self._subscriber.failed:
            self._tracker.guarded(self._tracker.bus.send, ((self._subscriber, handler),), *args)

    @property
    def tape(self) -> Tape:
        return self._recorder.tape

    @property
    def weight_write(self) -> Entry | None:
        """The script's latest write to a weight outside an optimizer."""
        return self._recorder.weight_write

    def take_written(self) -> list[torch.Tensor]:
        """The weights that the script has written by hand since this was last asked."""
        written = list(self._recorder.written.values())
        self._recorder.written.clear()
        return written

    def optimizers(self) -> list[Optimizer]:
        return self._tracker.optimizers_in_use()

    def later(self, action: Callable[[], None]) -> None:
        """Run `action` when the present event is over, before the script goes on."""

        def run() -> None:
            self._recorder.untaped(self._tracker.bus.send, (((self._subscriber, action),),), {})

        self._tracker.postpone(run)

    def rerun(
        self,
        tape: Tape,
        *,
        compiled: bool = False,
        together: bool = False,
        scale: float = 1,
        change: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> Outcome:
        """Run the step again, unwatched. `change` may replace each tensor that needs no gradient.

        `scale` multiplies a GradScaler's scale.
        """
        compiled = compiled and tape.last_compiled() is not None
        player = Player(
            self._tracker, compiled=compiled, alone=not together, inputs=_rescaled(tape, scale)
        )
        player.change = change
        with self._replaying(
            player, self._entries(tape, together), self._tracker.clock.step, False
        ):
            pass
        return player.outcome

    def trace(
        self,
        tape: Tape,
        step: int,
        *,
        together: bool = False,
        scale: float = 1,
        then_update: tuple[Optimizer | None, torch.Tensor, Sequence[Frame]] | None = None,
    ) -> Outcome:
        """Run the step again, watched by the dormant tasks. `together`: every rank does so.

        `then_update` names one weight to update on trial, so that its gradient has an effect.
        """
        player = Player(self._tracker, alone=not together, inputs=_rescaled(tape, scale))
        with self._replaying(player, self._entries(tape, together), step, True):
            if then_update is not None and player.outcome.error is None:
                optimizer, weight, stack = then_update
                Updater(self._tracker, player).try_update(optimizer, weight, stack)
        return player.outcome

    def trace_write(self, tape: Tape, write: Entry, step: int) -> Outcome:
        """Run the step again, watched, and then on trial a write that it is about to make."""
        player = Player(self._tracker)
        with self._replaying(player, [*self._entries(tape), write], step, True):
            pass
        return player.outcome

    def trace_update(
        self,
        optimizer: Optimizer,
        weight: torch.Tensor,
        gradient: torch.Tensor | None,
        stack: Sequence[Frame],
        step: int,
    ) -> Outcome:
        """Update one weight on trial, watched, from the finite part of it and of `gradient`."""
        player = Player(self._tracker)
        gradient = torch.zeros_like(weight) if gradient is None else _finite(gradient)
        with self._replaying(player, [], step, True):
            Updater(self._tracker, player).try_update(optimizer, weight, stack, gradient, _finite)
        return player.outcome

    def save(self, tape: Tape, folder: Path, budget: float, **facts: Any) -> tuple[Path, list[str]]:
        """Write a capsule into a process's folder. Return it, and what the budget left out.

        `facts` are `step`, `at_fault`, `is_bad`, `together`, `compiled` and the replay's `scale`.
        """
        factor = facts["scale"]
        held = _rescaled(tape, factor)
        for reference, value in held.items():
            reference.copy = value
        facts["scale"] = next((float(each) for each in held.values()), None)
        facts |= {"rank": self._tracker.world.rank, "trains": tape.has_backward}
        capsule = capsules.folder_for(folder, facts["step"])
        writer = CapsuleWriter(self._tracker, tape, budget)
        writer.write(capsule, facts)
        return capsule, writer.left_out

    def _entries(self, tape: Tape, together: bool = False) -> list[Entry]:
        entries = tape.steps_to_run()
        if tape.has_graph and self._tracker.world.size > 1 and not together:
            # DDP is waiting for the script's backward, and would take a replayed one for it.
            return [each for each in entries if each.kind not in ("backward", "chore")]
        return entries

    @contextlib.contextmanager
    def _replaying(
        self, player: Player, entries: list[Entry], step: int, watched: bool
    ) -> Iterator[None]:
        with (
            player.leaving_no_trace(entries),
            self._tracker.replaying(step, watched) as player.outcome.findings,
        ):
            player.play(entries)
            yield


def _rescaled(tape: Tape, factor: float) -> dict[Held, torch.Tensor]:
    scale = tape.scale
    return {} if scale is None or scale.copy is None else {scale: scale.copy * factor}


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().nan_to_num(0, 0, 0)
