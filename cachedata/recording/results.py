"""The cache of the recorded route: the results of loads and of pure calls, by a hash of all they depend on.

No entry can go stale, since none is found again once anything that it was made from has changed.
"""

import time
from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_128_digest

from ..records.decode import Decoder
from ..records.encode import Encoder
from ..records.layout import Record
from ..storage.keyed import Entry, KeyedStore


def key_of(*parts: Any) -> bytes:
    """Hash plain values, whose `repr` says all about them."""
    return xxh3_128_digest(repr(parts).encode(errors="backslashreplace"))


class Pixels(NamedTuple):
    """The bytes of an image with its channels interleaved, somewhere in a buffer that must not be changed."""

    buffer: np.ndarray
    offset: int
    nbytes: int

    @classmethod
    def of(cls, data: bytes) -> "Pixels":
        return cls(np.frombuffer(data, np.uint8), 0, len(data))

    @property
    def data(self) -> np.ndarray:
        return self.buffer[self.offset : self.offset + self.nbytes]


class Tier(Protocol):
    """Records that were stored before, such as those of a cache on disk."""

    @property
    def buffer(self) -> np.ndarray | None: ...

    def get(self, key: bytes) -> Entry | None: ...


class Results:
    """What is not among the `stored` records is put into `store`."""

    def __init__(self, store: KeyedStore, stored: Tier | None = None) -> None:
        self.store, self.stored = store, stored
        #: A file that has changed since then may be the dataset's own scratch file.
        self.created_ns = time.time_ns()

    @property
    def digests(self) -> "Results":
        """Where the hashes of files are kept, by their status."""
        return self

    @property
    def buffers(self) -> list[np.ndarray]:
        """The arrays that `Pixels` lie in, and that workers have too."""
        return [tier.buffer for tier in (self.store, self.stored) if tier and tier.buffer is not None]

    def _entry(self, key: bytes) -> Entry | None:
        return (self.stored and self.stored.get(key)) or self.store.get(key)

    def _add(self, key: bytes, record: Record) -> None:
        self.store.put(key, record)

    def has_room(self, nbytes: int) -> bool:
        return self.store.has_room(nbytes)

    def get(self, key: bytes) -> Any:
        """Return a copy of the value, or None."""
        if (entry := self._entry(key)) is None:
            return None
        data = entry.data[entry.start : entry.start + entry.length]
        return Decoder(data, entry.words).read(entry.schema.children[0])

    def put(self, key: bytes, value: Any, nbytes: int = 0) -> None:
        """Keep a value of about `nbytes`, if there is room. Raises Unstorable."""
        if self.has_room(nbytes):
            encoder = Encoder()
            self._add(key, encoder.finish([encoder.add(value)]))

    def pixels(self, key: bytes) -> Pixels | None:
        """Return where the `bytes` that were put under this key lie."""
        if (entry := self._entry(key)) is None or entry.schema.children[0].tag != "bytes":
            return None
        offset, nbytes = entry.words
        is_inside = 0 <= offset <= offset + nbytes <= entry.length  # A file may change after it was checked.
        return Pixels(entry.data, entry.start + offset, nbytes) if is_inside else None
