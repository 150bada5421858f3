"""Finds the user's frames under a call."""

import os
import sys
from types import CodeType, FrameType
from typing import NamedTuple

from probe_runner.capture.user_files import is_user_file

_MAX_CACHED = 50_000

Frame = tuple[str, int, str]


class Site(NamedTuple):
    """The innermost frame outside torch and this package. `stack` starts with that frame."""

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


class SiteFinder:
    """Finds the site of a call.

    A walk up the stack can stop at `boundary`, the code of `CallRunner.run`: the frames beyond it
    are already in the site of the enclosing call.
    """

    boundary: CodeType | None = None

    def __init__(self, stack_depth: int) -> None:
        self._frames_kept = stack_depth + 1
        # In a replay, the frames from the player's code outwards give way to the taped ones.
        self.player: CodeType | None = None
        self.taped: tuple[Frame, ...] = ()
        self._sites: dict[tuple[Frame, ...], Site] = {}

    def here(self, enclosing: Site | None = None) -> Site:
        """The current site. Given that of the enclosing call, only frames within it are read."""
        if enclosing is None:
            return self._site(self._frames(None))
        frames = self._frames(self.boundary)
        return self._site(frames + enclosing.stack) if frames else enclosing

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
        while frame is not None and (code := frame.f_code) is not until:
            if code is self.player:
                return frames + self.taped
            file = _user_files[code.co_filename]
            if file is not None:
                frames += ((file, frame.f_lineno, code.co_name),)
                if len(frames) == self._frames_kept:
                    break
            frame = frame.f_back
        return frames

    def _site(self, frames: tuple[Frame, ...]) -> Site:
        """One object for each stack, so that sites compare by identity."""
        stack = frames[: self._frames_kept]
        site = self._sites.get(stack)
        if site is None:
            if len(self._sites) > _MAX_CACHED:
                self._sites.clear()
            site = self._sites[stack] = Site(*stack[0][:2], stack) if stack else _NOWHERE
        return site
