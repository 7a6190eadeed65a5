"""The library's own exceptions and warnings, and the escaping of all text that may reach a terminal."""

import copyreg
import re
import sys
import warnings
from functools import cache
from typing import Any

#: Control characters, line separators, the overrides that reorder text, and a file name's undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(*lines: object) -> str:
    """Join lines, with each one's control characters escaped. A line break inside one is escaped too."""
    return "\n".join(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(line)) for line in lines)


class CacheError(RuntimeError):
    """Something that cachedata was asked to do cannot be done. The message names the cause and the fix.

    Each argument is one line of the message.
    """

    def __str__(self) -> str:
        return printable(*self.args)

    def add_note(self, note: str) -> None:
        super().add_note(printable(*note.split("\n")))


class _WithCause(type):
    """The metaclass of a CacheError that is an exception of another class too."""


@cache
def _with_cause(cause: Any) -> Any:
    namespace = {"__module__": __name__, "__init__": CacheError.__init__, "__reduce__": CacheError.__reduce__}
    return _WithCause("CacheError", (CacheError, cause), namespace)


copyreg.pickle(_WithCause, lambda cls: (_with_cause, cls.__bases__[1:]))


def catchable_as(cause: BaseException, error: CacheError) -> CacheError:
    """Return the error in a class that code written for a missing or damaged file's own exception catches."""
    is_of_reading = isinstance(cause, OSError | ValueError | EOFError | KeyError)
    if not is_of_reading or isinstance(cause, RuntimeError) or type(type(cause)) is not type:
        return error
    cls: Any = type(cause)
    both = _with_cause(cls)(*error.args)
    for name in ("errno", "strerror", "filename") if isinstance(cause, OSError) else ():
        setattr(both, name, getattr(cause, name))
    return both


class CacheWarning(UserWarning):
    """Results are still right, but cachedata is not helping as much as it could."""

    def __str__(self) -> str:
        return printable(*self.args)


def warn(*lines: str) -> None:
    """Give a CacheWarning that names the line which called this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("cachedata.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(CacheWarning(*lines), stacklevel=level)


class Damaged(CacheError):
    """A cache's files are not as they were written."""

    def __init__(self, cause: str, folder: object = None) -> None:
        super().__init__(cause, folder)
        self.cause, self.folder = cause, folder

    def __str__(self) -> str:
        name, path = (f"The cache {self.folder}", self.folder) if self.folder else ("A cache", "FOLDER")
        return printable(
            f"{name} is damaged: {self.cause}.",
            f"Restore it from a copy, or remove it with `cachedata prune {path} --all` and build it again.",
        )


class NewerFormat(CacheError):
    """A cache was written by a later release."""
