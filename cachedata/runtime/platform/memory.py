"""Memory maps at chosen addresses, reading ahead in them, and counts of this process's disk reads."""

import ctypes
import mmap
import os
import resource
import weakref
from typing import Any

# Python's mmap cannot choose an address, and keeps a descriptor open for each file.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value
#: Linux silently cuts a request short at a limit of the device's, which is seldom below this.
_READ_AHEAD_STEP = 128 << 10


def reserve(size: int) -> Any:  # A ctypes array, which numpy's stubs do not accept as a buffer.
    """Return a read-only buffer to map files into. They are unmapped when it is collected."""
    return _owner(_map(None, size, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1), size)


def map_file(fd: int, size: int, address: int) -> None:
    """Map a file read-only, at an address within a buffer from `reserve`."""
    _map(address, size, mmap.MAP_SHARED | _MAP_FIXED, fd)


def map_writable(fd: int) -> Any:
    """Return a buffer with a whole file, which needs the descriptor no longer."""
    size = os.fstat(fd).st_size
    return _owner(_map(None, size, mmap.MAP_SHARED, fd, mmap.PROT_READ | mmap.PROT_WRITE), size)


def read_ahead(first: int, end: int) -> None:
    """Start to read the mapped pages between two addresses, without waiting."""
    for start in range(first, end, _READ_AHEAD_STEP):
        _libc.madvise(start, end - start, mmap.MADV_WILLNEED)


def major_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


def blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def _owner(address: int, size: int) -> Any:
    buffer = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(buffer, _libc.munmap, address, size).atexit = False
    return buffer


def _map(address: int | None, size: int, flags: int, fd: int, access: int = mmap.PROT_READ) -> int:
    result = _libc.mmap(address, size, access, flags, fd, 0)
    if result == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
