"""Writes the zarr back end: a Zarr v3 group in which no file belongs to two shards.

The files are written directly. The zarr package would pass every chunk through one thread, hold a whole
chunk in memory and never call fsync.
"""

import json
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ...errors import CacheError
from ...records.layout import ALIGN, Record, Schema
from ..files import Listing, NewFile, write_file
from .protocol import Written
from .zarr_fields import Field, fields_in, header_of

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ZSTD: dict[str, Any] = {"level": 1, "checksum": True}
_GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}
INDEX_FILE = "index/c.0.0"
_RUN = 1 << 18
LARGEST_PIECE = 1 << 16


class FieldMismatch(Exception):
    """A record lacks one of the fields, or has it in another size. The argument lists those that it has."""


class OutputFile(Protocol):
    """The part of a NewFile that a shard needs."""

    name: str
    size: int
    checksum: int | None

    def write(self, data: bytes | memoryview) -> None: ...

    def commit(self) -> None: ...

    def close(self) -> None: ...


#: Takes a file's name, and whether it needs a checksum of its own.
Opener = Callable[[str, bool], OutputFile]


def zstd() -> Any:
    try:
        from numcodecs import Zstd
    except ImportError:
        raise CacheError("A compressed cache needs `pip install numcodecs`.") from None
    return Zstd(**_ZSTD)


def records_file(shard: int) -> str:
    return f"records/{shard}/c.0"


def field_file(field: Field, shard: int) -> str:
    return f"fields/{field.name}/c.{shard}" + ".0" * len(field.shape)


class ZarrWriter:
    """A writer that compresses records in pieces of `piece` bytes, if at all, and fields by sample."""

    def __init__(self, folder: Path, job: dict[str, Any], opener: Opener | None = None) -> None:
        """With an `opener`, the shards go to that, and only the rest to the folder."""
        self.folder, self.shard_size, self.piece = folder, job["shard_size"], job["piece"]
        self.fields = [Field.from_json(entry) for entry in job["fields"]]
        self.opener = opener or partial(NewFile, folder)

    def create(self) -> None:
        """Shards need nothing in place."""

    def is_intact(self) -> bool:
        return True

    def shard(self, number: int) -> "_Shard":
        return _Shard(self, number)

    def seal(self, index: np.ndarray) -> tuple[dict[str, Any], Listing]:
        count = len(index)
        nodes = {"fields": _GROUP, "records": _GROUP, "index": _array((count, 4), "int64", count, None)}
        nodes["index"]["attributes"] = {"columns": ["start", "length", "form", "crc32"]}
        for field in self.fields:
            array = _array((count, *field.shape), field.dtype, self.shard_size, self.piece and 1)
            nodes[f"fields/{field.name}"] = {**array, "attributes": {"holds": field.holds}}
        totals = np.add.reduceat(index[:, 1], range(0, count, self.shard_size)).tolist() if count else []
        for shard, total in enumerate(totals):
            nodes[f"records/{shard}"] = _array((total,), "uint8", total, self.piece)
        # With this, listing the group does not trip over the files that are not zarr's.
        consolidated = {"kind": "inline", "must_understand": False, "metadata": nodes}
        files = write_file(self.folder, INDEX_FILE, index.reshape(-1).view(np.uint8).data) if count else {}
        for path, node in {**nodes, "": {**_GROUP, "consolidated_metadata": consolidated}}.items():
            files |= write_file(self.folder, f"{path}/zarr.json".lstrip("/"), json.dumps(node).encode())
        return {"fields": self.fields, "piece": self.piece, "records": totals}, files


def _array(shape: tuple[int, ...], dtype: str, rows: int, packed_rows: int | None) -> dict[str, Any]:
    """Return an array's metadata. A file holds `rows`, compressed `packed_rows` at a time if that is set."""
    codecs: list[Any] = [_BYTES]
    if packed_rows:
        rows = max(rows + -rows % packed_rows, packed_rows)
        sharding = {
            "chunk_shape": [packed_rows, *shape[1:]],
            "codecs": [_BYTES, {"name": "zstd", "configuration": _ZSTD}],
            "index_codecs": [_BYTES],
            "index_location": "end",
        }
        codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [max(rows, 1), *shape[1:]]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": False if dtype == "bool" else [0.0, 0.0] if "complex" in dtype else 0,
        "codecs": codecs,
        "attributes": {},
    }


class _Chunk:
    """One file of an array: plain bytes, or compressed pieces and then the table of their offsets."""

    def __init__(self, opener: Opener, name: str, piece: int | None, checked: bool = False) -> None:
        """`checked` gives the file a checksum of its own."""
        self.file = opener(name, checked)
        self._piece = piece
        self._codec: Any = zstd() if piece else None
        self._pending = bytearray()
        self._table = bytearray()

    def write(self, data: bytes | memoryview) -> None:
        if self._piece is None:
            self.file.write(data)
            return
        self._pending += data
        while len(self._pending) >= self._piece:
            packed = self._codec.encode(self._pending[: self._piece])
            del self._pending[: self._piece]
            self._table += struct.pack("<QQ", self.file.size, len(packed))
            self.file.write(packed)

    def commit(self) -> Listing:
        if self._piece and self._pending:
            self.write(bytes(self._piece - len(self._pending)))
        if not self.file.size:  # An empty array has no chunk.
            return {}
        self.file.write(bytes(self._table))
        self.file.commit()
        return {self.file.name: (self.file.size, self.file.checksum)}


class _Shard:
    def __init__(self, writer: ZarrWriter, number: int) -> None:
        self._writer = writer
        self._fields = sorted(writer.fields, key=lambda field: field.word)
        self._sizes = [field.nbytes for field in self._fields]
        self._records = _Chunk(writer.opener, records_file(number), writer.piece)
        self._chunks = [
            _Chunk(writer.opener, field_file(field, number), writer.piece and field.nbytes, not field.moved)
            for field in self._fields
        ]
        self._written = Written([], [], {})
        self._rows = self._size = 0
        self._run: list[Record] = []
        #: By schema: the words that give the fields' shapes, and what they must be.
        self._shapes: dict[Schema, list[tuple[slice, list[int]]]] = {}

    def add(self, record: Record | None) -> None:
        """Add a record. Small ones that are alike are written together, so FieldMismatch may come later."""
        self._rows += 1
        if run := self._run:
            size = len(run[0].data)
            alike = record is not None and len(record.data) == size and record.schema == run[0].schema
            if not alike or len(run) * size > _RUN:
                self._flush()
        if record is not None:
            self._run.append(record)
            return
        for chunk, size in zip(self._chunks, self._sizes, strict=True):
            chunk.write(bytes(size))

    def _flush(self) -> None:
        run, self._run = self._run, []
        rows = np.frombuffer(b"".join([record.data for record in run]), np.uint8).reshape(len(run), -1)
        if len(run) == 1 or self._lie_alike(run[0], rows.view(np.int64)):
            self._write(run[0], rows)
        else:
            for record, row in zip(run, rows, strict=True):
                self._write(record, row[None])

    def _lie_alike(self, first: Record, words: np.ndarray) -> bool:
        self._check(first, header_of(first))
        # The word before a shape, even an empty one, is its offset.
        spans = (words[:, span.start - 1 : span.stop] for span, _ in self._shapes[first.schema])
        return all((span == span[0]).all() for span in spans)

    def _write(self, first: Record, rows: np.ndarray) -> None:
        """Write records whose fields have the offsets and shapes that those of the first have."""
        words, done, rest = header_of(first), 0, []
        self._check(first, words)
        for field, chunk, size in zip(self._fields, self._chunks, self._sizes, strict=True):
            start = words[field.word] if field.moved else ALIGN * field.word
            chunk.write(rows[:, start : start + size].ravel().data)
            if field.moved:
                rest.append(rows[:, done:start])
                done = start + size + -size % ALIGN
        kept = np.concatenate([*rest, rows[:, done:]], axis=1) if rest else rows
        self._records.write(kept.ravel().data)
        self._written.starts.extend((self._size + kept.shape[1] * np.arange(len(rows))).tolist())
        self._written.lengths.extend([kept.shape[1]] * len(rows))
        self._size += kept.size

    def finish(self) -> Written:
        if self._run:
            self._flush()
        while self._rows < self._writer.shard_size:  # Zarr's last chunk is as large as the others.
            self.add(None)
        for chunk in (self._records, *self._chunks):
            self._written.files.update(chunk.commit())
        return self._written

    def close(self) -> None:
        for chunk in (self._records, *self._chunks):
            chunk.file.close()

    def _check(self, record: Record, words: list[int]) -> None:
        shapes = self._shapes.get(record.schema)
        if shapes is None:
            if self._fields and not set(self._fields) <= set(fields_in(record)):
                raise FieldMismatch(fields_in(record))
            moved = {field.word for field in self._fields if field.moved}
            nodes = (node for node in record.schema.walk() if node.tag in _SHAPED and node.word in moved)
            spans = (slice(n.word + 1, n.word + 1 + (_SHAPED[n.tag] or n.meta[1])) for n in nodes)
            shapes = self._shapes[record.schema] = [(span, words[span]) for span in spans]
        for span, shape in shapes:
            if words[span] != shape:
                raise FieldMismatch(fields_in(record))


#: How many words after its offset give a node's shape, where its dimensions do not say.
_SHAPED = {"pil": 2, "numbers": 1, "scalar": 0, "array": 0, "tensor": 0}
