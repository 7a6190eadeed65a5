"""The lock on a folder that is being built.

The system's file lock does not keep threads apart, and closing any descriptor of its file drops it. So each
process also notes which folders it holds. Nor does the lock always reach other machines: see `owner.py`.
Windows cannot rename a folder with an open file, so there the lock is kept only until the owner is noted.
"""

import errno
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..runtime.platform import forks
from ..runtime.platform.files import MOVES_OPEN_FILES, lock, try_lock, when_free
from . import owner
from .files import LOCK

#: The seconds between looks at a folder whose owner the lock does not keep out.
_PAUSE = 1.0
#: More stale handles in a row than this mean that the mount itself is stale.
_MOST_STALE = 20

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
        with _acquire(folder, before_waiting):
            yield
    finally:
        own.release()


def is_held(folder: Path) -> bool:
    own = _own.setdefault(os.path.realpath(folder), threading.Lock())
    if not own.acquire(blocking=False):
        return True
    try:
        with suppress(OSError), (folder / LOCK).open("rb") as file:
            return not try_lock(file.fileno(), shared=True) or owner.is_claimed(folder)
        return False
    finally:
        own.release()


def _acquire(folder: Path, before_waiting: Callable[[], None]) -> ExitStack:
    """Lock the folder and become its owner. Return what undoes both."""
    stale = 0
    while True:
        try:
            with ExitStack() as held:
                if (fd := _open(folder / LOCK)) is None:
                    continue
                (locked := held.enter_context(ExitStack())).callback(_close, fd)
                if not try_lock(fd):
                    before_waiting()
                    lock(fd)
                # At any point, the last holder may have published or removed the folder.
                with suppress(FileNotFoundError):
                    if not os.path.samestat(os.fstat(fd), (folder / LOCK).stat()):
                        continue
                    held.callback(owner.release, folder)
                    if not owner.claim(folder):
                        before_waiting()
                        owner.require_progress(folder)
                        locked.close()
                        time.sleep(_PAUSE)
                    elif os.path.samestat(os.fstat(fd), (folder / LOCK).stat()):
                        if not MOVES_OPEN_FILES:
                            locked.close()
                        return held.pop_all()
            stale = 0
        except OSError as error:  # NFS answers so if that holder was on another machine.
            if error.errno != errno.ESTALE or (stale := stale + 1) > _MOST_STALE:
                raise
            time.sleep(_PAUSE / 10)


def _open(path: Path) -> int | None:
    """Open the lock's file, or return None if its folder was published or removed meanwhile."""
    path.parent.parent.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.parent.parent.mkdir(exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        return when_free(os.open, path, os.O_RDWR | os.O_CREAT, 0o666)
    except (FileNotFoundError, FileExistsError):
        if any(parent.is_symlink() or parent.is_file() for parent in path.parents[:2]) or path.is_symlink():
            raise  # No race, but something in the way.
        return None


def _close(fd: int) -> None:
    with suppress(OSError):  # The file may be stale, and nothing was written to it.
        os.close(fd)
