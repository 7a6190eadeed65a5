"""Asks the kernel whether a range of memory was written to, which is much faster than reading it.

Linux 6.7 and later can mark pages through userfaultfd. A write clears a page's mark, and goes on unhindered.
Where that is missing or forbidden, any range may have been written to.
"""

import ctypes
import mmap
import os
import platform
import struct
from contextlib import suppress
from functools import cache
from io import FileIO
from weakref import WeakSet

from . import IS_LINUX, system

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1
_API, _REGISTER, _WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC018AA06, 0xC0606610
_VERSION = 0xAA
_WP_UNPOPULATED, _WP_ASYNC = 1 << 13, 1 << 15
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP = 2, 1
_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 2, 2

_watches: "WeakSet[WriteWatch]" = WeakSet()


class WriteWatch:
    """A watch on the pages from one address to another. Its owner keeps that memory alive."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._end = start - start % mmap.PAGESIZE, end + -end % mmap.PAGESIZE
        self._is_marked = False
        # What another process writes into shared memory or a file clears no mark here.
        self._is_private = all(mode == "p" and not file for mode, file in _mappings(start, end))

    def reset(self) -> None:
        """Forget the writes so far."""
        self._is_marked = False
        if not self._is_private or (marker := _marker()) is None:
            return
        for other in list(_watches):  # They must not lose what they have yet to be asked for.
            if other._start < self._end and self._start < other._end and other.may_be_written():
                other._is_marked = False
        pages = self._start, self._end - self._start
        with suppress(OSError):
            _ioctl(marker, _REGISTER, *pages, _REGISTER_MODE_WP, 0)
            _ioctl(marker, _WRITEPROTECT, *pages, _WRITEPROTECT_MODE_WP)
            self._is_marked = True
            _watches.add(self)

    def may_be_written(self) -> bool:
        """Return False only if nothing has been written since `reset`."""
        if not self._is_marked:
            return True
        region = (ctypes.c_uint64 * 3)()
        where = self._start, self._end, 0, ctypes.addressof(region), 1, 1
        which = 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN
        try:
            with FileIO("/proc/self/pagemap") as pagemap:
                return _ioctl(pagemap, _PAGEMAP_SCAN, 96, _CHECK_WPASYNC, *where, *which) != 0
        except OSError:
            return True


def is_on_disk(address: int) -> bool:
    """Return whether the address is known to be in a mapped file, other than shared memory."""
    files = (file for _, file in _mappings(address, address + 1))
    return any(file and not file.startswith("/dev/") and not file.endswith("(deleted)") for file in files)


def _mappings(start: int, end: int) -> list[tuple[str, str]]:
    """Return, for each mapping in the range, "p" if it is private, and its file if it has one."""
    found = []
    with suppress(OSError), open("/proc/self/maps", errors="replace") as lines:
        for line in lines:
            span, modes, _, _, inode, *name = line.rstrip().split(maxsplit=5)
            low, high = (int(address, 16) for address in span.split("-"))
            if low < end and start < high:
                found.append((modes[-1], "" if inode == "0" else "".join(name) or "?"))
    return found or [("", "")]


def _ioctl(file: FileIO, request: int, *words: int) -> int:
    import fcntl

    return fcntl.ioctl(file, request, bytearray(struct.pack(f"{len(words)}Q", *words)))


@cache
def _marker() -> FileIO | None:
    """Return this process's userfaultfd, or None if it can have none."""
    if not IS_LINUX or (number := _USERFAULTFD.get(platform.machine())) is None:
        return None
    if (fd := ctypes.CDLL(None).syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)) < 0:
        return None
    try:
        marker = FileIO(fd, closefd=False)
        _ioctl(marker, _API, _VERSION, _WP_UNPOPULATED | _WP_ASYNC, 0)
    except OSError:
        os.close(fd)
        return None
    return marker


def _after_fork() -> None:
    """Start anew: the child's pages have no marks, and its descriptor would mark the parent's."""
    if _marker.cache_info().currsize and (marker := _marker()):
        os.close(marker.fileno())
    _marker.cache_clear()
    for watch in _watches:
        watch._is_marked = False


system.register_at_fork(after_in_child=_after_fork)
