"""A cache that holds only the first samples. The others become the same records when a batch needs them."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ..errors import CacheWarning, Damaged
from ..kernels.buffers import BufferPool
from ..records.extents import Extents
from ..records.layout import Record, RecordBatch, Schema, Store, row_at
from ..storage.disk import DiskStore

#: The schema id of a sample that has no record, and runs as written.
NO_RECORD = -1
_FIRST_SCHEMAS = 64
#: Bytes after the last record, as every store has.
_SPARE = 64


class ComputedRecords(NamedTuple):
    """Records that were computed just now."""

    #: By index. None for a sample that the plan does not fit.
    records: dict[int, Record | None]
    #: What one of those did, if that is worth a warning.
    violation: str | None = None


class RecordMaker(Protocol):
    def make(self, indices: list[int], /) -> ComputedRecords: ...

    def workers(self, count: int) -> int:
        """Return how many processes should make `count` records."""


class PartialStore:
    """A store that computes the records that it lacks.

    `schemas` grows as samples bring new ones, so their ids differ between processes.
    """

    #: Each batch is put together in a buffer of its own.
    buffer = None

    def __init__(self, stored: Store, count: int, maker: RecordMaker, expected: Iterable[Schema]) -> None:
        """`stored` has the first `count` samples."""
        self.stored, self.count, self.maker = stored, count, maker
        self.nbytes = stored.nbytes if count else 0
        self.schemas: list[Schema] = []
        self._numbers: dict[Schema, int] = {}
        self._extents: dict[int, Extents] = {}
        self._buffers, self._room = BufferPool(), 0
        self._warned = False
        for schema in (*expected, *islice(stored.schemas, _FIRST_SCHEMAS)):
            self._number(schema)

    def schema_ids(self, indices: np.ndarray) -> np.ndarray:
        return self.gather(indices).schema_ids(indices)

    def rows(self, indices: np.ndarray) -> RecordBatch:
        return self.gather(indices).rows(indices)

    def make(self, indices: np.ndarray) -> ComputedRecords:
        """Compute the records of those samples that are not stored. This runs the user's code."""
        missing = np.unique(indices[indices >= self.count]).tolist()
        if isinstance(self.stored, DiskStore) and 0 < (held := indices < self.count).sum() < len(indices):
            self.stored.request(indices[held])  # The disk works meanwhile.
        return self.maker.make(missing) if missing else ComputedRecords({})

    def gather(self, indices: np.ndarray, made: ComputedRecords | None = None) -> "BatchStore":
        """Put a batch's records in one buffer, so that it is made exactly as it is from a whole cache."""
        records, violation = self.make(indices) if made is None else made
        failed = [index for index, record in records.items() if record is None]
        if failed and made is not None and not violation:  # What fails in a worker may work here.
            again, violation = self.maker.make(failed)
            records = {**records, **again}
        if violation and not self._warned:
            self._warned = True
            warnings.warn(violation, CacheWarning, stacklevel=2)
        indices = np.unique(indices)
        starts, schema_ids = np.zeros(len(indices), np.int64), np.full(len(indices), NO_RECORD)
        data, at = self._buffer(0), 0
        # One by one: a whole batch of temporary records would be fresh pages each time.
        for index, record in chain(self._read(indices[indices < self.count]), records.items()):
            if record:
                if (end := at + len(record.data)) + _SPARE > len(data):
                    old, data = data, self._buffer(end)
                    data[:at] = old[:at]
                row = indices.searchsorted(index)
                starts[row], schema_ids[row] = at, self._number(record.schema)
                data.data[at:end], at = record.data, end
        return BatchStore(self.schemas, indices, data[: at + _SPARE], starts, schema_ids)

    def _buffer(self, nbytes: int) -> np.ndarray:
        """Return a buffer of the largest size yet, rounded up, so that it can be reused."""
        room = self._room = max(self._room, 1 << (nbytes + _SPARE).bit_length())
        return self._buffers.take(room, torch.uint8).numpy()

    def _read(self, indices: np.ndarray) -> Iterator[tuple[int, Record]]:
        schema_ids = self.stored.schema_ids(indices)
        for schema_id in np.unique(schema_ids).tolist():
            members = indices[schema_ids == schema_id]
            rows = self.stored.rows(members)
            if schema_id not in self._extents:
                self._extents[schema_id] = Extents(rows.schema)
            yield from zip(members.tolist(), self._extents[schema_id].records(rows), strict=True)

    def _number(self, schema: Schema) -> int:
        if schema not in self._numbers:
            end = len(self.schemas)
            self.schemas.append(schema)
            self._numbers[schema] = self.schemas.index(schema, end)  # Another thread may have added one too.
        return self._numbers[schema]


class BatchStore:
    """The store of one batch of a partial cache. Its `indices` are sorted."""

    buffer = None

    def __init__(
        self,
        schemas: list[Schema],
        indices: np.ndarray,
        data: np.ndarray,
        starts: np.ndarray,
        ids: np.ndarray,
    ) -> None:
        self.schemas, self.nbytes = schemas, data.nbytes
        self._indices, self._data, self._starts, self._ids = indices, data, starts, ids

    def schema_ids(self, indices: np.ndarray) -> np.ndarray:
        return self._ids[np.searchsorted(self._indices, indices)]

    def rows(self, indices: np.ndarray) -> RecordBatch:
        rows = np.searchsorted(self._indices, indices)
        batch = RecordBatch.at(self.schemas[self._ids[rows[0]]], self._data, starts := self._starts[rows])
        batch.damaged = lambda at: Damaged(f"sample {indices[row_at(starts, at)]} cannot be decoded")
        return batch
