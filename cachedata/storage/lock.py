"""The lock on a folder that is being built.

The system's file lock does not keep threads apart, and closing any descriptor of its file drops it. So each
process also notes which folders it holds.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..runtime.platform import forks
from ..runtime.platform.files import lock, try_lock
from .files import LOCK

_own: dict[str, threading.Lock] = {}
forks.register_at_fork(after_in_child=_own.clear)


class Busy(Exception):
    """Someone else holds the lock."""


def _refuse() -> None:
    raise Busy


@contextmanager
def holding(folder: Path, before_waiting: Callable[[], None] = _refuse) -> Iterator[None]:
    """Hold a folder's lock, making the folder if need be. By default, raise Busy instead of waiting."""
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
            return not try_lock(file.fileno(), shared=True)
        return False
    finally:
        own.release()


def _acquire(path: Path, before_waiting: Callable[[], None]) -> int | None:
    """Return the locked descriptor, or None if the last holder published or removed the folder."""
    path.parent.parent.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.parent.parent.mkdir(exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    except (FileNotFoundError, FileExistsError):
        if any(parent.is_symlink() or parent.is_file() for parent in path.parents[:2]) or path.is_symlink():
            raise  # No race, but something in the way.
        return None
    try:
        if not try_lock(fd):
            before_waiting()
            lock(fd)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(fd), path.stat()):
                return fd
    except BaseException:
        os.close(fd)
        raise
    os.close(fd)
    return None
