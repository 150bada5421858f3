"""What a task's `probe_observe` is given: events to subscribe to, and places to write."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from probe_runner.capture.bus import Subscriber
from probe_runner.capture.events import Handlers
from probe_runner.capture.sites import Site
from probe_runner.capture.sources.followed import FollowedSource, Handler
from probe_runner.capture.tracker import Tracker
from probe_runner.config.settings import Settings
from probe_runner.job.environment import TEST_VARIABLE
from probe_runner.results.findings import Finding
from probe_runner.results.ignoring import Ignores
from probe_runner.store.tables import TableWriter
from probe_runner.store.writer import ProcessWriter
from probe_runner.taping.recorder import Listener
from probe_runner.taping.taping import Taping


class Session:
    """One task's view of one process. A handler's own torch calls are not captured."""

    def __init__(
        self,
        settings: Settings,
        tracker: Tracker,
        subscriber: Subscriber,
        writer: ProcessWriter,
        request_stop: Callable[[str, bool], None],
    ) -> None:
        self.settings = settings
        self.readings = tracker.bus.readings
        self._tracker = tracker
        self._subscriber = subscriber
        self._writer = writer
        self._request_stop = request_stop
        self._ignores = Ignores(settings.ignore)
        self._ignored_in_event: int | None = None

    def subscribe(self, *, views: bool = True, **handlers: Callable[..., None]) -> None:
        """Take the keywords of `Handlers`. Only the capture that they need is switched on.

        A further call adds its handlers to the earlier ones.
        """
        self._subscriber.handlers.append(Handlers(views=views, **handlers))
        self._tracker.bus.rewire()

    def following(
        self, owner: object, name: str, before: Handler | None = None, after: Handler | None = None
    ) -> ExitStack:
        """A context in which `owner.name`, a function that no event covers, calls handlers.

        `before` gets the function's arguments, and `after` its result and then its arguments.
        They run in every step, so that they see a model being built: `watching` tells the chosen.
        """
        undo = ExitStack()
        FollowedSource(self._tracker, self._subscriber).install(undo, owner, name, before, after)
        return undo

    def tape(self, listener: Listener) -> Taping:
        """Tape each step from now on, so that the task's dormant members can watch a replay."""
        taping = Taping(self._tracker, self._subscriber, listener)
        taping.install(self._tracker.patches)
        return taping

    def count_observed(self) -> None:
        """Count something that the task checked without an event, so that the run can be clean."""
        self._subscriber.observed += 1

    def flush(self) -> None:
        """Write what every task has reported, before something that may kill the process."""
        self._tracker.owner.flush()

    @property
    def watching(self) -> bool:
        """Whether this task gets the events of the current step, on this rank."""
        return self._tracker.watching and self._subscriber in self._tracker.bus.active

    @property
    def step(self) -> int:
        return self._tracker.clock.step

    @property
    def world_size(self) -> int:
        return self._tracker.world.size

    @property
    def closing(self) -> bool:
        """Whether the user's code has ended. One last `step_end` follows that."""
        return self._tracker.closing

    @property
    def crash(self) -> BaseException | None:
        """The exception that ended the user's code. It is set before the task's context exits."""
        return self._tracker.crash

    @property
    def unrecorded_calls(self) -> int:
        """At L1 and mix, a count of the API calls that have no record, such as a hook's."""
        return self._tracker.unrecorded_calls

    def site(self) -> Site:
        """Where the user's code is now. The frames of the task's own handler are left out."""
        return self._tracker.sites.outside(self._tracker.bus.send.__code__)

    def instruction(self) -> Hashable:
        """Equal for all that runs inside one call that the user's code makes."""
        return self._tracker.sites.instruction()

    def modules(self) -> list[tuple[str, torch.nn.Module]]:
        """The modules of every model called so far, each with its path."""
        return self._tracker.paths.modules()

    def parameters(self, also: Sequence[torch.Tensor] = ()) -> dict[str, torch.nn.Parameter]:
        """The parameters of every model called so far, frozen ones too, by unique name.

        The models that hold the tensors in `also` count as called. Finding them is slow.
        """
        if also:
            self._tracker.paths.find_owners(also)
        return self._tracker.paths.parameters()

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """The optimizers that exist, whether or not they have stepped."""
        return list(self._tracker.optimizers.values())

    def table(self, name: str, columns: Mapping[str, str]) -> TableWriter:
        """Start a table. Column types: int, float, bool, str, bytes, ints, floats.

        `rank` is added when it is read. The table named `records` becomes `run.records`.
        """
        return self._writer.table(name, columns)

    def folder(self) -> Path:
        """This process's folder, for files that are not tables."""
        return self._writer.folder()

    def report(self, finding: Finding, key: Hashable | None = None) -> None:
        """Store a finding for `run.reported`. A later one with the same key replaces it."""
        if TEST_VARIABLE in os.environ:
            finding.details.setdefault("test", os.environ[TEST_VARIABLE])
        self._writer.put_finding(object() if key is None else key, finding)
        if self._tracker.replays:
            self._tracker.replay_findings.append(finding)
        self._ignored_in_event = self._tracker.seen if self.ignores(finding) else None

    def ignores(self, finding: Finding) -> bool:
        """Whether the key `ignore` accepts this finding. Report it all the same."""
        return self._ignores.entry_for(finding) is not None

    def retract(self, key: Hashable) -> None:
        self._writer.put_finding(key, None)

    def note(self, text: str) -> None:
        """Say in the report what could not be observed, or was cut. Repeats are dropped."""
        self._writer.note(text)

    def stop(self, reason: str, *, abort: bool = False) -> None:
        """End the user's code when this handler returns, on every rank.

        In the Python API, the `with` block ends quietly, or with `abort` raises ProbeAbort.
        It does nothing right after the handler has reported a finding that is ignored, nor in
        a replayed step.
        """
        if self._ignored_in_event != self._tracker.seen and not self._tracker.replays:
            self._request_stop(reason, abort)
