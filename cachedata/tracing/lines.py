"""Finds the line on which a dataset's own code draws, for the warning."""

import sys
from types import FrameType
from typing import Any

from ..introspect.libraries import is_users
from ..introspect.randomness import RNGMonitor, counted_by
from ..runtime.log import ignoring_errors
from ..transforms.steps import Arguments
from .sites import Sites

#: Each costs a look at every generator.
_MOST_LINES = 5000


def drawing_line(sites: Sites, monitor: RNGMonitor, index: int, seed: int) -> str | None:
    """Return "file, line n", or None if it does not draw again on a line of the user's."""
    finder, previous = _Finder(sites, monitor), sys.gettrace()
    with ignoring_errors("looking for the line that draws"), monitor.fork_rng(seed), counted_by(monitor):
        finder.state = monitor.snapshot()
        sys.settrace(finder.event)
        try:
            sites.read(index, finder)
        finally:
            sys.settrace(previous)
    return finder.found


class _Finder:
    def __init__(self, sites: Sites, monitor: RNGMonitor) -> None:
        self.found: str | None = None
        self.state = b""
        self._sites, self._monitor = sites, monitor
        self._line: str | None = None
        self._lines = 0
        self._paused = False

    def event(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._paused or self.found or self._lines > _MOST_LINES or not _is_written_by_user(frame):
            return None
        self._look()
        if event == "return" and frame.f_back and _is_written_by_user(frame.f_back):
            frame = frame.f_back
        self._line, self._lines = f"{frame.f_code.co_filename}, line {frame.f_lineno}", self._lines + 1
        return self.event

    def _look(self) -> None:
        if self._monitor.snapshot() != self.state:
            self.found = self.found or self._line

    def called(self, site: int, arguments: Arguments) -> Any:
        self._look()
        self._paused = True
        try:
            return self._sites.transforms[site](*arguments.args, **arguments.kwargs)
        finally:
            self.state, self._paused = self._monitor.snapshot(), False

    def trace_into(self, site: int, inside: Any, arguments: Arguments) -> Any:
        return self.called(site, arguments)

    def touched(self, site: int, harmless: bool) -> None:
        """Allow it, since the real steps are running."""


def _is_written_by_user(frame: FrameType) -> bool:
    module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
    return is_users(module) and not module.startswith("namedtuple_") and "-packages/" not in file
