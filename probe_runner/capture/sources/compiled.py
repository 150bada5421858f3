"""torch.compile: compiled code hides its operations, so by default it is run eagerly."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from probe_runner.capture.import_hook import AfterImport
from probe_runner.capture.patches import wrap
from probe_runner.capture.tracker import Tracker

_EAGER_NOTE = (
    "torch.compile was switched off, so that each operation could be seen. Eager results can "
    "differ from compiled ones in their last bits. compile=keep leaves it on."
)
_KEPT_NOTE = "What runs inside torch.compile was not observed. compile=eager shows it."


def install_compile_policy(tracker: Tracker, undo: ExitStack) -> None:
    eager = tracker.settings.compile == "eager"

    def noting(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def choose_callback(callback: Any) -> Any:
            if eager and _is_traced_for_autograd():
                return callback
            if callback and tracker.running:
                tracker.owner.note(_EAGER_NOTE if eager else _KEPT_NOTE)
            return original(callback)

        return choose_callback

    def apply_policy() -> None:
        wrap(undo, torch._dynamo.eval_frame, "_callback_from_stance", noting)
        if eager:
            undo.enter_context(torch.compiler.set_stance("force_eager"))

    # Importing dynamo takes seconds, so it is left to the script.
    hook = AfterImport("torch._dynamo", lambda: tracker.guarded(apply_policy))
    undo.callback(hook.remove)
    hook.install()


def _is_traced_for_autograd() -> bool:
    """`torch.cond` and its kin trace their own branches, and have no backward without that.

    They set this flag of dynamo's while they do so.
    """
    return torch._dynamo.config.allow_empty_graphs and torch.is_grad_enabled()
