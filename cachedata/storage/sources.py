"""Checks whether the files that a cache was built from are still the same."""

import hashlib
import json
import os
import stat
import time
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Damaged
from ..runtime.platform.file_use import hides_mapped_writes, locked_inodes
from ..runtime.platform.files import changed_ns
from .files import SOURCES, STAMPS, checksum_of, write_file
from .manifest import Manifest, unreadable

#: Size, and times of the last write and the last change. The last of these cannot be set back.
Stamp = tuple[int, int, int]
#: A path, its stamp and the hash of its content.
Entry = tuple[str, int, int, int, str | None]

ABSENT: Stamp = (-1, 0, 0)
FOLDER = -2
#: A larger file is known by its stamp alone.
MOST_HASHED = 64 << 20
_stat = os.stat  # `FileTracker` replaces that one while it listens.
_GROUP = 256
_BLOCK = 1 << 20


class Move(NamedTuple):
    """A folder's path before and after it was moved or copied."""

    old: str
    new: str

    def apply(self, path: str) -> str:
        return self.new + path[len(self.old) :] if is_within(path, self.old) else path


def is_within(path: str, folder: str) -> bool:
    """Return whether a path is the folder or below it, as both are spelt."""
    return path.startswith(folder) and path[len(folder) : len(folder) + 1] in ("", os.sep, os.altsep)


class SourceFiles:
    """A cache's source files as they were, for checking a few at a time. A file takes about 15 bytes."""

    def __init__(self) -> None:
        #: Groups of files: their paths, compressed, and a hash of each one's stamp.
        self._groups: list[tuple[bytes, array[int]]] = []
        self._pending: dict[str, Stamp] = {}
        #: The path, the offset and the checksum of each block of the files whose times cannot be trusted.
        self._blocks: list[tuple[str, int, int | None]] = []
        #: Where the next check starts: a group or, after those, a block; and a file of the group.
        self._position = 0, 0

    def add(self, path: str, stamp: Stamp) -> None:
        self._pending.setdefault(path, stamp)
        if len(self._pending) == _GROUP:
            self._pack()

    def add_mapped(self, paths: Iterable[str]) -> None:
        """Know these files by their content too, where a write through a map may not show in their times."""
        for path in unlocked(paths):
            if (size := stamp_of(path)[0]) <= _BLOCK or hides_mapped_writes(path):
                self._blocks += [(path, start, _checksum(path, start)) for start in range(0, size, _BLOCK)]

    def __len__(self) -> int:
        return sum(len(hashes) for _, hashes in self._groups) + len(self._pending) + len(self._blocks)

    def first_changed(self, seconds: float, fewest: int = 1) -> str | None:
        """Return the path of a file that has changed, or None if `seconds` pass or all have been checked.

        It goes on from where the last call stopped, and checks at least `fewest` files.
        """
        self._pack()
        deadline, count = time.perf_counter() + seconds, len(self._groups) + len(self._blocks)
        first, skipped = self._position
        # The first group comes up twice if the last call stopped in the middle of it.
        for turn in range(count + bool(skipped)):
            number = (first + turn) % count
            checks = self._checks(number)
            for place in range(0 if turn else skipped, skipped if turn == count else len(checks[0])):
                if checks[2](checks[0][place]) != checks[1][place]:
                    self._position = number, place
                    return checks[0][place]
                fewest -= 1
                if fewest <= 0 and time.perf_counter() > deadline:
                    self._position = (
                        (number, place + 1) if place + 1 < len(checks[0]) else ((number + 1) % count, 0)
                    )
                    return None
        return None

    def _checks(self, number: int) -> tuple[list[str], Sequence[Any], Callable[[str], Any]]:
        """Return some paths, what was found for each, and the function that finds it."""
        if number >= len(self._groups):
            path, start, checksum = self._blocks[number - len(self._groups)]
            return [path], [checksum], lambda path: _checksum(path, start)
        paths, hashes = self._groups[number]
        return os.fsdecode(zlib.decompress(paths)).split("\0"), hashes, lambda path: hash(stamp_of(path))

    def _pack(self) -> None:
        if pending := {path: stamp for path, stamp in self._pending.items() if "\0" not in path}:
            paths = zlib.compress(os.fsencode("\0".join(pending)), 1)
            self._groups.append((paths, array("q", map(hash, pending.values()))))
        self._pending = {}


def _checksum(path: str, start: int) -> int | None:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        file.seek(start)
        return zlib.crc32(file.read(_BLOCK))
    return None


def flush(paths: Iterable[str]) -> None:
    """Write out mapped files. Until then, more writes to a page that is dirty leave the times alone."""
    for path in unlocked(paths):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            os.fsync(file.fileno())


def unlocked(paths: Iterable[str]) -> Iterator[str]:
    """Yield the files that can be opened without costing a database its locks."""
    locked = cache(locked_inodes)  # The system takes milliseconds to answer, and mostly there are no paths.
    return (path for path in paths if not _is_among(path, locked()))


def _is_among(path: str, inodes: Collection[int]) -> bool:
    with suppress(OSError):
        return bool(inodes) and _stat(path).st_ino in inodes
    return False


def stamp_of(path: str) -> Stamp:
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return ABSENT
    if not status.st_size and path.endswith("-wal"):  # SQLite's readers make an empty log, and remove it.
        return ABSENT
    size = FOLDER if stat.S_ISDIR(status.st_mode) else status.st_size
    return size, status.st_mtime_ns, changed_ns(path, status)


def content_hash(path: str, stamp: Stamp, locked: Collection[int]) -> str | None:
    """Hash a file, unless it is large or among `locked_inodes`: a database must not lose its locks."""
    with suppress(OSError):
        if stamp[0] == FOLDER:
            return hashlib.sha256(b"/".join(sorted(os.listdir(os.fsencode(path))))).hexdigest()[:16]
        if 0 <= stamp[0] <= MOST_HASHED and os.path.isfile(path) and not _is_among(path, locked):
            with open(path, "rb", buffering=0) as file:
                return hashlib.sha256(file.read()).hexdigest()[:16]
    return None


def first_change(
    entries: Iterable[Sequence[Any]],
    memo: Path | None = None,
    seen: Callable[[str, Stamp, bool], None] | None = None,
) -> str | None:
    """Describe the first file that differs. One that was only touched or copied does not.

    Finding that out takes reading it, so the verdict is kept in the folder `memo`. `seen` gets each
    path, its present stamp, and whether that is another one.
    """
    touched: list[tuple[str, Stamp, str]] = []
    for path, size, written, changed, content in entries:
        if type(path) is not str:
            raise TypeError("a path is not a string")
        stamp = stamp_of(path)
        if seen:
            seen(path, stamp, stamp != (size, written, changed))
        if stamp != (size, written, changed):
            if stamp[0] != size or content is None:
                return f"{path} {'is gone' if stamp == ABSENT else 'is new' if size == -1 else 'has changed'}"
            touched.append((path, stamp, content))
    if not touched:
        return None
    verdict = hashlib.sha256(json.dumps(touched).encode()).digest()
    with suppress(OSError):
        kept = memo and memo / STAMPS
        if kept and kept.stat().st_size == len(verdict) and kept.read_bytes() == verdict:
            return None
    locked = locked_inodes()
    for path, stamp, content in touched:
        if content_hash(path, stamp, locked) != content:
            return f"{path} has changed"
    with suppress(OSError):
        if memo:
            write_file(memo, STAMPS, verdict)
    return None


def source_change(folder: Path, manifest: Manifest, remember: bool = True) -> str | None:
    """Return the `first_change` of a cache's source files. Raises Damaged."""
    with reading_sources(folder):
        return first_change(stored_entries(folder, manifest), folder if remember else None)


@contextmanager
def reading_sources(folder: Path) -> Iterator[None]:
    """Turn the errors of a malformed or unreadable list of sources into Damaged or CacheError."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise Damaged(f"{SOURCES} does not match its checksum", folder) from None
    except OSError as error:
        raise unreadable(folder, error) from error


def stored_entries(folder: Path, manifest: Manifest) -> Iterator[Any]:
    if checksum_of(folder / SOURCES) != manifest.files[SOURCES][1]:
        raise ValueError
    with (folder / SOURCES).open("rb") as file:
        for line in file:
            yield from json.loads(line)
