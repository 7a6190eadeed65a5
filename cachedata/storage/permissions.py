"""Keeps a cache's folder from those who cannot read all of its sources."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..runtime.platform.file_use import has_access_list

_GROUP, _OTHERS = stat.S_IRWXG, stat.S_IRWXO
_READ, _ENTER = stat.S_IROTH, stat.S_IXOTH


class Permissions:
    """Takes permissions away from a cache's folder, which guards all that is in it. It never adds any."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._allowed, self._group = folder, 0, -1
        with suppress(OSError):
            status = folder.stat()
            self._allowed, self._group = status.st_mode & (_GROUP | _OTHERS), status.st_gid
        #: The folders that have been looked at. Those above the cache guard it as they guard a source.
        self._seen = set(map(str, folder.resolve().parents))

    def restrict_to(self, sources: Iterable[str]) -> None:
        before = self._allowed
        for path in sources:
            if not self._allowed:
                break
            with suppress(OSError, ValueError):  # A file that is absent tells nothing.
                if stat.S_ISLNK((status := os.lstat(path)).st_mode):
                    self._enter(os.path.dirname(path))
                    status = os.lstat(path := os.path.realpath(path))
                self._require(path, status, _READ)
                self._enter(os.path.dirname(path))
        if self._allowed != before:
            with suppress(OSError):  # It is another user's, or the file system has no permissions.
                mode = stat.S_IMODE(self._folder.stat().st_mode)
                self._folder.chmod(mode & (self._allowed | ~(_GROUP | _OTHERS)))

    def _enter(self, folder: str) -> None:
        if folder not in self._seen:
            real = Path(folder).resolve()
            for each in {str(real), *map(str, real.parents)} - self._seen:
                self._require(each, os.stat(each), _ENTER)
                self._seen.add(each)
            self._seen.add(folder)

    def _require(self, path: str, status: os.stat_result, bit: int) -> None:
        """Keep out all who may lack a permission. `bit` is the one for others."""
        by_group = status.st_mode & bit << 3
        if not (by_group and status.st_mode & bit):
            is_shared = by_group and status.st_gid == self._group and not has_access_list(path)
            self._allowed &= _GROUP if is_shared else 0
