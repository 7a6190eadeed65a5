"""A store of records by key, which grows while it is read. All processes that inherit it share it.

It is one sparse file: a header, a hash table's buckets, a table of the keys seen once, and then the entries.
Entries are only ever added. One is written whole before a bucket leads to it, so readers take no lock.
"""

import os
import pickle
import struct
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import context
from typing import Any, NamedTuple, Self

import numpy as np

from ..records.layout import Record, Schema
from ..runtime.platform import descriptors, forks, limits, memory
from ..runtime.platform.files import anonymous_file, lock, set_size, unlock, write_at

KEY_BYTES = 16
#: The next entry in its bucket, the key, where its pickled schema is, and the record's length.
_ENTRY = struct.Struct(f"q{KEY_BYTES}sqq")
#: The header's words: where the next entry goes, where entries must end, and how many there are.
_END, _LIMIT, _COUNT, _REFUSED, _HEADER_WORDS = range(5)
_ALIGN = 8
#: Kernels may read this far past an image.
_SPARE = 64
#: Free memory is looked at each time that the store has grown by this much.
_LOOK_EVERY = 32 << 20
#: Of the descriptors that a process may have open.
_SHARE = 1 / 8

_writing = threading.Lock()
_open: "weakref.WeakValueDictionary[int, KeyedStore]" = weakref.WeakValueDictionary()


class Entry(NamedTuple):
    """A record where it lies. Nobody may write to `data`."""

    schema: Schema
    data: np.ndarray
    start: int
    words: list[int]


class KeyedStore:
    def __init__(self, fd: int, buckets: int, spared: int) -> None:
        """Take over `fd`. The store stops growing when only `spared` bytes of memory are free."""
        self._fd: int | None = fd
        self._buckets, self._spared = buckets, spared
        self.buffer = np.frombuffer(memory.map_writable(fd), np.uint8)
        self._bytes, self._words = self.buffer.data, self.buffer.data.cast("q")
        self._first = 8 * (_HEADER_WORDS + 2 * buckets)
        self._schemas: dict[int, Schema] = {}
        self._places: dict[Schema, int] = {}
        if len(_open) >= _SHARE * descriptors.most_open() and (oldest := _open.pop(next(iter(_open)), None)):
            oldest._close()  # It can still be read.
        _open[id(self)] = self

    @classmethod
    def create(cls, capacity: int, expected: int, spared: int = 0, fd: int | None = None) -> Self:
        """Make a store for `capacity` bytes of about `expected` entries: in memory, or in the empty `fd`."""
        buckets = max(256, min(expected, capacity // _ENTRY.size, 1 << 24))
        first = 8 * (_HEADER_WORDS + 2 * buckets)
        if fd is None:
            with anonymous_file("cachedata") as file:
                fd = os.dup(file.fileno())
        set_size(fd, first + _padded(capacity) + _SPARE, sparse=True)
        write_at(fd, struct.pack("2q", first, first + capacity), 0)
        return cls(fd, buckets, spared)

    @property
    def nbytes(self) -> int:
        """The size of the entries."""
        return self._words[_END] - self._first

    @property
    def count(self) -> int:
        return self._words[_COUNT]

    @property
    def refused(self) -> int:
        """How many records have found no room."""
        return self._words[_REFUSED]

    def get(self, key: bytes) -> Entry | None:
        at = self._words[self._bucket(key)]
        while at:
            following, found, place, _ = _ENTRY.unpack_from(self._bytes, at)
            if found == key:
                schema, start = self._schema(place), at + _ENTRY.size
                words = self._words[start // 8 : start // 8 + schema.meta].tolist()
                return Entry(schema, self.buffer, start, words)
            at = following
        return None

    def items(self) -> Iterator[tuple[bytes, Record]]:
        """Yield every entry, in the order of their writing."""
        found = []
        for at in filter(None, self._words[_HEADER_WORDS : _HEADER_WORDS + self._buckets]):
            while at:
                found.append(at)
                at = self._words[at // 8]
        for at in sorted(found):
            _, key, place, length = _ENTRY.unpack_from(self._bytes, at)
            yield key, Record(self._schema(place), bytes(self._bytes[at + _ENTRY.size :][:length]))

    def has_room(self, nbytes: int) -> bool:
        """Return whether a record of this size is worth making. If not, it counts as refused."""
        if self._fd is not None and self._words[_END] + _ENTRY.size + nbytes <= self._words[_LIMIT]:
            return True
        self._words[_REFUSED] += 1
        return False

    def put(self, key: bytes, record: Record) -> None:
        """Add a record, unless it does not fit or its key is there already."""
        if (fd := self._fd) is None or self.get(key) or (place := self._place(fd, record.schema)) is None:
            return
        if (at := self._append(fd, _ENTRY.pack(0, key, place, len(record.data)), record.data)) is None:
            return
        with _locked(fd):
            bucket = self._bucket(key)
            if self.get(key) is None:
                write_at(fd, struct.pack("q", self._words[bucket]), at)
                self._words[bucket] = at
                self._words[_COUNT] += 1

    def has_seen(self, key: bytes) -> bool:
        """Return whether this was asked about the key before, as far as a table of fixed size remembers."""
        slot, mark = self._bucket(key) + self._buckets, int.from_bytes(key[8:], "little", signed=True)
        seen, self._words[slot] = self._words[slot] == mark, mark
        return seen

    def _bucket(self, key: bytes) -> int:
        return _HEADER_WORDS + int.from_bytes(key[:8], "little") % self._buckets

    def _append(self, fd: int, head: bytes, body: bytes) -> int | None:
        words, nbytes = self._words, _padded(len(head) + len(body))
        with _locked(fd):
            at = words[_END]
            if at // _LOOK_EVERY != (at + nbytes) // _LOOK_EVERY and limits.free_memory() < self._spared:
                words[_LIMIT] = at
            if at + nbytes > words[_LIMIT]:
                words[_REFUSED] += 1
                return None
            words[_END] = at + nbytes
        write_at(fd, head, at)
        write_at(fd, body, at + len(head))
        return at

    def _place(self, fd: int, schema: Schema) -> int | None:
        if schema not in self._places:
            data = pickle.dumps(schema)
            if (place := self._append(fd, struct.pack("q", len(data)), data)) is None:
                return None
            self._places[schema], self._schemas[place] = place, schema
        return self._places[schema]

    def _schema(self, place: int) -> Schema:
        if place not in self._schemas:
            self._schemas[place] = pickle.loads(self._bytes[place + 8 :][: self._words[place // 8]])
            self._places.setdefault(self._schemas[place], place)
        return self._schemas[place]

    def _close(self, close: Any = os.close) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            close(fd)

    __del__ = _close

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Share the store with a process that is being started. Any other pickle holds a copy."""
        popen = context.get_spawning_popen()
        if popen is not None and self._fd is not None and descriptors.can_pass_another(popen):
            return _inherit, (descriptors.sendable(self._fd), self._buckets, self._spared)
        used = bytes(self._bytes[: self._words[_END]])
        return _refill, (used, len(self.buffer), self._buckets, self._spared)


def _inherit(descriptor: Any, buckets: int, spared: int) -> KeyedStore:
    return KeyedStore(descriptor.detach(), buckets, spared)


def _refill(used: bytes, size: int, buckets: int, spared: int) -> KeyedStore:
    with anonymous_file("cachedata") as file:
        set_size(file.fileno(), size, sparse=True)
        write_at(file.fileno(), used, 0)
        return KeyedStore(os.dup(file.fileno()), buckets, spared)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGN


@contextmanager
def _locked(fd: int) -> Iterator[None]:
    with _writing:
        lock(fd)
        try:
            yield
        finally:
            unlock(fd)


def _renew_lock() -> None:
    global _writing
    _writing = threading.Lock()


forks.register_at_fork(after_in_child=_renew_lock)
