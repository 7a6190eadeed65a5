"""Writes a cache's files so that each is whole or absent, and outlasts a power cut."""

import io
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..runtime.platform.files import remove, sync_folder, when_free
from .backends import BACKENDS

MANIFEST = "manifest.json"
#: Shows that a folder is ours when its manifest is missing or unreadable.
MARKER = "cachedata.txt"
SOURCES = "sources.jsonl"
#: In a cache of the recorded route, the keys of its records.
KEYS = "keys.bin"
#: The source files' times, when they were last found to be unchanged but for those.
STAMPS = "stamps.bin"
#: There if a recomputed sample has shown that the cache is stale.
STALE = "stale.txt"
#: The folder of everything that only a build needs.
WORK = "work"
LOCK = "work/lock"
OWNER = "work/owner"
JOB = "work/job.json"
#: What a build on the recorded route has loaded so far.
STAGED = "work/loads.bin"
#: What ends the name of a folder whose build has not finished.
UNFINISHED = ".partial"

#: The files that a manifest may list.
STORED_NAME = re.compile(
    "|".join([r"cachedata\.txt|sources\.jsonl|keys\.bin", *(backend.files for backend in BACKENDS.values())]),
    re.ASCII,
)
OWN_FOLDER = re.compile("|".join([WORK, *(name for each in BACKENDS.values() for name in each.folders)]))
#: The other files that we write.
AUXILIARY_NAME = re.compile(
    r"manifest\.json|stamps\.bin|stale\.txt|"
    r"work/(lock|owner|turn|job\.json|loads\.bin|\d+\.json|\d+_\w+_\w+\.tmp)"
)

#: By name: the size, and the CRC-32 of a file that holds no samples.
Listing = dict[str, tuple[int, int | None]]


class NewFile:
    """A file with a temporary name until `commit`, so two writers of the same content do no harm."""

    def __init__(self, folder: Path, name: str, checked: bool = True) -> None:
        self.name = name
        self.size = 0
        self.checksum = 0 if checked else None
        self._folder = folder
        (folder / WORK).mkdir(exist_ok=True)
        # Not tempfile, whose files only their owner may read.
        self._temporary = folder / WORK / f"{os.getpid()}_{id(self):x}_{time.time_ns():x}.tmp"
        self._file = io.BufferedWriter(io.FileIO(self._temporary, "x"), 1 << 18)

    def write(self, data: bytes | memoryview) -> None:
        self.size += self._file.write(data)
        if self.checksum is not None:
            self.checksum = zlib.crc32(data, self.checksum)

    def commit(self) -> None:
        self._flush()
        put_in_place(self._folder, self._temporary, self.name)

    def _flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()

    def close(self) -> None:
        """Discard the file, unless it was committed."""
        self._file.raw.close()  # Closing the buffer would write it out, on a disk that may be full.
        remove(self._temporary)
        with suppress(OSError):  # During a build, the lock is in it.
            self._temporary.parent.rmdir()


class HeldFile(NewFile):
    """A file that keeps its temporary name, for someone else to call `put_in_place`."""

    #: That name, once it is committed.
    held: str | None = None

    def commit(self) -> None:
        self._flush()
        self.held = self._temporary.name

    def close(self) -> None:
        if self.held is None:
            super().close()


def remove_temporaries(folder: Path) -> None:
    """Remove the files that were never committed."""
    for leftover in (folder / WORK).glob("*_*_*.tmp"):
        remove(leftover)


def put_in_place(folder: Path, temporary: Path, name: str) -> None:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    when_free(temporary.replace, folder / name)
    for parent in Path(name).parents:
        sync_folder(folder / parent)


def write_file(folder: Path, name: str, *parts: bytes | memoryview) -> Listing:
    with new_file(folder, name) as file:
        for part in parts:
            file.write(part)
    return {name: (file.size, file.checksum)}


@contextmanager
def new_file(folder: Path, name: str) -> Iterator[NewFile]:
    file = NewFile(folder, name)
    try:
        yield file
        file.commit()
    finally:
        file.close()


def has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def checksum_of(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
