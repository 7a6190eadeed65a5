"""The file that says which process builds in a folder.

Some network file systems grant a lock without telling other machines, but they all create a file for one
caller only. So whoever has the lock creates this file too. One that is there already is removed only if its
process is known to have ended.
"""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from ..errors import CacheError
from ..runtime.platform import mounts
from ..runtime.platform.files import remove
from .files import OWNER, WORK

#: Nobody waits for an owner on another machine that has written nothing for this many seconds.
_QUIET_SECONDS = 600


class _Owner(NamedTuple):
    """The defaults stand for one that has yet to write its file, or ended before it could."""

    host: str = "another machine"
    machine: str = ""
    pid: int = 0
    started: float | None = None
    has_shared_locks: bool = True

    @classmethod
    def own(cls, folder: Path) -> Self:
        pid, shared = os.getpid(), mounts.has_shared_locks(folder)
        return cls(socket.gethostname(), mounts.machine_id(), pid, _start_of(pid), shared)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return cls(*json.loads((folder / OWNER).read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return cls()

    def has_ended(self, own: Self) -> bool:
        """Return whether that is certain, given that `own` has the lock."""
        if self.machine == own.machine:
            return self.pid == own.pid or self.started is None or self.started != _start_of(self.pid)
        return self.has_shared_locks and own.has_shared_locks


def claim(folder: Path) -> bool:
    """Become the owner, unless there may be another. The caller holds the folder's lock."""
    own = _Owner.own(folder)
    if other := _Owner.read(folder):
        if not other.has_ended(own):
            return False
        remove(folder / OWNER)
    try:
        file = (folder / OWNER).open("x")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(json.dumps(own))
    except BaseException:
        remove(folder / OWNER)
        raise
    return True


def release(folder: Path) -> None:
    """Remove this process's file. If the folder was published or removed, another's may be in its place."""
    with suppress(OSError):
        if (owner := _Owner.read(folder)) and (owner.machine, owner.pid) == (
            mounts.machine_id(),
            os.getpid(),
        ):
            remove(folder / OWNER)


def is_claimed(folder: Path) -> bool:
    """Return whether an owner may be at work, although the lock is free."""
    other = _Owner.read(folder)
    return other is not None and not other.has_ended(_Owner.own(folder))


def require_progress(folder: Path) -> None:
    """Raise CacheError if the owner is on another machine, and seems to have stopped."""
    other = _Owner.read(folder)
    if other is None or other.machine == mounts.machine_id():
        return
    if (quiet := time.time() - (folder / WORK).stat().st_mtime) > _QUIET_SECONDS:
        raise CacheError(
            f"A process on {other.host} was filling {folder}, and has written nothing for {quiet // 60:.0f} "
            "minutes. The locks of this file system do not tell whether it has ended.",
            f"If it has, remove {folder / OWNER} and run again: the finished part is kept.",
        )


def _start_of(pid: int) -> float | None:
    """Return when a running process started, which tells it from a later one with its number."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return process.create_time()
    return None
