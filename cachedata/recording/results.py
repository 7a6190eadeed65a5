"""The cache of the recorded route: the results of loads and of pure calls, by a hash of all they depend on.

No entry can go stale, since none is found again once anything that it was made from has changed.
"""

import time
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from ..records.decode import Decoder
from ..records.encode import Encoder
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


class Results:
    def __init__(self, store: KeyedStore) -> None:
        self.store = store
        #: A file that has changed since then may be the dataset's own scratch file.
        self.created_ns = time.time_ns()

    @property
    def nbytes(self) -> int:
        return self.store.nbytes

    @property
    def buffers(self) -> list[np.ndarray]:
        """The arrays that `Pixels` lie in, and that workers have too."""
        return [self.store.buffer]

    def _entry(self, key: bytes) -> Entry | None:
        return self.store.get(key)

    def get(self, key: bytes) -> Any:
        """Return a copy of the value, or None."""
        if (entry := self._entry(key)) is None:
            return None
        return Decoder(entry.data[entry.start :], entry.words).read(entry.schema.children[0])

    def put(self, key: bytes, value: Any, nbytes: int = 0) -> None:
        """Keep a value of about `nbytes`, if there is room. Raises Unstorable."""
        if self.store.has_room(nbytes):
            encoder = Encoder()
            self.store.put(key, encoder.finish([encoder.add(value)]))

    def pixels(self, key: bytes) -> Pixels | None:
        """Return where the `bytes` that were put under this key lie."""
        if (entry := self._entry(key)) is None:
            return None
        return Pixels(entry.data, entry.start + entry.words[0], entry.words[1])
