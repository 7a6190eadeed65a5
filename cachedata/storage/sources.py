"""Checks whether the files that a cache was built from are still the same."""

import hashlib
import json
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import Damaged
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


def stamp_of(path: str) -> Stamp:
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return ABSENT
    return FOLDER if stat.S_ISDIR(status.st_mode) else status.st_size, status.st_mtime_ns, status.st_ctime_ns


def content_hash(path: str, stamp: Stamp) -> str | None:
    with suppress(OSError):
        if stamp[0] == FOLDER:
            return hashlib.sha256(b"/".join(sorted(os.listdir(os.fsencode(path))))).hexdigest()[:16]
        if 0 <= stamp[0] <= MOST_HASHED and os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                return hashlib.sha256(file.read()).hexdigest()[:16]
    return None


def first_change(entries: Iterable[Sequence[Any]], memo: Path | None = None) -> str | None:
    """Describe the first file that differs. One that was only touched or copied does not.

    Finding that out takes reading it, so the verdict is kept in the folder `memo`.
    """
    touched: list[tuple[str, Stamp, str]] = []
    for path, size, written, changed, content in entries:
        if type(path) is not str:
            raise TypeError("a path is not a string")
        stamp = stamp_of(path)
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
    for path, stamp, content in touched:
        if content_hash(path, stamp) != content:
            return f"{path} has changed"
    with suppress(OSError):
        if memo:
            write_file(memo, STAMPS, verdict)
    return None


def source_change(folder: Path, manifest: Manifest, remember: bool = True) -> str | None:
    """Return the `first_change` of a cache's source files. Raises Damaged."""
    try:
        return first_change(_entries(folder, manifest), folder if remember else None)
    except (ValueError, TypeError, LookupError, RecursionError):
        raise Damaged(f"{SOURCES} does not match its checksum", folder) from None
    except OSError as error:
        raise unreadable(folder, error) from error


def _entries(folder: Path, manifest: Manifest) -> Iterator[Any]:
    if checksum_of(folder / SOURCES) != manifest.files[SOURCES][1]:
        raise ValueError
    with (folder / SOURCES).open("rb") as file:
        for line in file:
            yield from json.loads(line)
