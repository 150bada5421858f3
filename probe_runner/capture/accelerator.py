"""The two states in which an accelerator cannot be read: it records a graph, or it has failed."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from probe_runner.capture.patches import wrap
from probe_runner.capture.tracker import Tracker

_GRAPH_NOTE = (
    "What runs in a CUDA graph was not observed, as it was captured or replayed. "
    "Run the script without the graph to see it."
)


def install_accelerator_rules(tracker: Tracker, undo: ExitStack) -> None:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return
    tracker.bus.is_scripts_error = lambda error: _passed_to_script(tracker, error)
    module = torch.get_device_module(accelerator)

    def is_capturing() -> bool:
        # A wait would void the graph. Asking a device that is not in use would start it.
        try:
            capturing = module.is_initialized() and module.is_current_stream_capturing()
        except torch.AcceleratorError:
            return False  # The device has failed, and the tasks must still report what they know.
        if capturing:
            tracker.owner.note(_GRAPH_NOTE)
        return bool(capturing)

    def noting(original: Callable[..., Any]) -> Callable[..., Any]:
        def replay(graph: Any) -> Any:
            if tracker.watching and any(each.watches_calls for each in tracker.bus.active):
                tracker.owner.note(_GRAPH_NOTE)
            return original(graph)

        return replay

    if hasattr(module, "is_current_stream_capturing"):
        tracker.bus.is_paused = is_capturing
    wrap(undo, torch.cuda.CUDAGraph, "replay", noting)


def _passed_to_script(tracker: Tracker, error: Exception) -> bool:
    """A kernel that trips an assert makes every later wait fail, and a task's is often the first.

    The script gets the error at once, as it would have at its own next wait.
    """
    if not isinstance(error, torch.AcceleratorError) or tracker.closing and tracker.crash is None:
        return False

    def raise_error() -> None:
        raise error.with_traceback(None)

    tracker.owner.note("The device failed, so the values that were still on it could not be read.")
    tracker.interruption = tracker.interruption or raise_error
    return True
