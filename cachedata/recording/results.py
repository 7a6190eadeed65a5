"""The cache of the recorded route: the results of loads and of pure calls, by a hash of all they depend on.

No entry can go stale, since none is found again once anything that it was made from has changed.
"""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from xxhash import xxh3_128_digest

from ..jpeg import codec
from ..records.decode import Decoder
from ..records.encode import Encoder
from ..records.encoded import length_in, offset_in
from ..records.layout import Record
from ..records.transcode import with_encoded_images
from ..storage.keyed import Entry, KeyedStore

#: Returns the JPEG file that a value was decoded from, or None if it is from anything else.
Jpeg = Callable[[], bytes | None]


def key_of(*parts: Any) -> bytes:
    """Hash plain values, whose `repr` says all about them."""
    return xxh3_128_digest(repr(parts).encode(errors="backslashreplace"))


class Pixels(NamedTuple):
    """The bytes of an image with its channels interleaved, somewhere in a buffer that must not be changed."""

    buffer: np.ndarray
    offset: int
    nbytes: int
    #: Whether the bytes are a payload of the JPEG codec.
    is_encoded: bool = False

    @classmethod
    def of(cls, data: bytes) -> "Pixels":
        return cls(np.frombuffer(data, np.uint8), 0, len(data))

    @property
    def data(self) -> np.ndarray:
        return self.buffer[self.offset : self.offset + self.nbytes]

    def raw(self) -> "Pixels":
        """Raises Damaged."""
        return Pixels(flat := codec.decode(self.data).ravel(), 0, len(flat)) if self.is_encoded else self


class Tier(Protocol):
    """Records that were stored before, such as those of a cache on disk."""

    @property
    def buffer(self) -> np.ndarray | None: ...

    def get(self, key: bytes) -> Entry | None: ...


class Results:
    """What is not among the `stored` records is put into `store`."""

    def __init__(self, store: KeyedStore, stored: Tier | None = None) -> None:
        self.store, self.stored = store, stored
        #: A JPEG is kept encoded if its pixels would make the store larger than this.
        self.raw_until = math.inf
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

    def has_room(self, nbytes: int, jpeg: Jpeg | None = None) -> bool:
        return self.store.has_room(len(file) if (file := self._to_encode(nbytes, jpeg)) else nbytes)

    def _to_encode(self, nbytes: int, jpeg: Jpeg | None) -> bytes | None:
        return jpeg() if jpeg and self.store.nbytes + nbytes > self.raw_until else None

    def get(self, key: bytes) -> Any:
        """Return a copy of the value, or None."""
        if (entry := self._entry(key)) is None:
            return None
        data = entry.data[entry.start : entry.start + entry.length]
        return Decoder(data, entry.words).read(entry.schema.children[0])

    def put(self, key: bytes, value: Any, nbytes: int = 0, jpeg: Jpeg | None = None) -> None:
        """Keep a value of about `nbytes`, if there is room. Raises Unstorable."""
        file = self._to_encode(nbytes, jpeg)
        if self.has_room(len(file) if file else nbytes):
            encoder = Encoder()
            record = encoder.finish([encoder.add(value)])
            self._add(key, with_encoded_images(record, lambda: [file]) if file else record)

    def put_pixels(self, key: bytes, data: bytes, shape: tuple[int, ...], jpeg: Jpeg | None) -> None:
        """Keep an image for `pixels`. With a `jpeg`, it must have one byte for each of `shape`'s items."""
        self.put(key, np.frombuffer(data, np.uint8).reshape(shape) if jpeg else data, len(data), jpeg)

    def pixels(self, key: bytes) -> Pixels | None:
        """Return where the image that was put under this key lies."""
        if (entry := self._entry(key)) is None or entry.schema.children[0].tag not in ("bytes", "array"):
            return None
        word, *shape = entry.words
        offset, nbytes = offset_in(word), length_in(word) or math.prod(shape)
        is_inside = 0 <= offset <= offset + nbytes <= entry.length  # A file may change after it was checked.
        return Pixels(entry.data, entry.start + offset, nbytes, word < 0) if is_inside else None
