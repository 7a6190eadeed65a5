"""Memory maps at chosen addresses, reading ahead in them, and counts of this process's disk reads."""

import platform

from . import IS_LINUX, system

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

MAPS_FOLLOW_WRITES, RESIZES_MAPPED_FILES = system.MAPS_FOLLOW_WRITES, system.RESIZES_MAPPED_FILES
map_files, map_writable = system.map_files, system.map_writable
read_ahead, major_faults, blocks_read = system.read_ahead, system.major_faults, system.blocks_read


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed arrays. It would return it, and fault it in for the next ones.

    Call this in a worker only: it changes the whole process.
    """
    if IS_LINUX and platform.libc_ver()[0] == "glibc":
        system.libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it takes.
        system.libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
