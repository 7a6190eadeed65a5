"""A cache that holds only the first samples. The others become the same records when a batch needs them."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ..errors import CacheWarning
from ..kernels.buffers import BufferPool
from ..store.disk import DiskStore
from ..store.extents import Extents
from ..store.layout import Form, Record, Rows, Store

#: The form of a sample that has no record, and runs as written.
NO_RECORD = -1
_FIRST_FORMS = 64
#: Bytes after the last record, as every store has.
_SPARE = 64


class Made(NamedTuple):
    """Records that were computed just now."""

    #: By place. None for a sample that the plan does not fit.
    records: dict[int, Record | None]
    #: What one of those did, if that is worth a warning.
    surprise: str | None = None


class Maker(Protocol):
    def make(self, places: list[int]) -> Made: ...

    def workers(self, count: int) -> int:
        """How many processes should make `count` records."""


class PartialStore:
    """`forms` grows as samples bring new ones, so their numbers differ between processes."""

    #: Each batch is put together in a buffer of its own.
    buffer = None

    def __init__(self, stored: Store, count: int, maker: Maker, expected: Iterable[Form]) -> None:
        """`stored` has the first `count` samples."""
        self.stored, self.count, self.maker = stored, count, maker
        self.nbytes = stored.nbytes if count else 0
        self.forms: list[Form] = []
        self._numbers: dict[Form, int] = {}
        self._extents: dict[int, Extents] = {}
        self._buffers, self._room = BufferPool(), 0
        self._warned = False
        for form in (*expected, *islice(stored.forms, _FIRST_FORMS)):
            self._number(form)

    def form_ids(self, indices: np.ndarray) -> np.ndarray:
        return self.gather(indices).form_ids(indices)

    def rows(self, indices: np.ndarray) -> Rows:
        return self.gather(indices).rows(indices)

    def make(self, places: np.ndarray) -> Made:
        """The records of those that are not stored. This runs the user's code."""
        missing = np.unique(places[places >= self.count]).tolist()
        if isinstance(self.stored, DiskStore) and 0 < (held := places < self.count).sum() < len(places):
            self.stored.request(places[held])  # The disk works meanwhile.
        return self.maker.make(missing) if missing else Made({})

    def gather(self, places: np.ndarray, made: Made | None = None) -> "Gathered":
        """In one buffer, so that a batch is made exactly as it is from a whole cache."""
        records, surprise = self.make(places) if made is None else made
        failed = [place for place, record in records.items() if record is None]
        if failed and made is not None and not surprise:  # What fails in a worker may work here.
            again, surprise = self.maker.make(failed)
            records = {**records, **again}
        if surprise and not self._warned:
            self._warned = True
            warnings.warn(surprise, CacheWarning, stacklevel=2)
        places = np.unique(places)
        starts, form_ids = np.zeros(len(places), np.int64), np.full(len(places), NO_RECORD)
        data, at = self._buffer(0), 0
        # One by one: a whole batch of temporary records would be fresh pages each time.
        for place, record in chain(self._read(places[places < self.count]), records.items()):
            if record:
                if (end := at + len(record.data)) + _SPARE > len(data):
                    old, data = data, self._buffer(end)
                    data[:at] = old[:at]
                row = places.searchsorted(place)
                starts[row], form_ids[row] = at, self._number(record.form)
                data.data[at:end], at = record.data, end
        return Gathered(self.forms, places, data[: at + _SPARE], starts, form_ids)

    def _buffer(self, nbytes: int) -> np.ndarray:
        """All are of the largest size yet, rounded up, so that they can be reused."""
        room = self._room = max(self._room, 1 << (nbytes + _SPARE).bit_length())
        return self._buffers.take(room, torch.uint8).numpy()

    def _read(self, places: np.ndarray) -> Iterator[tuple[int, Record]]:
        form_ids = self.stored.form_ids(places)
        for form_id in np.unique(form_ids).tolist():
            members = places[form_ids == form_id]
            rows = self.stored.rows(members)
            if form_id not in self._extents:
                self._extents[form_id] = Extents(rows.form)
            yield from zip(members.tolist(), self._extents[form_id].records(rows), strict=True)

    def _number(self, form: Form) -> int:
        if form not in self._numbers:
            end = len(self.forms)
            self.forms.append(form)
            self._numbers[form] = self.forms.index(form, end)  # Another thread may have added one too.
        return self._numbers[form]


class Gathered:
    """The store of one batch."""

    buffer = None

    def __init__(
        self, forms: Sequence[Form], places: np.ndarray, data: np.ndarray, starts: np.ndarray, form_ids: Any
    ) -> None:
        """`places` are sorted."""
        self.forms, self.nbytes = forms, data.nbytes
        self._places, self._data, self._starts, self._form_ids = places, data, starts, form_ids

    def form_ids(self, indices: np.ndarray) -> np.ndarray:
        return self._form_ids[np.searchsorted(self._places, indices)]

    def rows(self, indices: np.ndarray) -> Rows:
        rows = np.searchsorted(self._places, indices)
        return Rows.at(self.forms[self._form_ids[rows[0]]], self._data, self._starts[rows])
