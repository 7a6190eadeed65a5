"""Names what a load reads by a hash of its content. A file is hashed again only if its status has changed."""

import io
import os
import stat
import time
from contextlib import suppress
from typing import Any

from xxhash import xxh3_128, xxh3_128_digest

from ..runtime.platform.files import KERNEL_FOLDERS, changed_ns, note_later_writes, read_at
from .results import Results, key_of

#: A file that was written this lately could be written again without any change to its times.
_YOUNG_NS = 2_500_000_000
#: For so long, a file that was written through a memory map may have dirty pages.
_DIRTY_NS = 60_000_000_000
_BLOCK = 64 << 20
_JPEG_START = b"\xff\xd8"


class Source:
    """Content that a load is about to read."""

    def __init__(
        self, digest: bytes, data: bytes | None, is_data: bool = False, size: int = 0, path: str | None = None
    ) -> None:
        self.digest = digest
        #: The content, if it had to be read.
        self.data = data
        #: Whether it is a file that is older than the cache, as opposed to something made for this sample.
        self.is_data = is_data
        self.size, self._path = size, path

    def jpeg(self) -> bytes | None:
        """Return the content if it is a JPEG. The file may have changed since, so it has to be proved."""
        if self.data is not None:
            return self.data if self.data.startswith(_JPEG_START) else None
        if self._path is not None:
            with suppress(OSError), open(self._path, "rb") as file:
                return _JPEG_START + file.read() if file.read(2) == _JPEG_START else None
        return None


def source_of(thing: Any, results: Results) -> Source | None:
    """Identify a path or an open file. Return None for anything else, and if it cannot be read."""
    with suppress(OSError, ValueError):
        if isinstance(thing, str | os.PathLike):
            path = os.path.abspath(thing)
            return _of_file(None, path, os.stat(thing), results)
        if (fd := descriptor_of(thing)) is not None:
            name = os.path.abspath(thing.name) if isinstance(thing.name, str | os.PathLike) else None
            return _of_file(fd, name, os.fstat(fd), results)
        if type(thing) is io.BytesIO:
            return of_bytes(thing.getvalue())
        if isinstance(thing, io.BufferedIOBase) and thing.seekable() and not thing.writable():
            position = thing.tell()
            try:
                thing.seek(0)
                return of_bytes(thing.read())
            finally:
                thing.seek(position)
    return None


def of_bytes(data: bytes) -> Source:
    return Source(xxh3_128_digest(data), data, size=len(data))


def descriptor_of(file: Any) -> int | None:
    """Return the descriptor of an ordinary file that is open for reading."""
    return file.fileno() if type(file) is io.BufferedReader and type(file.raw) is io.FileIO else None


def _of_file(fd: int | None, path: str | None, status: os.stat_result, results: Results) -> Source | None:
    if not stat.S_ISREG(status.st_mode) or str(path).startswith(KERNEL_FOLDERS):
        return None
    identity = _identity(str(path) if fd is None else fd, status)
    changed = max(identity[-2:])
    is_data, key = changed < results.created_ns, key_of("file", path, *identity)
    if digest := results.digests.get(key):
        return Source(digest, None, is_data, status.st_size, path)
    own = os.open(str(path), os.O_RDONLY) if fd is None else None
    try:
        fd, age = fd if own is None else own, time.time_ns() - changed
        assert fd is not None
        is_settled = path is not None and age > _YOUNG_NS
        if is_settled and age < _DIRTY_NS:
            note_later_writes(fd)
        digest, data = _hashed(fd, status.st_size)
        if _identity(fd, os.fstat(fd)) != identity:
            return None
    finally:
        if own is not None:
            os.close(own)
    if is_settled:
        results.digests.put(key, digest)
    return Source(digest, data, is_data, status.st_size, path)


def _identity(file: str | int, status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, changed_ns(file, status)


def _hashed(fd: int, size: int) -> tuple[bytes, bytes | None]:
    hasher, data = xxh3_128(), b""
    for offset in range(0, size, _BLOCK):
        hasher.update(data := read_at(fd, min(_BLOCK, size - offset), offset))
    return hasher.digest(), data if size <= _BLOCK else None
