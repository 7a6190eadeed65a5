"""What the system tells of the files that are read or held. Only Linux tells of reads."""

import ctypes
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from . import IS_LINUX, system

#: The kinds of event: a file was read, or closed by a reader; it was written; the queue overflowed.
READ, WRITTEN, LOST = 0x1 | 0x10, 0x2, 0x4000
_IS_FOLDER = 0x4000_0000
_EVENT = struct.Struct("iIII")
#: These hold the system's own files.
SYSTEM_FOLDERS = "/proc/", "/sys/", "/etc/", "/run/udev/", "/usr/lib", "/usr/share/locale/", "/var/cache/"


class Inotify:
    """Reports which files in some folders are read and written, by any process of this machine."""

    def __init__(self) -> None:
        """Raises OSError if the system has no such thing, or none to spare."""
        if not IS_LINUX:
            raise OSError("there is no inotify")
        self._libc = ctypes.CDLL(None)
        self._fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError("no inotify instance is left")
        self._paths: dict[int, str] = {}

    def add(self, path: str, fd: int | None = None) -> bool:
        """Watch a folder's files or one file, which may be open as `fd`. Return whether that worked."""
        target = os.fsencode(path if fd is None else f"/proc/self/fd/{fd}")
        number = self._libc.inotify_add_watch(self._fd, target, READ | WRITTEN)
        if number >= 0:
            self._paths.setdefault(number, path)
        return number >= 0

    def events(self) -> Iterator[tuple[int, str]]:
        """Yield the kind and the path of each event since the last call."""
        with suppress(BlockingIOError):
            while True:
                data, at = os.read(self._fd, 1 << 20), 0
                while at < len(data):
                    number, kind, _, length = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + length
                    if not kind & _IS_FOLDER:
                        path, name = self._paths.get(number, ""), data[at - length : at].rstrip(b"\0")
                        yield kind, os.path.join(path, os.fsdecode(name)) if name else path
                if len(data) < 1 << 19:  # The queue was emptied. Busy readers would keep this going for ever.
                    return

    def close(self) -> None:
        os.close(self._fd)


class OpenFile(NamedTuple):
    fd: int
    path: str
    readable: bool
    writable: bool


def open_files() -> list[OpenFile]:
    """Return the regular files that this process has open."""
    if not IS_LINUX:
        return [OpenFile(*file) for file in system.open_files()]
    found = []
    with suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                if stat.S_ISREG(os.fstat(int(name)).st_mode):
                    mode = os.lstat(link := f"/proc/self/fd/{name}").st_mode
                    access = bool(mode & stat.S_IRUSR), bool(mode & stat.S_IWUSR)
                    found.append(OpenFile(int(name), os.readlink(link), *access))
    return found


def mapped_files() -> list[tuple[range, str]]:
    """Return the addresses and the path of each map of a file that still exists and is not a program."""
    if not IS_LINUX:
        return system.mapped_files()
    found, programs = [], set()
    for line in _lines("/proc/self/maps"):
        if b" /" in line and not line.endswith(b" (deleted)"):
            addresses, access, *_, path = line.split(None, 5)
            if b"x" in access:
                programs.add(path)
            found.append((addresses.partition(b"-"), path))
    return [
        (range(int(start, 16), int(end, 16)), os.fsdecode(path))
        for (start, _, end), path in found
        if path not in programs
    ]


def mapped_pages() -> int:
    """Return the size of all maps. That is a hundred times quicker than to list them."""
    return sum(int(line.split()[0]) for line in _lines("/proc/self/statm"))


def locked_inodes() -> set[int]:
    """Return the files on which this process has POSIX locks. Closing any descriptor of one drops those."""
    if not IS_LINUX:
        return system.locked_inodes()
    rows, pid = map(bytes.split, _lines("/proc/locks")), b"%d" % os.getpid()
    return {int(row[5].rpartition(b":")[2]) for row in rows if row[1] == b"POSIX" and row[4] == pid}


def hides_mapped_writes(path: str) -> bool:
    """Return whether a write through a map may leave a file's times alone, as on a tmpfs and on Windows."""
    if not IS_LINUX:
        return os.name == "nt"
    with suppress(OSError):
        device = os.stat(path).st_dev
        number = b" %d:%d " % (os.major(device), os.minor(device))
        return any(number in line and b" - tmpfs " in line for line in _lines("/proc/self/mountinfo"))
    return False


def bytes_transferred() -> tuple[int, int]:
    """Return how many bytes this thread has read and written. Asking reads some 100 more."""
    lines = _lines("/proc/thread-self/io")
    if len(lines) < 2:
        return 0, 0
    return int(lines[0].split()[1]), int(lines[1].split()[1])


def size_of_asking() -> int:
    """Return what `bytes_transferred` itself adds to the bytes read, give or take a few digits."""
    return sum(len(line) + 1 for line in _lines("/proc/thread-self/io"))


def has_access_list(path: str) -> bool:
    """Return whether a file has an ACL. Then its mode does not say what its group may do."""
    with suppress(OSError, AttributeError):
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def _lines(path: str) -> list[bytes]:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read().splitlines()
    return []
