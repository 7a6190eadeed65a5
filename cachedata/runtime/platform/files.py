"""File locks, files that have no name, and the system's special folders."""

import ctypes
import io
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

from . import IS_LINUX, system

#: Whether `anonymous_file` is in memory. Elsewhere it is in the temporary folder.
HAS_MEMORY_FILES = IS_LINUX
MOVES_OPEN_FILES = system.MOVES_OPEN_FILES
#: Reading a file in these folders asks the kernel a question. They hold no data.
KERNEL_FOLDERS = "/proc/", "/sys/"
_MFD_CLOEXEC = 1

lock, try_lock, unlock = system.lock, system.try_lock, system.unlock
read_at, write_at, set_size = system.read_at, system.write_at, system.set_size
sync_folder, when_free = system.sync_folder, system.when_free
changed_ns, with_room_for_names = system.changed_ns, system.with_room_for_names


def anonymous_file(label: str) -> io.FileIO:
    """Open an unbuffered file that needs no room in /dev/shm, and is freed when its last user ends."""
    if not HAS_MEMORY_FILES:
        return io.FileIO(system.temporary_file(), "r+")
    # Through the C library, because conda's Pythons are built without `os.memfd_create`.
    if (fd := system.libc.memfd_create(label.encode(), _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(fd, "r+")


def reopen(fd: int) -> IO[bytes]:
    """Open a descriptor's file again for reading, with a position of its own. Linux only."""
    return open(f"/proc/self/fd/{fd}", "rb")


def remove(path: Path) -> None:
    """Remove a file, if it is there."""
    when_free(path.unlink, missing_ok=True)


def user_cache_folder() -> str:
    """Return this package's folder among the user's caches."""
    import platformdirs

    return platformdirs.user_cache_dir("cachedata", appauthor=False)


def note_later_writes(fd: int) -> None:
    """Make the next write through any memory map change the file's times. One to a dirty page does not."""
    with suppress(OSError):  # Some file systems cannot, and those have no dirty pages.
        os.fsync(fd)
