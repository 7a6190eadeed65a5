"""A zarr cache at a URL, of which only the few samples that are asked for are downloaded."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..errors import Damaged
from ..records.layout import RecordBatch
from ..runtime.platform.files import set_size
from ..runtime.platform.memory import MAPS_FOLLOW_WRITES
from .backends.zarr_fields import Field
from .backends.zarr_writer import field_file, records_file
from .disk import DiskStore
from .manifest import Manifest
from .stored_schemas import StoredSchemas
from .urls import Url


def make_sparse_files(folder: Path, manifest: Manifest) -> None:
    """Create each missing file at its size, without taking any room."""
    for name, (size, _) in manifest.files.items():
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                set_size(file.fileno(), size, sparse=True)


class SampledStore(DiskStore):
    """A store for checks, and not for epochs. Its folder has the index, and sparse files for the rest."""

    def __init__(self, url: Url, folder: Path, manifest: Manifest, schemas: StoredSchemas) -> None:
        super().__init__(folder, manifest, schemas)
        self._url = url
        self._filled: set[int] = set()

    def rows(self, indices: np.ndarray) -> RecordBatch:
        for position in (new := set(indices.tolist()) - self._filled):
            for name, start, length, piece, total in self._spans(position):
                if piece is None:
                    self._copy(name, start, length)
                elif length:
                    self._copy_pieces(name, start // piece, -(-(start + length) // piece), -(-total // piece))
            self._filled.add(position)
        if new and not MAPS_FOLLOW_WRITES:
            self._reader = self._open()
        return super().rows(indices)

    def _owns_folder(self) -> bool:
        return True  # It is a temporary one, without a manifest.

    def _spans(self, position: int) -> Iterator[tuple[str, int, int, int | None, int]]:
        """Yield each file with a part of the sample: its start and length, the piece size and the total."""
        layout, rows = self.manifest.layout, self.manifest.shard_size
        shard, row = divmod(int(self.origins[position]), rows)
        start, length = int(self._starts[position]), int(self._lengths[position])
        yield records_file(shard), start, length, layout["piece"], layout["records"][shard]
        for field in map(Field.from_json, layout["fields"]):
            if field.moved:
                size = field.nbytes
                yield field_file(field, shard), row * size, size, layout["piece"] and size, rows * size

    def _copy_pieces(self, name: str, first: int, end: int, count: int) -> None:
        table = self._copy(name, self.manifest.files[name][0] - 16 * (count - first), 16 * (end - first))
        pieces = list(struct.iter_unpack("<QQ", table))
        self._copy(name, pieces[0][0], sum(pieces[-1]) - pieces[0][0])

    def _copy(self, name: str, start: int, length: int) -> bytes:
        if not length:
            return b""
        size = self.manifest.files[name][0]
        data = (self._url / name).read(start, start + length) if 0 <= start < start + length <= size else b""
        data = data[start : start + length] if len(data) == size else data  # It may know nothing of ranges.
        if len(data) != length:
            raise Damaged(f"{name} does not fit the index", self._url)
        with (self.folder / name).open("r+b") as file:
            file.seek(start)
            file.write(data)
        return data
