"""A store of records by key, which grows while it is read. All processes that inherit it share it.

It is one file: a header, a hash table's buckets, a table of the keys seen once, and then the entries. Entries
are only ever added. One is written whole before a bucket leads to it, so readers take no lock. Each schema is
an entry too, as JSON.
"""

import json
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import context
from typing import Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from ..errors import Damaged
from ..records.encode import Unstorable
from ..records.extents import BadRow, Extents
from ..records.layout import ALIGN, Record, Schema
from ..records.transcode import raw_size
from ..runtime.platform import descriptors, forks, limits, memory
from ..runtime.platform.files import anonymous_file, lock, read_at, set_size, unlock, write_at
from .schema_table import SchemaTable
from .stored_schemas import schema_in

KEY_BYTES = 16
#: The next entry in its bucket, a checksum, the key, its schema's entry (0 for a schema), and the length.
_ENTRY = struct.Struct(f"qQ{KEY_BYTES}sqq")
#: The header's words: the number of buckets, the size that is mapped, the memory to leave free, where entries
#: must end, where the next one goes, how many there are, how many found no room, how many have an encoded
#: image, and the bytes that this saves.
_BUCKETS, _SIZE, _SPARED, _LIMIT, _END, _COUNT, _REFUSED, _ENCODED, _SAVED, _HEADER_WORDS = range(10)
#: Kernels may read this far past an image.
_SPARE = 64
#: Free memory is looked at each time that the store has grown by this much.
_LOOK_EVERY = 32 << 20
#: Of the descriptors that a process may have open.
_SHARE = 1 / 8

_writing = threading.Lock()
#: The stores in memory that have kept their descriptors, oldest first.
_open: "weakref.WeakValueDictionary[int, KeyedStore]" = weakref.WeakValueDictionary()


def held_bytes() -> int:
    """Return the size of this process's stores in memory, but for the oldest where there are very many."""
    return sum(store.nbytes for ref in _open.valuerefs() if (store := ref()) is not None)


class Entry(NamedTuple):
    """A record where it lies. Nobody may write to `data`."""

    schema: Schema
    data: np.ndarray
    start: int
    length: int
    words: list[int]

    def record(self) -> Record:
        return Record(self.schema, self.data[self.start : self.start + self.length].tobytes())


class KeyedStore:
    _fd: int | None = None

    def __init__(self, fd: int) -> None:
        """Take over the descriptor of a store's file."""
        self._fd = fd
        with _locked(fd):  # Windows refuses to read a file's first byte while another process has the lock.
            self._buckets, size = struct.unpack("2q", read_at(fd, 16))
        self.buffer = np.frombuffer(memory.map_writable(fd, size), np.uint8)
        self._bytes, self._words = self.buffer.data, self.buffer.data.cast("q")
        self._first = _first_entry(self._buckets)
        self._schemas: dict[int, Schema] = {}
        self._places: dict[Schema, int] = {}
        if len(_open) >= _SHARE * descriptors.most_open() and (oldest := _open.pop(next(iter(_open)), None)):
            oldest.close()
        _open[id(self)] = self

    @classmethod
    def create(cls, capacity: int, expected: int, spared: int = 0) -> Self:
        """Make a store in memory for `capacity` bytes of some `expected` entries. It leaves `spared` free."""
        with anonymous_file("cachedata") as file:
            _write_header(file.fileno(), _buckets_for(capacity, expected), capacity, spared)
            return cls(os.dup(file.fileno()))

    @classmethod
    def in_file(cls, fd: int, capacity: int, expected: int) -> Self:
        """Make a store in a file, with the whole entries of one that was there and has no writer any more."""
        size, buckets = os.fstat(fd).st_size, int.from_bytes(read_at(fd, 8), "little")
        if not buckets or _first_entry(buckets) > size:
            size, buckets = 0, _buckets_for(capacity, expected)
        write_at(fd, bytes(_first_entry(buckets)), 0)  # On a full disk, writing to a hole ends the process.
        _write_header(fd, buckets, capacity, 0)
        store = cls(os.dup(fd))
        del _open[id(store)]
        store._recover(fd, min(size, store._words[_LIMIT]))
        return store

    def _recover(self, fd: int, end: int) -> None:
        at = self._first
        with suppress(Damaged, BadRow):
            while at + _ENTRY.size <= end:
                _, checksum, key, place, length = _ENTRY.unpack_from(self._bytes, at)
                body = self._bytes[(start := at + _ENTRY.size) : min(start + max(length, 0), end)]
                is_placed = length == len(body) and (not place or place in self._schemas)
                if not is_placed or checksum != self._checksum(key, place, body):
                    break
                if not place:
                    self._schema(at)
                else:
                    Extents(self._schemas[place]).checked(
                        self.buffer, np.array([start]), np.array([length]), {}
                    )
                self._link(fd, key, at, bool(place))
                at = start + _padded(length)
        self._words[_END] = at
        _resize(fd, at)

    @property
    def nbytes(self) -> int:
        """The size of the entries."""
        return self._words[_END] - self._first

    @property
    def raw_nbytes(self) -> int:
        """The same, if no image were encoded."""
        return self.nbytes + self._words[_SAVED]

    @property
    def capacity(self) -> int:
        return self._words[_LIMIT] - self._first

    @property
    def spared(self) -> int:
        return self._words[_SPARED]

    @property
    def encoded(self) -> int:
        """How many records have an encoded image."""
        return self._words[_ENCODED]

    @property
    def count(self) -> int:
        return self._words[_COUNT]

    @property
    def refused(self) -> int:
        """How many records have found no room."""
        return self._words[_REFUSED]

    def fileno(self) -> int:
        assert self._fd is not None
        return self._fd

    def get(self, key: bytes) -> Entry | None:
        return self.entry(at) if (at := self._find(key)) else None

    def entry(self, at: int) -> Entry:
        *_, place, length = _ENTRY.unpack_from(self._bytes, at)
        schema, start = self._schema(place), at + _ENTRY.size
        words = self._words[start // ALIGN : start // ALIGN + schema.meta].tolist()
        return Entry(schema, self.buffer, start, length, words)

    def listing(self) -> list[tuple[int, bytes]]:
        """Return each record's place, for `entry`, and its key, in the order of their writing."""
        found = []
        for at in filter(None, self._words[_HEADER_WORDS : _HEADER_WORDS + self._buckets]):
            while at:
                following, _, key, place, _ = _ENTRY.unpack_from(self._bytes, at)
                if place:
                    found.append((at, key))
                at = following
        return sorted(found)

    def cut(self, at: int) -> None:
        """Free the room of the entries from this place on. Only `entry` still works, on the others."""
        _resize(self.fileno(), at)

    def has_room(self, nbytes: int) -> bool:
        """Return whether a record of this size is worth making. If not, it counts as refused."""
        if self._fd is not None and self._words[_END] + _ENTRY.size + nbytes <= self._words[_LIMIT]:
            return True
        self._words[_REFUSED] += 1
        return False

    def put(self, key: bytes, record: Record) -> None:
        """Add a record, unless it does not fit or its key is there already. Raises Unstorable."""
        if not self._find(key) and (place := self._place(record.schema)):
            self._add(key, place, record.data)

    def has_seen(self, key: bytes) -> bool:
        """Return whether this was asked about the key before, as far as a table of fixed size remembers."""
        slot, mark = self._bucket(key) + self._buckets, int.from_bytes(key[8:], "little", signed=True)
        seen, self._words[slot] = self._words[slot] == mark, mark
        return seen

    def _bucket(self, key: bytes) -> int:
        return _HEADER_WORDS + int.from_bytes(key[:8], "little") % self._buckets

    def _find(self, key: bytes) -> int:
        at = self._words[self._bucket(key)]
        while at:
            following, _, found, _, _ = _ENTRY.unpack_from(self._bytes, at)
            if found == key:
                break
            at = following
        return at

    def _add(self, key: bytes, place: int, body: bytes) -> int:
        """Return the entry that has this key afterwards, or 0."""
        if (fd := self._fd) is None:
            return 0
        try:
            if not (at := self._reserve(fd, _ENTRY.size + _padded(len(body)))):
                return 0
            write_at(fd, _ENTRY.pack(0, self._checksum(key, place, body), key, place, len(body)), at)
            write_at(fd, body, at + _ENTRY.size)
            with _locked(fd):
                return self._link(fd, key, at, bool(place))
        except OSError:  # The disk is full. The dataset's code, from which this is called, must not notice.
            self._words[_LIMIT] = self._words[_END]
            self._words[_REFUSED] += 1
            return 0

    def _checksum(self, key: bytes, place: int, body: bytes | memoryview) -> int:
        schema_key = _ENTRY.unpack_from(self._bytes, place)[2] if place else b""
        return xxh3_64_intdigest(body, xxh3_64_intdigest(key + schema_key))

    def _reserve(self, fd: int, nbytes: int) -> int:
        words = self._words
        with _locked(fd):
            at = words[_END]
            if at // _LOOK_EVERY != (at + nbytes) // _LOOK_EVERY and limits.free_memory() < words[_SPARED]:
                words[_LIMIT] = at
            if at + nbytes > words[_LIMIT]:
                words[_REFUSED] += 1
                return 0
            _resize(fd, at + nbytes)
            words[_END] = at + nbytes
        return at

    def _link(self, fd: int, key: bytes, at: int, is_record: bool) -> int:
        if other := self._find(key):
            return other
        write_at(fd, struct.pack("q", self._words[bucket := self._bucket(key)]), at)
        self._words[bucket] = at
        if is_record:
            schema, _, start, length, words = self.entry(at)
            self._words[_COUNT] += 1
            if min(words, default=0) < 0:
                data: Any = self._bytes[start : start + length]
                self._words[_SAVED] += (saved := raw_size(Record(schema, data)) - length)
                self._words[_ENCODED] += saved > 0
        return at

    def _place(self, schema: Schema) -> int:
        if schema not in self._places:
            (table := SchemaTable()).add(schema)
            text = json.dumps(table.as_json()).encode()
            try:
                schema_in(text)
            except Damaged:
                raise Unstorable("a value whose schema cannot be read back") from None
            if not (place := self._find(key := xxh3_128_digest(text)) or self._add(key, 0, text)):
                return 0
            self._places[schema] = place
        return self._places[schema]

    def _schema(self, place: int) -> Schema:
        if place not in self._schemas:
            length, start = _ENTRY.unpack_from(self._bytes, place)[-1], place + _ENTRY.size
            self._schemas[place] = schema_in(bytes(self._bytes[start : start + length]))
        return self._schemas[place]

    def close(self, close: Any = os.close) -> None:
        """Give up the descriptor. The store can still be read."""
        fd, self._fd = self._fd, None
        if fd is not None:
            close(fd)

    __del__ = close

    def unmap(self) -> None:
        """Close it for good. Windows cannot remove a file that is mapped."""
        self.close()
        for name in ("buffer", "_bytes", "_words"):
            vars(self).pop(name, None)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Share the store with a process that is being started. Any other pickle holds a copy."""
        popen = context.get_spawning_popen()
        if popen is not None and self._fd is not None and descriptors.can_pass_another(popen):
            return _inherit, (descriptors.sendable(self._fd),)
        # What is added meanwhile lies beyond the end that is read last, so no bucket in the copy leads there.
        table = bytearray(self._bytes[: self._first])
        struct.pack_into("q", table, ALIGN * _END, end := self._words[_END])
        return _refill, (bytes(table), bytes(self._bytes[self._first : end]))


def _inherit(descriptor: Any) -> KeyedStore:
    return KeyedStore(descriptor.detach())


def _refill(table: bytes, entries: bytes) -> KeyedStore:
    with anonymous_file("cachedata") as file:
        set_size(file.fileno(), len(table) + len(entries) + _SPARE)
        write_at(file.fileno(), table, 0)
        write_at(file.fileno(), entries, len(table))
        return KeyedStore(os.dup(file.fileno()))


def _buckets_for(capacity: int, expected: int) -> int:
    return max(256, min(expected, capacity // _ENTRY.size, 1 << 24))


def _first_entry(buckets: int) -> int:
    return ALIGN * (_HEADER_WORDS + 2 * buckets)


def _write_header(fd: int, buckets: int, capacity: int, spared: int) -> None:
    first = _first_entry(buckets)
    set_size(fd, max(os.fstat(fd).st_size, first + _SPARE))
    size = first + _padded(capacity) + _SPARE
    write_at(fd, struct.pack("5q", buckets, size, spared, first + capacity, first), 0)


def _resize(fd: int, end: int) -> None:
    if memory.RESIZES_MAPPED_FILES:
        set_size(fd, end + _SPARE)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGN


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
