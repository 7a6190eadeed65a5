"""Notices the exceptions that the user's code catches, since it may answer them with a stand-in."""

import errno
import io
import sys
from collections.abc import Iterable
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from .bytecode import code_names, has_try
from .libraries import is_users
from .objects import users_functions

#: These say what is at a path, and a change there is a change to the source.
_ABOUT_PATHS = errno.ENOENT, errno.EEXIST, errno.EISDIR, errno.ENOTDIR
#: What databases and torch call a failure that another try may not meet.
_PASSING = "OperationalError", "OutOfMemoryError", "TimeoutError", "ConnectionError"


class Caught(NamedTuple):
    place: str
    kind: str
    #: Whether it comes from the state of a machine or a network, and not from what the data holds.
    may_pass: bool


def may_swallow(roots: Iterable[Any]) -> bool:
    """Return whether the user's code has any means to catch an exception after it is set up."""
    codes = {function.__code__ for function in users_functions(roots)}
    return any(
        has_try(code) or "suppress" in code_names(code) or code.co_name == "__exit__"
        for code in codes
        if code.co_name != "__init__"
    )


class ErrorTrace:
    """The exceptions that reach a handler of the user's inside `with`, in this thread. It slows calls."""

    def __init__(self) -> None:
        self.caught: set[Caught] = set()

    def __enter__(self) -> None:
        self.caught, self._previous = set(), sys.gettrace()
        sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._previous)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if not frame.f_code.co_exceptiontable or not is_users(frame.f_globals.get("__name__")):
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, details: Any) -> Any:
        if event == "exception":
            cls, error, trace = details
            if issubclass(cls, Exception) and not issubclass(cls, StopIteration):
                place = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
                self.caught.add(Caught(place, cls.__name__, _may_pass(error, trace)))
        return self._on_event


def _may_pass(error: BaseException, trace: TracebackType | None, depth: int = 4) -> bool:
    if not isinstance(error, OSError):
        origin = error.__cause__ or error.__context__
        if depth and origin and _may_pass(origin, origin.__traceback__, depth - 1):
            return True
        return isinstance(error, MemoryError) or type(error).__name__ in _PASSING
    if isinstance(error, FileNotFoundError | io.UnsupportedOperation) or error.errno in _ABOUT_PATHS:
        return False
    while trace and trace.tb_next:
        trace = trace.tb_next
    # PIL reports a broken image as an OSError without a number.
    by_pil = trace and str(trace.tb_frame.f_globals.get("__name__")).startswith("PIL.")
    return error.errno is not None or not by_pil
