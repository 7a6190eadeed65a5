"""Reads the zarr back end straight from its chunk files. A missing chunk is an error here, not zeros."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...errors import Damaged
from ...kernels.buffers import BufferPool
from ...records.extents import ExternalPayload
from ...records.layout import ALIGN
from ...runtime.sizes import LARGEST
from ..manifest import Manifest, conforms
from .mapping import MappedFiles
from .protocol import CorruptPiece, Fetched
from .zarr_fields import ZARR_DTYPES, Field
from .zarr_writer import INDEX_FILE, field_file, records_file, zstd

_FIELD = (str, int, ZARR_DTYPES.__contains__, lambda s: conforms(s, [int]) and len(s) <= 64, bool, str)
_LAYOUT = {"fields": [_FIELD], "piece": {int, None}, "records": [int]}
#: What zstd can make of one byte, at the very most.
_MOST_GAIN = 1 << 16


class ZarrReader:
    """A reader whose files are numbered by array, then by shard: first the records, then moved fields."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        layout, shards = manifest.layout, manifest.shards
        self._folder, self._shard_size, self._shards = folder, manifest.shard_size, shards
        self._require(conforms(layout, _LAYOUT) and len(layout["records"]) == shards)
        self._fields = [field for field in map(Field.from_json, layout["fields"]) if field.moved]
        self._require(len({field.word for field in self._fields}) == len(self._fields))
        self._require(all(0 < field.nbytes * self._shard_size <= LARGEST for field in self._fields))
        self._require(shards * len(self._fields) <= len(manifest.files))
        self._totals = np.array(layout["records"], np.int64)
        self._piece = layout["piece"]
        self._require(self._piece is None if manifest.compression != "zstd" else bool(self._piece))
        # A shard without any bytes has no file, and the index stands in to keep the numbering.
        names = [records_file(n) if total else INDEX_FILE for n, total in enumerate(layout["records"])]
        names += [field_file(field, shard) for field in self._fields for shard in range(shards)]
        self._files = MappedFiles(folder, manifest, [*names, INDEX_FILE] if shards else names)
        self._row_bytes = [field.nbytes for field in self._fields]
        needed = np.concatenate([self._totals, np.repeat(self._row_bytes, shards) * self._shard_size])
        sizes = self._files.sizes[: len(names)]
        self._require((needed / (_MOST_GAIN if self._piece else 1) <= sizes).all())
        self.index = self._file(len(names)) if shards else self._files.data[:0]
        self.buffer = None if self._piece else self._files.data
        self._codec: Any = zstd() if self._piece else None
        self._buffers = BufferPool()

    def ends(self, origins: np.ndarray) -> np.ndarray:
        return self._totals[origins // self._shard_size]

    def fetch(self, origins: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Fetched:
        shards, rows = np.divmod(origins, self._shard_size)
        self._check_files(shards)
        if self._piece:
            return self._unpacked(shards, rows, starts, lengths)
        bases = self._files.bases
        apart = {
            field.word: ExternalPayload(bases[array * self._shards + shards] + rows * size, size)
            for array, (field, size) in enumerate(zip(self._fields, self._row_bytes, strict=True), 1)
        }
        return Fetched(self._files.data, bases[shards] + starts, apart)

    def request(self, origins: np.ndarray, starts: np.ndarray, lengths: np.ndarray, grain: int) -> None:
        shards, rows = np.divmod(origins, self._shard_size)
        if piece := self._piece:
            self._check_files(shards)  # Their tables are read.
            count, last = -(-self._totals[shards] // piece), (starts + lengths - 1) // piece
            starts, lengths = self._packed_span(shards, count, starts // piece, last)
        self._files.request(self._files.bases[shards] + starts, lengths, grain)
        for array, size in enumerate(self._row_bytes, 1):
            files, starts, lengths = array * self._shards + shards, rows * size, np.full(len(rows), size)
            if piece:
                starts, lengths = self._packed_span(files, self._shard_size, rows, rows)
            self._files.request(self._files.bases[files] + starts, lengths, grain)

    def _packed_span(
        self, files: np.ndarray, count: np.ndarray | int, first: np.ndarray, last: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and size of pieces `first` to `last`, clipped to each file."""
        sizes = self._files.sizes[files]
        entries = self._files.bases[files] + np.maximum(sizes - 16 * (count - np.stack([first, last])), 0)
        tables = self._files.data.take(entries[..., None] + np.arange(16), mode="clip").view("<i8")
        start = tables[0, :, 0].clip(0, sizes)
        return start, tables[1].sum(1).clip(start, sizes) - start

    def _check_files(self, shards: np.ndarray) -> None:
        arrays = range(1 + len(self._fields))
        self._files.check(a * self._shards + shard for shard in set(shards.tolist()) for a in arrays)

    def _unpacked(
        self, shards: np.ndarray, rows: np.ndarray, starts: np.ndarray, lengths: np.ndarray
    ) -> Fetched:
        """Lay out a buffer of its own: the pieces that each record touches, and then the fields."""
        piece = self._piece
        first, end = starts // piece, -(-(starts + lengths) // piece)
        spans = (end - first) * piece
        steps = [size + -size % ALIGN for size in self._row_bytes]
        offsets, at = spans.cumsum() - spans, int(spans.sum())
        self._require(piece % ALIGN == 0)
        data = self._buffers.take(at + sum(steps) * len(rows) + ALIGN, torch.uint8).numpy()
        apart = {}
        for field, size, step in zip(self._fields, self._row_bytes, steps, strict=True):
            apart[field.word] = ExternalPayload(at + step * np.arange(len(rows)), size)
            at += step * len(rows)
        counts = -(-self._totals[shards] // piece)
        places = np.stack(
            [shards, rows, offsets, first, end, counts, *(p.addresses for p in apart.values())], 1
        )

        def fill(start: int, stop: int) -> None:
            for position, place in enumerate(places[start:stop].tolist(), start):
                shard, row, offset, low, high, count, *addresses = place
                for number, out in enumerate(
                    data[offset : offset + (high - low) * piece].reshape(-1, piece), low
                ):
                    self._unpack(shard, number, count, out, position)
                for array, (address, size) in enumerate(zip(addresses, self._row_bytes, strict=True), 1):
                    out = data[address : address + size]
                    self._unpack(array * self._shards + shard, row, self._shard_size, out, position)

        return Fetched(data, offsets + starts % piece, apart, fill)

    def _unpack(self, file: int, number: int, count: int, out: np.ndarray, position: int) -> None:
        """Decompress piece `number` of the `count` in a file, for the sample at `position`."""
        content = self._file(file)
        entry = len(content) - 16 * (count - number)
        try:
            if entry < 0:
                raise ValueError("its table is too short")
            start, size = np.frombuffer(content[entry : entry + 16], "<u8").tolist()
            if not 0 < size <= len(content) - start:
                raise ValueError("its table points outside it")
            self._codec.decode(content[start : start + size], out)
        except (ValueError, RuntimeError) as error:
            raise CorruptPiece(position, str(error)) from None

    def _file(self, number: int) -> np.ndarray:
        base = self._files.bases[number]
        return self._files.data[base : base + self._files.sizes[number]]

    def _require(self, condition: Any) -> None:
        if not condition:
            raise Damaged("the manifest's layout does not fit its files", self._folder)
