"""The system calls of Linux and macOS. `windows.py` has the same functions."""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

#: Whether a file that is open or mapped can be removed, and its folder renamed.
MOVES_OPEN_FILES = True
#: Whether what is written to a file later shows in the buffer from `map_files`.
MAPS_FOLLOW_WRITES = True
#: Otherwise a file is as long as its map from the start, and sparse.
RESIZES_MAPPED_FILES = True

# Python's mmap cannot choose an address, and keeps a descriptor open for each file.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
#: Linux silently cuts a request short at a limit of the device's, which is seldom below this.
_READ_AHEAD_STEP = 128 << 10
#: macOS refuses to read or write 2 GiB at once.
_MOST_BYTES = 1 << 30

register_at_fork = os.register_at_fork


def temporary_file() -> int:
    """Open a file in the temporary folder that is freed when its last user ends."""
    with tempfile.TemporaryFile(buffering=0) as file:
        return os.dup(file.fileno())


def set_size(fd: int, size: int, sparse: bool = False) -> None:
    """Resize a file. With `sparse`, most of it may never be written, and must take no room until it is."""
    os.ftruncate(fd, size)


def read_at(fd: int, count: int, offset: int = 0) -> bytes:
    """Read up to `count` bytes, and leave the descriptor's position alone."""
    parts = []
    while count and (part := os.pread(fd, min(count, _MOST_BYTES), offset)):
        parts.append(part)
        count, offset = count - len(part), offset + len(part)
    return b"".join(parts)


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data`, whatever others who share the descriptor do to its position."""
    done = 0
    while done < len(data):
        done += os.pwrite(fd, memoryview(data)[done : done + _MOST_BYTES], offset + done)


def lock(fd: int) -> None:
    """Wait for an exclusive record lock.

    The kernel drops it when the process ends or closes any descriptor of the file. It does not keep threads
    apart. Forked children do not inherit it, as they would the `flock` that the filelock package takes.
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


def when_free(action: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Rename, remove or open a file that another process may have open for a moment."""
    return action(*arguments, **options)


def with_room_for_names(folder: Path) -> Path:
    """Return an absolute path in a form to which a cache's own names can be added."""
    return folder


def changed_ns(file: str | int, status: os.stat_result) -> int:
    """Return when a file last changed in any way. Unlike the time of its last write, no program sets it."""
    return status.st_ctime_ns


def map_files(total: int, files: Callable[[], Iterable[tuple[int, int, int]]]) -> Any:
    """Return a read-only buffer with files in it. They are unmapped when it is collected.

    `files` yields each one's descriptor, size and offset, which is a multiple of ALLOCATIONGRANULARITY.
    """
    buffer = _owner(_map(None, total, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1), total)
    for fd, size, offset in files():
        _map(ctypes.addressof(buffer) + offset, size, mmap.MAP_SHARED | _MAP_FIXED, fd)
    return buffer


def map_writable(fd: int, size: int = 0) -> Any:
    """Return a buffer with a whole file, or one that may grow to `size`. Nothing may touch what it lacks."""
    size = size or os.fstat(fd).st_size
    return _owner(_map(None, size, mmap.MAP_SHARED, fd, mmap.PROT_READ | mmap.PROT_WRITE), size)


def read_ahead(first: int, end: int) -> None:
    """Start to read the mapped pages between two addresses, without waiting."""
    for start in range(first, end, _READ_AHEAD_STEP):
        libc.madvise(start, end - start, mmap.MADV_WILLNEED)


def major_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def most_open() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def open_files() -> list[tuple[int, str, bool, bool]]:
    """Return each open regular file's descriptor and path, and whether that can read and can write."""
    found = []
    for file in psutil.Process().open_files():
        with suppress(OSError):
            access = fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_ACCMODE
            found.append((file.fd, file.path, access != os.O_WRONLY, access != os.O_RDONLY))
    return found


def mapped_files() -> list[tuple[range, str]]:
    """Return the files that may be mapped, each with the addresses at which it may lie.

    macOS does not list maps, but Python's and lmdb's keep their files open. One that can be written may be
    anybody's database, so no array is taken to lie in it.
    """
    files = ((path, writable) for _, path, readable, writable in open_files() if readable)
    return [(range(0 if writable else 1 << 63), path) for path, writable in files]


def locked_inodes() -> set[int]:
    """Return the open files of SQLite and lmdb, on which this process may have locks."""
    found = set()
    for fd, path, *_ in open_files():
        with suppress(OSError):
            if path.endswith(("-shm", "lock.mdb", "-lock")) or read_at(fd, 16) == b"SQLite format 3\0":
                found.add(os.fstat(fd).st_ino)
    return found


def sendable(fd: int) -> Any:
    """Return an object to pickle for another process, whose `detach` gives it a descriptor of its own."""
    from multiprocessing.reduction import DupFd

    return DupFd(fd)


def become(command: list[str], environment: Mapping[str, str]) -> int:
    """Let a program take this process's place. Where it cannot, return that program's exit code."""
    os.execve(command[0], command, environment)


def _owner(address: int, size: int) -> Any:  # A ctypes array, which numpy's stubs do not accept as a buffer.
    buffer = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(buffer, libc.munmap, address, size).atexit = False
    return buffer


def _map(address: int | None, size: int, flags: int, fd: int, access: int = mmap.PROT_READ) -> int:
    result = libc.mmap(address, size, access, flags, fd, 0)
    if result == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
