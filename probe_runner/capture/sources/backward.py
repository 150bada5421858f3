"""The start and end of each backward, whichever function asked for it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from probe_runner.capture.graph_recording import is_tracing
from probe_runner.capture.patches import wrap
from probe_runner.capture.sources.gradients import GradientRecords
from probe_runner.capture.tracker import Tracker

ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__


class BackwardSource:
    def __init__(self, tracker: Tracker, gradients: GradientRecords) -> None:
        self._tracker = tracker
        self._gradients = gradients

    def install(self, undo: ExitStack) -> None:
        wrap(undo, torch.autograd, "_engine_run_backward", self._wrapper)

    def _wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        tracker, thread = self._tracker, self._tracker.thread

        def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not tracker.running:
                return original(roots, *args, **kwargs)
            if thread.busy:
                # A task runs this backward. Autograd's device threads are not marked busy and
                # would capture it, so keep it on this thread.
                with torch.autograd.set_multithreading_enabled(False):
                    return original(roots, *args, **kwargs)
            if tracker.in_backward():  # Reentrant checkpointing: a part of the outer backward.
                tracker.guarded(tracker.nodes.mark)
                return self._run(original, roots, args, kwargs)
            tracker.guarded(self._begin, roots)
            result = self._run(original, roots, args, kwargs)
            tracker.guarded(self._end, args[1])  # The engine's `keep_graph`.
            return result

        return run_backward

    def _run(self, original: Any, roots: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        thread = self._tracker.thread
        outer, thread.call = thread.call, None
        try:
            # The function mode is off while it handles `backward()`, and recomputation needs it.
            with self._tracker.modes.function_mode(on=self._tracker.modes.watches_functions):
                return original(roots, *args, **kwargs)
        finally:
            thread.call = outer

    def _begin(self, roots: Any) -> None:
        tracker = self._tracker
        self._gradients.finish_all(emit=False)  # A backward that raised leaves records open.
        tracker.backwards.clear()
        tracker.backward_passes += 1
        tracker.clock.backward_begins()
        tracker.refresh()
        if tracker.watching:
            tracker.sites.backward_begins()
        tensors = [root for root in roots if isinstance(root, torch.Tensor)]
        tracker.announce(tracker.bus.before_backward, tensors)

    def _end(self, keeps_graph: bool) -> None:
        tracker = self._tracker
        tracker.sites.backward_ends()
        tracker.nodes.mark_all()
        self._gradients.finish_all(emit=tracker.watching)
        tracker.backwards.clear()
        tracker.clock.after_backward = tracker.thread.module is None
        tracker.clock.backward_ends(is_last=tracker.clock.after_backward and not keeps_graph)
        tracker.announce(tracker.bus.after_backward)
        if tracker.clock.awaits_forward and not tracker.watching:
            tracker.clock.end_step()  # No call is seen now, and the next step may be a chosen one.
