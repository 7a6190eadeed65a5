"""A root: the folder or URL that holds caches, each in a folder of its own.

A cache is whole or absent, and only files that cachedata wrote are ever removed. `cachedata ls` and `prune`
run on this module and its subclasses, so they import neither torch nor numpy.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Literal, TypeVar

from ..errors import CacheError
from .files import MARKER, STALE, UNFINISHED
from .manifest import Manifest
from .urls import Listed, Url

MARKER_TEXT = b"This folder is a cache of the Python package cachedata. `cachedata ls` describes it.\n"
FOLDER_NAME = re.compile(rf"[0-9a-f]{{16}}(-\d+|{re.escape(UNFINISHED)})?")

Folder = TypeVar("Folder", Path, Url)
State = Literal["ready", "replaced", "stale", "building", "unfinished", "damaged", "newer", "unreadable"]


@dataclass
class Cache(Generic[Folder]):
    folder: Folder
    state: State
    manifest: Manifest | None = None
    #: Why it cannot be opened.
    error: CacheError | None = None
    #: At a URL, the objects in it that we wrote.
    objects: dict[str, Listed] = field(default_factory=dict)


@dataclass
class CacheRoot(ABC, Generic[Folder]):
    """The operations that `LocalRoot` and `RemoteRoot` share. `locations.root_at` returns the right one."""

    location: Folder

    @abstractmethod
    def list(self) -> Sequence[Cache[Folder]]: ...

    @abstractmethod
    def examine(self, folder: Folder) -> Cache[Folder] | None:
        """Return the cache in a folder, or None if the folder is not ours."""

    @abstractmethod
    def publish(self, work: Path, manifest: Manifest, name: str) -> Cache[Folder]:
        """Turn a finished build, whose local folder is `work`, into a cache in one atomic step."""

    @abstractmethod
    def remove(self, cache: Cache[Folder]) -> bool:
        """Remove a cache's own files. Return False if a build has resumed it since it was listed."""

    @abstractmethod
    def nbytes(self, cache: Cache[Folder]) -> int: ...

    @staticmethod
    @abstractmethod
    def _write(folder: Folder, name: str, data: bytes) -> None: ...

    def find(self) -> Sequence[Cache[Folder]]:
        """Return the one cache that the location is, or else those in it."""
        return [cache] if (cache := self.examine(self.location)) else self.list()

    def begin(self, folder: Folder) -> None:
        """Mark a folder as ours before a build writes to it, so that `prune` recognizes what is left."""
        self._write(folder, MARKER, MARKER_TEXT)

    @classmethod
    def mark_stale(cls, folder: Folder, reason: str) -> None:
        """Record that a cache is wrong, if its folder can be written to."""
        with suppress(OSError, CacheError):
            cls._write(folder, STALE, f"{reason}\n".encode(errors="replace"))


def mark_replaced(caches: Sequence[Cache[Folder]], states: Sequence[State]) -> None:
    replaced = {build for c in caches if c.manifest and c.state == "ready" for build in c.manifest.replaces}
    for cache in caches:
        if cache.state in states and cache.manifest and cache.manifest.id in replaced:
            cache.state = "replaced"


def not_a_root(folder: Path | Url) -> CacheError:
    return CacheError(
        f"{folder} is one cache's folder, and path is the root that holds such folders. "
        f"Pass {str(folder).rpartition('/')[0] or '/'}, or read the cache with CachedDataset.open."
    )
