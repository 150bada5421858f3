"""Functions that one task asks to follow by name, such as `DataLoader.__iter__`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from probe_runner.capture.bus import Subscriber
from probe_runner.capture.graph_recording import is_tracing, never_compile
from probe_runner.capture.patches import wrap
from probe_runner.capture.tracker import Tracker

Handler = Callable[..., None]


class FollowedSource:
    def __init__(self, tracker: Tracker, subscriber: Subscriber) -> None:
        self._tracker = tracker
        self._subscriber = subscriber

    def install(
        self, undo: ExitStack, owner: Any, name: str, before: Handler | None, after: Handler | None
    ) -> None:
        def wrapper(original: Callable[..., Any]) -> Callable[..., Any]:
            def followed(*args: Any, **kwargs: Any) -> Any:
                if is_tracing():
                    return original(*args, **kwargs)
                if before is not None:
                    self._send(lambda: before(*args, **kwargs))
                result = original(*args, **kwargs)
                if after is not None:
                    self._send(lambda: after(result, *args, **kwargs))
                return result

            return followed

        wrap(undo, owner, name, wrapper)

    def _send(self, action: Callable[[], None]) -> None:
        tracker = self._tracker
        if tracker.running and not (tracker.thread.busy or self._subscriber.failed):
            tracker.guarded(tracker.bus.send, ((self._subscriber, action),))


never_compile(FollowedSource._send, nor_its_callees=True)
