"""Tells a dataset that cannot be read here by an integer from one that has a damaged sample."""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

from ..builder.probing import spread
from ..errors import CacheError
from ..introspect.libraries import is_library
from ..introspect.naming import file_of
from ..introspect.randomness import RNGMonitor
from ..tracing.copies import Copy
from ..tracing.plan import Unsplittable

_TRIES = 4
#: What a key of the wrong kind, or a handle that is yet to be opened, leads to.
_MISUSES = (TypeError, AttributeError, LookupError, NameError, AssertionError)


@contextmanager
def declining_if_unreadable(dataset: Any) -> Iterator[None]:
    """Turn a failed build into Unsplittable, if the dataset may work in a worker or with other keys."""
    try:
        yield
    except CacheError as error:
        cause = error.__cause__
        # A dict is more likely a mistake, such as a dict of splits.
        if cause is None or isinstance(dataset, dict) or " failed to load: " not in str(error):
            raise
        if not _fails_alike(dataset, type(cause)):
            raise
        raise Unsplittable(
            f"no sample can be read here by an integer index ({type(cause).__name__}: {cause})",
            "To cache it, open its files on first use, not in a worker_init_fn, and let it take integers.",
        ) from None


def _fails_alike(dataset: Any, kind: type) -> bool:
    working = Copy(dataset, set()).root
    with RNGMonitor([dataset]).fork_rng(0):
        for index in spread(len(dataset), _TRIES):
            try:
                working[index]
            except Exception as error:
                if type(error) is kind and _is_misuse(error, has_file=file_of(dataset, index) is not None):
                    continue
            return False
    return True


def _is_misuse(error: Exception, has_file: bool) -> bool:
    if isinstance(error, _MISUSES):
        return True
    # As in `raise RuntimeError("call open() first")`. A decoder raises these too.
    *_, (frame, _) = walk_tb(error.__traceback__)
    is_own = not is_library(frame.f_globals.get("__name__"))
    return type(error) in (RuntimeError, ValueError) and is_own and not has_file
