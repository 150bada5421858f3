"""Runs a module's or API function's call between its events."""

from collections.abc import Callable
from typing import Any

from probe_runner.capture.events import Call
from probe_runner.capture.sources.gradients import GradientRecords, InputEdges
from probe_runner.capture.tracker import Tracker


class CallRunner:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        tracker.sites.boundary = CallRunner.run.__code__
        self.gradients = GradientRecords(tracker)

    def run(
        self,
        call: Call,
        invoke: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        afterwards: Callable[[Call], None] | None = None,
    ) -> Any:
        """`afterwards` runs just before `after_call`, even if the level leaves this call out."""
        tracker, thread = self._tracker, self._tracker.thread
        recorded = tracker.bus.wants_calls and call.kind in tracker.kinds
        outer = thread.call
        try:
            edges = tracker.guarded(self._begin, call) if recorded else None
            thread.call = call
            call.result = invoke(*args, **kwargs)
            thread.call = outer
            if tracker.watching and (recorded or afterwards):
                tracker.guarded(self._end, call, recorded, edges, afterwards)
            return call.result
        finally:
            thread.call = outer
            call.release()

    def _begin(self, call: Call) -> InputEdges | None:
        self._tracker.bus.before_record(call)
        return InputEdges.of(call)

    def _end(
        self,
        call: Call,
        recorded: bool,
        edges: InputEdges | None,
        afterwards: Callable[[Call], None] | None,
    ) -> None:
        if afterwards is not None:
            afterwards(call)
        if recorded:
            self._tracker.bus.after_record(call)
        if edges is not None:
            self.gradients.follow(call, edges)
