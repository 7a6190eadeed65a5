"""The package's logger. At debug level it tells how steps were classified, and which errors were ignored."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("cachedata")


def log_ignored(doing: str) -> None:
    """Log the exception that is being handled. `doing` completes "Ignored an error while ..."."""
    logger.debug("Ignored an error while %s", doing, exc_info=True)


@contextmanager
def ignoring_errors(doing: str) -> Iterator[None]:
    """Like `suppress(Exception)`, but log the exception."""
    try:
        yield
    except Exception:
        log_ignored(doing)
