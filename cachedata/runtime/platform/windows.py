"""The system calls of Windows. `posix.py` has the same functions, and says what they do."""

import sys

assert sys.platform == "win32"

import ctypes
import gc
import itertools
import mmap
import msvcrt
import os
import signal
import stat
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from ctypes import c_int64, c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

T = TypeVar("T")

MOVES_OPEN_FILES = False
MAPS_FOLLOW_WRITES = False
RESIZES_MAPPED_FILES = False

_MOST_BYTES = 64 << 20
_LOCK_PAUSE = 0.002
#: For so many seconds, a refusal may be the doing of a virus scanner, or of another rank's glance.
_PATIENCE = 5.0
#: A longer folder leaves too few of a path's 260 characters for a cache's names.
_LONGEST_ROOT = 140
_ATTEMPTS = 8
_LONGEST_PATH, _LARGEST_GAP = 32768, 256
_TEMPORARY = "cachedata-unnamed-"
_FILE_TIME_OF_1970 = 116_444_736_000_000_000

_FILE_READ_ATTRIBUTES, _FILE_SHARE_ALL, _OPEN_EXISTING, _FILE_FLAG_BACKUP_SEMANTICS = 0x80, 7, 3, 0x0200_0000
_FILE_BASIC_INFO, _FILE_END_OF_FILE_INFO, _FSCTL_SET_SPARSE = 0, 6, 0x900C4
_MEM_COMMIT, _MEM_RESERVE, _MEM_RELEASE, _MEM_TOP_DOWN = 0x1000, 0x2000, 0x8000, 0x10_0000
_PAGE_NOACCESS, _PAGE_READONLY, _PAGE_READWRITE, _FILE_MAP_READ = 1, 2, 4, 4
_FILE_READ_DATA, _FILE_WRITE_OR_APPEND = 1, 2 | 4
_ERROR_HANDLE_EOF, _ERROR_INVALID_ADDRESS = 38, 487

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_numbers = itertools.count()


def _checked(result: Any, *_: Any) -> Any:
    if not result or result == HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _declared(name: str, result: Any, *arguments: Any) -> Any:
    function = _kernel32[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, _checked
    return function


_close_handle = _declared("CloseHandle", BOOL, HANDLE)
_create_file = _declared("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE)
_read_file = _declared("ReadFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
_write_file = _declared("WriteFile", BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
_control = _declared("DeviceIoControl", BOOL, HANDLE, DWORD, *[c_void_p, DWORD] * 2, c_void_p, c_void_p)
_get_information = _declared("GetFileInformationByHandleEx", BOOL, HANDLE, DWORD, c_void_p, DWORD)
_set_information = _declared("SetFileInformationByHandle", BOOL, HANDLE, DWORD, c_void_p, DWORD)
_allocate = _declared("VirtualAlloc", c_void_p, c_void_p, c_size_t, DWORD, DWORD)
_free = _declared("VirtualFree", BOOL, c_void_p, c_size_t, DWORD)
_create_mapping = _declared("CreateFileMappingW", HANDLE, HANDLE, c_void_p, DWORD, DWORD, DWORD, LPCWSTR)
_map_view = _declared("MapViewOfFileEx", c_void_p, HANDLE, DWORD, DWORD, DWORD, c_size_t, c_void_p)
_unmap_view = _declared("UnmapViewOfFile", BOOL, c_void_p)
_final_path = _declared("GetFinalPathNameByHandleW", DWORD, HANDLE, LPWSTR, DWORD, DWORD)
_query_object = ctypes.WinDLL("ntdll").NtQueryObject
_query_object.argtypes = HANDLE, DWORD, c_void_p, DWORD, c_void_p


class _Overlapped(ctypes.Structure):
    _fields_ = ("status", c_size_t), ("count", c_size_t), ("offset", c_int64), ("event", HANDLE)


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """Do nothing: no process forks."""


def temporary_file() -> int:
    # O_SHORT_LIVED keeps its pages off the disk for as long as there is memory.
    name = os.path.join(tempfile.gettempdir(), f"{_TEMPORARY}{os.getpid()}-{time.time_ns()}-{next(_numbers)}")
    return os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_BINARY | os.O_TEMPORARY | os.O_SHORT_LIVED)


def set_size(fd: int, size: int, sparse: bool = False) -> None:
    handle = msvcrt.get_osfhandle(fd)
    if sparse:
        with suppress(OSError):  # FAT has no sparse files.
            _control(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, ctypes.byref(DWORD()), None)
    # `os.ftruncate` would write every zero.
    _set_information(handle, _FILE_END_OF_FILE_INFO, ctypes.byref(c_int64(size)), 8)


def read_at(fd: int, count: int, offset: int = 0) -> bytes:
    buffer, position = ctypes.create_string_buffer(count), os.lseek(fd, 0, os.SEEK_CUR)
    try:
        return bytes(memoryview(buffer)[: _read_into(ctypes.addressof(buffer), fd, count, offset)])
    finally:
        os.lseek(fd, position, os.SEEK_SET)


def write_at(fd: int, data: bytes | memoryview, offset: int) -> None:
    handle, done, moved = msvcrt.get_osfhandle(fd), 0, DWORD()
    while done < len(data):
        part, where = bytes(data[done : done + _MOST_BYTES]), _Overlapped(offset=offset + done)
        _write_file(handle, part, len(part), ctypes.byref(moved), ctypes.byref(where))
        done += moved.value


def lock(fd: int) -> None:
    from filelock import lock_descriptor

    lock_descriptor(fd, poll_interval=_LOCK_PAUSE)


def try_lock(fd: int, shared: bool = False) -> bool:
    from filelock import lock_descriptor

    return lock_descriptor(fd, blocking=False)


def unlock(fd: int) -> None:
    from filelock import unlock_descriptor

    unlock_descriptor(fd)


def sync_folder(folder: Path) -> None:
    """Do nothing: a folder cannot be flushed, and NTFS keeps a journal of names."""


def when_free(action: Callable[..., T], *arguments: Any, **options: Any) -> T:
    deadline, pause = time.monotonic() + _PATIENCE, 0.005
    while True:
        try:
            return action(*arguments, **options)
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        if 0.02 <= pause < 0.04:
            gc.collect()  # The map may be this process's own.
        time.sleep(pause := min(2 * pause, 0.1))


def with_room_for_names(folder: Path) -> Path:
    text = str(folder)
    if len(text) <= _LONGEST_ROOT or text.startswith("\\\\?\\"):
        return folder
    return Path("\\\\?\\UNC" + text[1:] if text.startswith("\\\\") else "\\\\?\\" + text)


def changed_ns(file: str | int, status: os.stat_result) -> int:
    # `st_ctime` is when the file was created.
    times = (c_int64 * 5)()
    with suppress(OSError), ExitStack() as stack:
        if isinstance(file, int):
            handle = msvcrt.get_osfhandle(file)
        else:
            how = _FILE_SHARE_ALL, None, _OPEN_EXISTING, _FILE_FLAG_BACKUP_SEMANTICS, None
            stack.callback(_close_handle, handle := _create_file(file, _FILE_READ_ATTRIBUTES, *how))
        _get_information(handle, _FILE_BASIC_INFO, times, ctypes.sizeof(times))
    return 100 * (times[3] - _FILE_TIME_OF_1970) if times[3] else status.st_mtime_ns


def map_files(total: int, files: Callable[[], Iterable[tuple[int, int, int]]]) -> Any:
    # A view cannot go into reserved addresses, so they are given back first, and another thread may take one.
    for _ in range(_ATTEMPTS - 1):
        try:
            return _map_files(total, files())
        except OSError as error:
            if error.winerror != _ERROR_INVALID_ADDRESS:
                raise
    return _map_files(total, files())


def map_writable(fd: int, size: int = 0) -> Any:
    if size > os.fstat(fd).st_size:
        set_size(fd, size, sparse=True)
    return mmap.mmap(fd, size)


def read_ahead(first: int, end: int) -> None:
    """Do nothing: without the two counts below, nothing tells when that would help."""


def major_faults() -> int:
    return 0


def blocks_read() -> int:
    return 0


def most_open() -> int:
    return 8192  # The C runtime's limit.


def open_files() -> list[tuple[int, str, bool, bool]]:
    # The C runtime's descriptors. Those of psutil lack their access, which tells a log from a source.
    found, name, basic, last = [], ctypes.create_unicode_buffer(_LONGEST_PATH), (DWORD * 14)(), 0
    for fd in range(most_open()):
        if fd > last + _LARGEST_GAP:
            break
        with suppress(OSError):
            handle, last = msvcrt.get_osfhandle(fd), fd
            if stat.S_ISREG(os.fstat(fd).st_mode) and not _query_object(handle, 0, basic, 56, None):
                _final_path(handle, name, len(name), 0)
                path = name.value.replace("\\\\?\\UNC", "\\", 1).removeprefix("\\\\?\\")
                found.append(
                    (fd, path, bool(basic[1] & _FILE_READ_DATA), bool(basic[1] & _FILE_WRITE_OR_APPEND))
                )
    return [file for file in found if _is_users(file[1])]


def mapped_files() -> list[tuple[range, str]]:
    maps = psutil.Process().memory_maps(grouped=False)
    programs = {each.path for each in maps if "x" in each.perms}
    files = (
        (int(each.addr, 16), each) for each in maps if each.path not in programs and _is_users(each.path)
    )
    return [(range(start, start + each.rss), each.path) for start, each in files]


def locked_inodes() -> set[int]:
    """Return none: closing one handle leaves the locks of another alone."""
    return set()


def _is_users(path: str) -> bool:
    return _TEMPORARY not in path and not Path(path).is_relative_to(
        os.environ.get("SYSTEMROOT", "C:\\Windows")
    )


class _Handle(NamedTuple):
    """A handle that belongs to the process which unpickles this."""

    value: int

    def detach(self) -> int:
        return msvcrt.open_osfhandle(self.value, os.O_NOINHERIT)


def sendable(fd: int) -> Any:
    """Here that process has to be one that is being started."""
    popen: Any = get_spawning_popen()
    return _Handle(popen.duplicate_for_child(msvcrt.get_osfhandle(fd)))


def become(command: list[str], environment: Mapping[str, str]) -> int:
    # `os.execve` would end this process at once, and the shell would go on without waiting.
    with subprocess.Popen(command, env=environment) as child:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return child.wait()


def _read_into(address: int, fd: int, count: int, offset: int) -> int:
    handle, done, moved = msvcrt.get_osfhandle(fd), 0, DWORD(1)
    try:
        while done < count and moved.value:
            size, where = min(count - done, _MOST_BYTES), _Overlapped(offset=offset + done)
            _read_file(handle, address + done, size, ctypes.byref(moved), ctypes.byref(where))
            done += moved.value
    except OSError as error:
        if error.winerror != _ERROR_HANDLE_EOF:
            raise
    return done


def _map_files(total: int, files: Iterable[tuple[int, int, int]]) -> Any:
    """Map each file's whole granules, and copy the rest: after a view's last page, nothing may be read."""
    # From the top, since others take their memory from the bottom.
    base = _allocate(None, total, _MEM_RESERVE | _MEM_TOP_DOWN, _PAGE_NOACCESS)
    _free(base, 0, _MEM_RELEASE)
    with ExitStack() as undo:

        def commit(start: int, end: int) -> int:
            if start < end:
                _allocate(base + start, end - start, _MEM_RESERVE | _MEM_COMMIT, _PAGE_READWRITE)
                undo.callback(_free, base + start, 0, _MEM_RELEASE)
            return max(start, end)

        covered = 0
        for fd, size, offset in files:
            commit(covered, offset)
            if whole := size - size % mmap.ALLOCATIONGRANULARITY:
                mapping = _create_mapping(msvcrt.get_osfhandle(fd), None, _PAGE_READONLY, 0, 0, None)
                try:
                    undo.callback(_unmap_view, _map_view(mapping, _FILE_MAP_READ, 0, 0, whole, base + offset))
                finally:
                    _close_handle(mapping)
            covered = commit(offset + whole, offset + size + -size % mmap.ALLOCATIONGRANULARITY)
            _read_into(base + offset + whole, fd, size - whole, whole)
        commit(covered, total)
        buffer = (ctypes.c_uint8 * total).from_address(base)
        weakref.finalize(buffer, undo.pop_all().close).atexit = False
        return buffer
