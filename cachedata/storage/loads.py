"""Reads a cache of the recorded route. It is a cache like any other, whose records are found by key."""

import zlib
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CacheError, Damaged
from ..records.layout import ALIGN
from ..runtime.log import log_ignored
from ..runtime.progress import say
from .disk import DiskStore
from .files import KEYS
from .keyed import Entry
from .manifest import Manifest, unreadable
from .stored_schemas import StoredSchemas


class Keys:
    """The table from keys to records: the first halves of the keys, sorted; the second; and the rows."""

    def __init__(self, data: bytes) -> None:
        self.data, self.columns = data, np.frombuffer(data, "<u8").reshape(3, -1)
        self._firsts, self._seconds, self._rows = (
            column.data for column in self.columns.astype("=u8", copy=False)
        )

    @classmethod
    def of(cls, keys: Sequence[bytes]) -> "Keys":
        halves = np.frombuffer(b"".join(keys), "<u8").reshape(-1, 2).T
        order = np.lexsort(halves[::-1])
        return cls(np.vstack((halves[:, order], order.astype("<u8"))).tobytes())

    @classmethod
    def read(cls, folder: Path, manifest: Manifest) -> "Keys":
        """Raises Damaged, or CacheError if the file cannot be read."""
        size, checksum = manifest.files[KEYS]
        try:
            with (folder / KEYS).open("rb") as file:
                data = file.read(size)
        except OSError as error:
            raise unreadable(folder, error) from error
        if len(data) != size or zlib.crc32(data) != checksum:
            raise Damaged(f"{KEYS} does not match its checksum", folder)
        if ((keys := cls(data)).columns[2] >= manifest.count).any():
            raise Damaged(f"{KEYS} does not fit the index", folder)
        return keys

    def row(self, key: bytes) -> int | None:
        first, second = int.from_bytes(key[:8], "little"), int.from_bytes(key[8:], "little")
        at = bisect_left(self._firsts, first)
        while at < len(self._firsts) and self._firsts[at] == first:
            if self._seconds[at] == second:
                return self._rows[at]
            at += 1
        return None


class StoredLoads:
    """A read-only store by key. A damaged record counts as absent, and has the next wrapping build anew."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        """Raises Damaged."""
        self.folder, self.manifest, self.keys = folder, manifest, Keys.read(folder, manifest)
        self._store = DiskStore(folder, manifest, StoredSchemas(folder, manifest))
        #: The array that all records lie in, unless they are compressed.
        self.buffer = self._store.buffer
        self._has_complained = False

    def get(self, key: bytes) -> Entry | None:
        if (row := self.keys.row(key)) is None:
            return None
        try:
            schema, data, start, length = self._store.record(row)
        except CacheError as error:  # This is inside the dataset's code, which might catch it.
            if not self._has_complained:
                self._has_complained = True
                say(f"{str(error).splitlines()[0]} The dataset's own files are read instead.")
            return None
        if data is not self.buffer:
            data, start = np.frombuffer(data[start : start + length].tobytes(), np.uint8), 0
        return Entry(
            schema, data, start, length, data[start : start + ALIGN * schema.meta].view("<i8").tolist()
        )

    def __deepcopy__(self, memo: Any) -> "StoredLoads":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.manifest.id)


def _reopen(folder: Path, build: str) -> StoredLoads | None:
    """Return None if the cache has been removed or rebuilt. The dataset's code can do without."""
    try:
        manifest = Manifest.read(folder)
        return StoredLoads(folder, manifest) if manifest.id == build else None
    except CacheError:
        log_ignored("opening a cache again")
        return None
