"""A cache that holds only the first samples. The others become the same records when a batch needs them."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ..errors import CacheWarning
from ..kernels.buffers import BufferPool
from ..records.extents import Extents
from ..records.layout import Record, RecordBatch, Schema, Store
from ..storage.disk import DiskStore

#: The form of a sample that has no record, and runs as written.
NO_RECORD = -1
_FIRST_SCHEMAS = 64
#: Bytes after the last record, as every store has.
_SPARE = 64


class Made(NamedTuple):
    """Records that were computed just now."""

    #: By place. None for a sample that the plan does not fit.
    records: dict[int, Record | None]
    #: What one of those did, if that is worth a warning.
    violation: str | None = None


class Maker(Protocol):
    def make(self, places: list[int]) -> Made: ...

    def workers(self, count: int) -> int:
        """How many processes should make `count` records."""


class PartialStore:
    """`schemas` grows as samples bring new ones, so their numbers differ between processes."""

    #: Each batch is put together in a buffer of its own.
    buffer = None

    def __init__(self, stored: Store, count: int, maker: Maker, expected: Iterable[Schema]) -> None:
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

    def make(self, places: np.ndarray) -> Made:
        """The records of those that are not stored. This runs the user's code."""
        missing = np.unique(places[places >= self.count]).tolist()
        if isinstance(self.stored, DiskStore) and 0 < (held := places < self.count).sum() < len(places):
            self.stored.request(places[held])  # The disk works meanwhile.
        return self.maker.make(missing) if missing else Made({})

    def gather(self, places: np.ndarray, made: Made | None = None) -> "Gathered":
        """In one buffer, so that a batch is made exactly as it is from a whole cache."""
        records, violation = self.make(places) if made is None else made
        failed = [place for place, record in records.items() if record is None]
        if failed and made is not None and not violation:  # What fails in a worker may work here.
            again, violation = self.maker.make(failed)
            records = {**records, **again}
        if violation and not self._warned:
            self._warned = True
            warnings.warn(violation, CacheWarning, stacklevel=2)
        places = np.unique(places)
        starts, schema_ids = np.zeros(len(places), np.int64), np.full(len(places), NO_RECORD)
        data, at = self._buffer(0), 0
        # One by one: a whole batch of temporary records would be fresh pages each time.
        for place, record in chain(self._read(places[places < self.count]), records.items()):
            if record:
                if (end := at + len(record.data)) + _SPARE > len(data):
                    old, data = data, self._buffer(end)
                    data[:at] = old[:at]
                row = places.searchsorted(place)
                starts[row], schema_ids[row] = at, self._number(record.schema)
                data.data[at:end], at = record.data, end
        return Gathered(self.schemas, places, data[: at + _SPARE], starts, schema_ids)

    def _buffer(self, nbytes: int) -> np.ndarray:
        """All are of the largest size yet, rounded up, so that they can be reused."""
        room = self._room = max(self._room, 1 << (nbytes + _SPARE).bit_length())
        return self._buffers.take(room, torch.uint8).numpy()

    def _read(self, places: np.ndarray) -> Iterator[tuple[int, Record]]:
        schema_ids = self.stored.schema_ids(places)
        for schema_id in np.unique(schema_ids).tolist():
            members = places[schema_ids == schema_id]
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


class Gathered:
    """The store of one batch."""

    buffer = None

    def __init__(
        self,
        schemas: Sequence[Schema],
        places: np.ndarray,
        data: np.ndarray,
        starts: np.ndarray,
        schema_ids: Any,
    ) -> None:
        """`places` are sorted."""
        self.schemas, self.nbytes = schemas, data.nbytes
        self._places, self._data, self._starts, self._schema_ids = places, data, starts, schema_ids

    def schema_ids(self, indices: np.ndarray) -> np.ndarray:
        return self._schema_ids[np.searchsorted(self._places, indices)]

    def rows(self, indices: np.ndarray) -> RecordBatch:
        rows = np.searchsorted(self._places, indices)
        return RecordBatch.at(self.schemas[self._schema_ids[rows[0]]], self._data, self._starts[rows])
