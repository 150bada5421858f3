"""Finds the user's frames under a call."""

import os
import sys
import threading
from collections.abc import Sequence
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from probe_runner.capture.user_files import is_user_file
from probe_runner.results.findings import is_installed

_MAX_CACHED = 50_000
_graph_task = torch._C._current_graph_task_id

Frame = tuple[str, int, str]


class Site(NamedTuple):
    """The innermost frame outside torch and this package. `stack` starts with that frame.

    If all of its frames are in installed packages, it ends with the nearest frame that is not.
    """

    file: str | None
    line: int | None
    stack: tuple[Frame, ...]


_NOWHERE = Site(None, None, ())


class _UserFiles(dict[str, str | None]):
    """Maps a code object's file name to its full path, or to None if it is not the user's."""

    def __missing__(self, file: str) -> str | None:
        if not is_user_file(file):
            self[file] = None
        else:
            self[file] = file if file.startswith("<") else os.path.abspath(file)
        return self[file]


_user_files = _UserFiles()
_is_installed = cache(is_installed)


class LazyStack(Sequence[Frame]):
    """The user's frames as of now. Their files and lines are looked up only if it is read."""

    __slots__ = ("_frames", "_places")

    def __init__(self, skipped: int = 1, most: int = -1) -> None:
        """It starts after the `skipped` innermost frames. In the user's code, it reads `most`."""
        self._frames: tuple[Frame, ...] | None = None
        places: list[tuple[CodeType, int]] = []
        frame: FrameType | None = sys._getframe(skipped)
        if frame is not None and not _user_files[frame.f_code.co_filename]:
            most = -1  # The user's frame may be any number of torch's away.
        while frame is not None and most:
            places.append((frame.f_code, frame.f_lasti))
            frame, most = frame.f_back, most - 1
        self._places = places

    def _read(self) -> tuple[Frame, ...]:
        if self._frames is None:
            self._frames = tuple(
                (file, _line_of(code, offset), code.co_name)
                for code, offset in self._places
                if (file := _user_files[code.co_filename])
            )
        return self._frames

    def __getitem__(self, index: Any) -> Any:
        return self._read()[index]

    def __len__(self) -> int:
        return len(self._read())


def _line_of(code: CodeType, offset: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


class SiteFinder:
    """Finds the site of a call.

    A walk up the stack can stop at `boundary`, the code of `CallRunner.run`: the frames beyond it
    are already in the site of the enclosing call.
    """

    boundary: CodeType | None = None
    _backward: tuple[int, LazyStack] | None = None  # The thread and frames that started it.

    def __init__(self, stack_depth: int) -> None:
        self._frames_kept = stack_depth + 1
        # In a replay, a stack is cut at `player`, and continued with the frames that were `taped`.
        self.player: CodeType | None = None
        self.taped: tuple[Frame, ...] = ()
        self._sites: dict[tuple[Frame, ...], Site] = {}

    def here(self, enclosing: Site | None = None, start: FrameType | None = None) -> Site:
        """The current site. Given that of the enclosing call, only frames within it are read.

        `start` saves the walk through frames that are known to be the probe's own.
        """
        if enclosing is None:
            frames = self._frames(None, start)
            if self._backward is not None and self.on_backward_thread():
                frames += self.taped or tuple(self._backward[1])
            return self._site(frames)
        frames = self._frames(self.boundary, start)
        return self._site(frames + enclosing.stack) if frames else enclosing

    def backward_begins(self) -> None:
        self._backward = threading.get_ident(), LazyStack()

    def backward_ends(self) -> None:
        self._backward = None

    def on_backward_thread(self) -> bool:
        """Whether this is an accelerator's backward thread, which lacks the script's frames."""
        started = self._backward
        return started is not None and started[0] != threading.get_ident() and _graph_task() != -1

    def instruction(self) -> tuple[int, int] | None:
        """Tells the call that the user's code is making from the others on the same line."""
        frame: FrameType | None = sys._getframe(2)
        while frame and _user_files[frame.f_code.co_filename]:  # A task's frames look like theirs.
            frame = frame.f_back
        while frame and not _user_files[frame.f_code.co_filename]:
            frame = frame.f_back
        return None if frame is None else (id(frame.f_code), frame.f_lasti)

    def inside(self, code: CodeType) -> Site | None:
        """The current site, or None if no user code has been entered since `code` was."""
        return self.here() if self._frames(code) else None

    def outside(self, code: CodeType) -> Site:
        """The current site, without the frames that were entered since `code` was."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not code:
            frame = frame.f_back
        return self._site(self._frames(None, frame))

    def _frames(self, until: CodeType | None, start: FrameType | None = None) -> tuple[Frame, ...]:
        frame: FrameType | None = start or sys._getframe(3)
        frames: tuple[Frame, ...] = ()
        has_own = False
        while frame is not None and (code := frame.f_code) is not until:
            if code is self.player:
                return frames + self.taped
            file = _user_files[code.co_filename]
            if file is not None:
                has_own = has_own or not _is_installed(file)
                if has_own or len(frames) < self._frames_kept:
                    frames += ((file, frame.f_lineno, code.co_name),)
                if has_own and len(frames) >= self._frames_kept:
                    break
            frame = frame.f_back
        return frames

    def _site(self, frames: tuple[Frame, ...]) -> Site:
        """One object for each stack, so that sites compare by identity."""
        site = self._sites.get(frames)
        if site is None:
            if len(self._sites) > _MAX_CACHED:
                self._sites.clear()
            stack = frames[: self._frames_kept]
            own = [frame for frame in frames if not _is_installed(frame[0])]
            stack += tuple(frame for frame in own[:1] if frame not in stack)
            new = Site(*stack[0][:2], stack) if stack else _NOWHERE
            site = self._sites[frames] = self._sites.setdefault(stack, new)
        return site
