"""The package's logger. At debug level it tells how steps were classified, and which errors were ignored."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

logger = logging.getLogger("cachedata")
_HANDLE = logging.Logger.handle.__code__


def is_logging() -> bool:
    """Return whether this thread is inside a log handler."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _HANDLE:
        frame = frame.f_back
    return frame is not None


def log_ignored(doing: str) -> None:
    """Log the exception that is being handled. `doing` completes "Ignored an error while ..."."""
    if not is_logging():  # The hooks that watch a dataset see a handler's calls too.
        logger.debug("Ignored an error while %s", doing, exc_info=True)


@contextmanager
def ignoring_errors(doing: str) -> Iterator[None]:
    """Like `suppress(Exception)`, but log the exception."""
    try:
        yield
    except Exception:
        log_ignored(doing)
