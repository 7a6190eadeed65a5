"""The memory store: every record in one flat buffer that all processes map.

A forked process inherits the map. Any other needs the file's descriptor, of which a process has only so many.
So only the largest stores keep theirs, and the others are copied to a process that is spawned.
"""

import os
import weakref
from collections.abc import Iterable, Sequence
from contextlib import closing
from multiprocessing import context
from typing import Any

import numpy as np

from ..records.layout import ALIGN, RecordBatch, Schema
from ..runtime.platform import descriptors, memory
from ..runtime.platform.files import anonymous_file, lock, set_size, unlock, write_at
from .headers import Headers

#: For each sample, beside its record: where that starts, and which schema it has.
INDEX_BYTES = 8 + 4
#: Of the descriptors that a process may have open.
_SHARE = 1 / 8
#: The stores that have kept their descriptors, by id.
_open: "weakref.WeakValueDictionary[int, MemoryStore]" = weakref.WeakValueDictionary()


def held_bytes() -> int:
    """Return the size of this process's stores, but for the smallest where there are very many."""
    return sum(store.nbytes for ref in _open.valuerefs() if (store := ref()) is not None)


class MemoryWriter:
    """The growing file of a memory store. Processes forked from its creator may all append."""

    def __init__(self) -> None:
        self._file = anonymous_file("cachedata")

    def append(self, data: bytes | memoryview) -> int:
        """Add `data`, and return where it starts."""
        fd = self._file.fileno()
        lock(fd)
        try:
            start = os.fstat(fd).st_size
            set_size(fd, start + len(data) + -len(data) % ALIGN)
        finally:
            unlock(fd)
        write_at(fd, data, start)
        return start

    def publish(self, schemas: Iterable[Schema], starts: np.ndarray, schema_ids: np.ndarray) -> "MemoryStore":
        # The spare word is there because an empty file cannot be mapped.
        table = starts.astype(np.int64).tobytes() + schema_ids.astype(np.int32).tobytes()
        index = self.append(table + bytes(8))
        return MemoryStore(os.dup(self._file.fileno()), tuple(schemas), len(starts), index)

    def close(self) -> None:
        self._file.close()


class MemoryStore:
    def __init__(self, fd: int, schemas: Sequence[Schema], count: int, index: int) -> None:
        """Take over `fd`. The index of `count` samples starts at byte `index`."""
        self.schemas = schemas
        self._fd: int | None = fd
        self._index = index
        size = os.fstat(fd).st_size
        self._data = np.frombuffer(memory.map_files(size, lambda: [(fd, size, 0)]), np.uint8)
        self._starts = self._data[index : index + 8 * count].view(np.int64)
        self._schema_ids = self._data[index + 8 * count : index + INDEX_BYTES * count].view(np.int32)
        self._headers = Headers(count, len(schemas) == 1)
        if len(_open) >= _SHARE * descriptors.most_open():
            others = [store for ref in _open.valuerefs() if (store := ref()) is not None]
            if smallest := min(others, key=lambda store: store.nbytes, default=None):
                _open.pop(id(smallest), None)
                smallest._close()
        _open[id(self)] = self

    def _close(self, close: Any = os.close) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            close(fd)

    __del__ = _close

    def fileno(self) -> int:
        """Return the descriptor, which lasts at least until the next store is made."""
        if self._fd is None:
            self._fd = _file_of(self._data.data)
        return self._fd

    @property
    def details(self) -> tuple[Any, ...]:
        """The arguments that another process passes to the constructor, after its own descriptor."""
        return self.schemas, len(self._starts), self._index

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    @property
    def buffer(self) -> np.ndarray:
        return self._data

    def schema_ids(self, indices: np.ndarray) -> np.ndarray:
        return self._schema_ids[indices]

    def rows(self, indices: np.ndarray) -> RecordBatch:
        return self._headers.rows(indices, self._look_up)

    def _look_up(self, indices: np.ndarray) -> RecordBatch:
        return RecordBatch.at(self.schemas[self._schema_ids[indices[0]]], self._data, self._starts[indices])

    def __deepcopy__(self, memo: Any) -> "MemoryStore":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Send the descriptor to a process that is being started. Other pickles hold the bytes."""
        popen = context.get_spawning_popen()
        if popen is not None and self._fd is not None and descriptors.can_pass_another(popen):
            return _inherit, (descriptors.sendable(self._fd), *self.details)
        return _refill, (self._data.tobytes(), *self.details)


def _inherit(descriptor: Any, *details: Any) -> MemoryStore:
    return MemoryStore(descriptor.detach(), *details)


def _refill(data: bytes, *details: Any) -> MemoryStore:
    return MemoryStore(_file_of(data), *details)


def _file_of(data: bytes | memoryview) -> int:
    with closing(MemoryWriter()) as writer:
        writer.append(data)
        return os.dup(writer._file.fileno())
