"""The memory store: every record in one flat buffer that all processes map."""

import mmap
import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from multiprocessing import context, reduction
from typing import Any

import numpy as np

from ..records.layout import ALIGN, RecordBatch, Schema
from ..runtime.platform.files import anonymous_file, lock, unlock, write_at
from .headers import Headers

#: For each sample, beside its record: where that starts, and which schema it has.
INDEX_BYTES = 8 + 4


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
            os.ftruncate(fd, start + len(data) + -len(data) % ALIGN)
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
        self._fd = fd
        self._index = index
        self._data = np.frombuffer(mmap.mmap(fd, 0), np.uint8)
        self._starts = self._data[index : index + 8 * count].view(np.int64)
        self._schema_ids = self._data[index + 8 * count : index + INDEX_BYTES * count].view(np.int32)
        self._headers = Headers(count, len(schemas) == 1)

    def __del__(self, close: Any = os.close) -> None:
        close(self._fd)

    def fileno(self) -> int:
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
        if context.get_spawning_popen() is not None:
            return _inherit, (reduction.DupFd(self._fd), *self.details)
        return _refill, (self._data.tobytes(), *self.details)


def _inherit(descriptor: Any, *details: Any) -> MemoryStore:
    return MemoryStore(descriptor.detach(), *details)


def _refill(data: bytes, *details: Any) -> MemoryStore:
    with closing(MemoryWriter()) as writer:
        writer.append(data)
        return MemoryStore(os.dup(writer._file.fileno()), *details)
