"""The lock on a folder that is being built.

It is a POSIX record lock. The kernel drops it when its process ends, however that happens, and forked workers
do not inherit it. It does not keep threads apart, and closing any descriptor of its file drops it, so each
process also notes which folders it holds.
"""

import errno
import fcntl
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .files import LOCK

_BUSY = (errno.EACCES, errno.EAGAIN)
_own: dict[str, threading.Lock] = {}
os.register_at_fork(after_in_child=_own.clear)


class Busy(Exception):
    """Someone else holds the lock."""


def _refuse() -> None:
    raise Busy


@contextmanager
def holding(folder: Path, before_waiting: Callable[[], None] = _refuse) -> Iterator[None]:
    """Makes the folder if need be. By default, raises Busy instead of waiting."""
    own = _own.setdefault(os.path.realpath(folder), threading.Lock())
    if not own.acquire(blocking=False):
        before_waiting()
        own.acquire()
    try:
        while (fd := _acquire(folder / LOCK, before_waiting)) is None:
            pass
        try:
            yield
        finally:
            os.close(fd)
    finally:
        own.release()


def is_held(folder: Path) -> bool:
    own = _own.setdefault(os.path.realpath(folder), threading.Lock())
    if not own.acquire(blocking=False):
        return True
    try:
        with suppress(OSError), (folder / LOCK).open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
        return False
    finally:
        own.release()


def _acquire(path: Path, before_waiting: Callable[[], None]) -> int | None:
    """None if the holder before us published or removed the folder, and the file with it."""
    path.parent.parent.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.parent.parent.mkdir(exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except (FileNotFoundError, FileExistsError):
        if any(place.is_symlink() or place.is_file() for place in path.parents[:2]) or path.is_symlink():
            raise  # No race, but something in the way.
        return None
    try:
        if not _try(fd, fcntl.LOCK_EX):
            before_waiting()
            fcntl.lockf(fd, fcntl.LOCK_EX)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(fd), path.stat()):
                return fd
    except BaseException:
        os.close(fd)
        raise
    os.close(fd)
    return None


def _try(fd: int, kind: int) -> bool:
    try:
        fcntl.lockf(fd, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in _BUSY:
            raise
        return False
    return True
