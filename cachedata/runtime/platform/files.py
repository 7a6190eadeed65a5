"""File locks, files that have no name, and the system's special folders."""

import errno
import fcntl
import io
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

#: Whether `anonymous_file` is in memory. Elsewhere it is in the temporary folder.
HAS_MEMORY_FILES = hasattr(os, "memfd_create")
#: Reading a file in these folders asks the kernel a question. They hold no data.
KERNEL_FOLDERS = "/proc/", "/sys/"


def anonymous_file(label: str) -> io.FileIO:
    """Open an unbuffered file that needs no room in /dev/shm, and is freed when its last user ends."""
    if HAS_MEMORY_FILES:
        return io.FileIO(os.memfd_create(label), "r+")
    return tempfile.TemporaryFile(buffering=0)


def reopen(fd: int) -> IO[bytes]:
    """Open a descriptor's file again for reading, with a position of its own."""
    return open(f"/proc/self/fd/{fd}", "rb")


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data`, and leave the descriptor's position alone."""
    done = 0
    while done < len(data):
        done += os.pwrite(fd, memoryview(data)[done:], offset + done)


def lock(fd: int) -> None:
    """Wait for an exclusive POSIX record lock.

    The kernel drops it when the process ends or closes any descriptor of the file. Forked children do not
    inherit it, and it does not keep threads apart.
    """
    fcntl.lockf(fd, fcntl.LOCK_EX)


def try_lock(fd: int, shared: bool = False) -> bool:
    """Take a lock as `lock` does, but return False instead of waiting."""
    try:
        fcntl.lockf(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            raise
        return False
    return True


def unlock(fd: int) -> None:
    fcntl.lockf(fd, fcntl.LOCK_UN)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder outlast a power cut."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
            raise
    finally:
        os.close(fd)


def user_cache_folder() -> str:
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return os.environ.get("XDG_CACHE_HOME") or default


def free_shared_memory() -> int:
    """Return the free bytes in the folder through which torch's workers send tensors."""
    return shutil.disk_usage("/dev/shm").free


def read_at(fd: int, count: int, offset: int = 0) -> bytes:
    """Read up to `count` bytes, and leave the descriptor's position alone."""
    parts = []
    while count and (part := os.pread(fd, count, offset)):
        parts.append(part)
        count, offset = count - len(part), offset + len(part)
    return b"".join(parts)


def note_later_writes(fd: int) -> None:
    """Make the next write through any memory map change the file's times. One to a dirty page does not."""
    with suppress(OSError):  # Some file systems cannot, and those have no dirty pages.
        os.fsync(fd)
