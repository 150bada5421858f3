"""Makes a warning name the line that it names without the probe.

A warning counts frames outwards to find its line, and the capture adds frames. Python would then
also show it only once, for all of the user's lines together.
"""

import re
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

from probe_runner.capture.patches import wrap
from probe_runner.capture.user_files import is_own_file

# The modules through which torch calls our modes, and our modes call torch.
_RELAYS = ("torch.overrides", "torch._ops", "torch._compile", "torch._dynamo.eval_frame")
_ADDED_MODULES = r"(probe_runner\.(capture|replay)\..*|torch\._ops|torch\.overrides)$"


def install_warning_sites(undo: ExitStack) -> None:
    # Warnings that land in the added frames skip the filters, and meet them at their right line.
    # The list is changed directly, since `filterwarnings` makes Python forget what it has shown.
    entry = ("always", None, Warning, re.compile(_ADDED_MODULES), 0)
    filters: list[object] = warnings.filters  # type: ignore[assignment]
    filters.insert(0, entry)
    undo.callback(lambda: filters.remove(entry) if entry in filters else None)
    wrap(undo, warnings, "_showwarnmsg", _relocating)


def _relocating(show: Callable[[warnings.WarningMessage], None]) -> Callable[..., None]:
    def show_at_right_line(warning: warnings.WarningMessage) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        place = (warning.filename, warning.lineno)
        depth = next((i for i, frame in enumerate(frames) if _place(frame) == place), None)
        # The second condition is true for the warning that `_warn_at` issues.
        if depth is None or frames[0].f_code is _warn_at.__code__:
            return show(warning)
        plain = _without_added(frames)
        right = plain[min(depth, len(plain) - 1)]
        if right is frames[depth] and not re.match(_ADDED_MODULES, _module(right)):
            return show(warning)
        return _warn_at(right, warning)

    return show_at_right_line


def _warn_at(frame: FrameType, warning: warnings.WarningMessage) -> None:
    # Under its own name, one of these modules would match our filter again.
    module = "torch" if re.match(_ADDED_MODULES, _module(frame)) else _module(frame)
    registry = frame.f_globals.setdefault("__warningregistry__", {})
    warnings.warn_explicit(warning.message, warning.category, *_place(frame), module, registry)


def _without_added(frames: list[FrameType]) -> list[FrameType]:
    """The stack, innermost first, as it would be without the probe."""
    kept: list[FrameType] = []
    beside_ours = False
    for frame in frames:
        if is_own_file(frame.f_code.co_filename):
            beside_ours = True
            while kept and _module(kept[-1]) in _RELAYS:
                kept.pop()
        elif not (beside_ours and _module(frame) in _RELAYS):
            # A function of torch's that hands itself to a mode is on the stack twice.
            if not (beside_ours and _hands_over(frame, kept)):
                kept.append(frame)
            beside_ours = False
    return kept or frames


def _hands_over(frame: FrameType, inner: list[FrameType]) -> bool:
    code = frame.f_code
    return bool(inner) and inner[-1].f_code is code and "handle_torch_function" in code.co_names


def _place(frame: FrameType) -> tuple[str, int]:
    return frame.f_code.co_filename, frame.f_lineno


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
