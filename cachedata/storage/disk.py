"""The store for a cache on disk, of either back end. Nothing leaves it that has not been checked."""

import mmap
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CacheError, Damaged
from ..records.extents import BadRow, Extents
from ..records.layout import ALIGN, RecordBatch, Schema, row_at
from ..runtime.platform import limits
from ..runtime.sizes import LARGEST
from .backends import BACKENDS, load_class
from .backends.protocol import CHECKSUM, ENTRY_BYTES, LENGTH, SCHEMA, START, CorruptPiece, Fetched, Reader
from .checksums import checksums_of
from .files import MANIFEST
from .local import LocalRoot
from .manifest import Manifest
from .read_ahead import ReadAhead
from .stored_schemas import StoredSchemas

#: A disk gives far fewer bytes a second in reads of less than this.
_BLOCK = 128 << 10


class DiskStore:
    """A read-only store. It holds no lock or descriptor, so it can be opened twice, forked and pickled."""

    def __init__(self, folder: Path, manifest: Manifest, schemas: StoredSchemas) -> None:
        """Open the cache and check its index. Raises Damaged."""
        self.folder, self.manifest, self.schemas = folder, manifest, schemas
        self.nbytes = manifest.nbytes
        manifest.check_files(folder)
        self._reader = self._open()
        raw, checksum = self._reader.index, manifest.layout.get("checksum")
        if len(raw) != ENTRY_BYTES * manifest.count or zlib.crc32(raw.data) != checksum:
            raise Damaged("its index does not match its checksum", folder)
        index = np.frombuffer(raw, "<i8").reshape(-1, 4)
        stored = index[:, SCHEMA] >= 0
        #: For each stored sample, its index in the source.
        self.origins = np.flatnonzero(stored)
        # Copies, so that what is checked here cannot change.
        self._starts, self._lengths, self._schema_ids = (index[stored, n] for n in (START, LENGTH, SCHEMA))
        self.checksums = index[stored, CHECKSUM].astype(np.uint32)
        spans = self._starts | self._lengths
        if (
            np.flatnonzero(~stored).tolist() != [entry[0] for entry in manifest.skipped]
            or (self._schema_ids >= len(schemas)).any()
            or ((spans < 0) | (spans > 2 * LARGEST) | (spans % ALIGN != 0)).any()
            or (self._starts + self._lengths > self._reader.ends(self.origins)).any()
        ):
            raise Damaged("its index does not fit its files", folder)
        self._extents: dict[int, Extents] = {}
        self._read_ahead = ReadAhead()
        #: The samples that have matched their checksums, in this process or in its forked relatives.
        self._verified = np.frombuffer(mmap.mmap(-1, len(self.origins) + 1), bool)[:-1]
        self._is_marked = False

    def _open(self) -> Reader:
        return load_class(BACKENDS[self.manifest.backend].reader)(self.folder, self.manifest)

    def close(self) -> None:
        """Unmap the files, once no record is held. Windows cannot move or remove them before."""
        vars(self).pop("_reader", None)

    @property
    def buffer(self) -> np.ndarray | None:
        return self._reader.buffer

    def schema_ids(self, indices: np.ndarray) -> np.ndarray:
        return self._schema_ids[indices]

    def rows(self, indices: np.ndarray) -> RecordBatch:
        """Return the records. Raises Damaged, and then has the next wrapping rebuild the cache."""
        if (fetched := self.fetch(indices)).fill:
            fetched.fill(0, len(indices))
        return self.checked(indices, fetched)

    def record(self, index: int) -> tuple[Schema, np.ndarray, int, int]:
        """Return the schema, buffer, start and length of a record in one piece. It is checked only once."""
        if (fetched := self.fetch(indices := np.array([index]))).fill:
            fetched.fill(0, 1)
        if not self._verified[index]:
            self.checked(indices, fetched)
        schema = self.schemas[int(self._schema_ids[index])]
        return schema, fetched.data, int(fetched.starts[0]), int(self._lengths[index])

    def fetch(self, indices: np.ndarray) -> Fetched:
        """Do the first half of `rows`, for samples of any schemas. What comes of it has to be `checked`."""
        if self._read_ahead.is_wanted():
            self._read_ahead.expect(indices, self.request)
        fetched = self._reader.fetch(self.origins[indices], self._starts[indices], self._lengths[indices])
        return fetched._replace(fill=partial(self._fill, fetched.fill, indices)) if fetched.fill else fetched

    def checked(self, indices: np.ndarray, fetched: Fetched) -> RecordBatch:
        (data, starts, apart, _), lengths = fetched, self._lengths[indices]
        schema_id = int(self._schema_ids[indices[0]])
        try:
            rows = self.extents(schema_id).checked(data, starts, lengths, apart)
        except BadRow as bad:
            cause = f"the sizes and offsets of sample {indices[bad.row]} do not fit its record"
            raise self._damaged(cause) from None
        if not (verified := self._verified.take(indices)).all():
            new = np.flatnonzero(~verified)
            wrong = checksums_of(fetched, lengths, new) != self.checksums[indices[new]]
            if wrong.any():
                raise self._damaged(f"sample {indices[new[wrong.argmax()]]} does not match its checksum")
            self._verified[indices[new]] = True
        rows.schema = self.schemas[schema_id]
        rows.damaged = lambda at: self._damaged(f"sample {indices[row_at(starts, at)]} cannot be decoded")
        return rows

    def _fill(self, fill: Callable[[int, int], None], indices: np.ndarray, first: int, last: int) -> None:
        try:
            fill(first, last)
        except CorruptPiece as corrupt:
            raise self._damaged(f"sample {indices[corrupt.row]} cannot be decompressed ({corrupt})") from None

    def _damaged(self, cause: str) -> Damaged:
        if not self._is_marked and self._owns_folder():
            self._is_marked = True
            LocalRoot.mark_stale(self.folder, f"it is damaged: {cause}")
        return Damaged(cause, self.folder)

    def _owns_folder(self) -> bool:
        """Return whether the folder still has this build. Another process may have rebuilt it."""
        try:
            return Manifest.read(self.folder).id == self.manifest.id
        except CacheError:
            return False

    def request(self, indices: np.ndarray) -> None:
        """Have the system start to read these samples, without waiting."""
        entries = self.origins[indices], self._starts[indices], self._lengths[indices]
        with suppress(Damaged):  # `rows` reports it.
            self._reader.request(*entries, self._grain)

    @cached_property
    def _grain(self) -> int:
        """The size of a read. Small samples bring their neighbours, if those can stay in memory."""
        small = self.nbytes < _BLOCK * len(self.origins)
        return _BLOCK if small and self.nbytes < limits.free_memory() else mmap.PAGESIZE

    def extents(self, schema_id: int) -> Extents:
        if schema_id not in self._extents:
            self._extents[schema_id] = Extents(self.schemas.as_written(schema_id))
        return self._extents[schema_id]

    def __deepcopy__(self, memo: Any) -> "DiskStore":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.manifest.id, self.schemas)


def _reopen(folder: Path, build: str, schemas: StoredSchemas) -> DiskStore:
    if not (folder / MANIFEST).exists() or (manifest := Manifest.read(folder)).id != build:
        raise CacheError(f"The cache {folder} was removed or rebuilt while in use. Wrap or open it again.")
    return DiskStore(folder, manifest, schemas)
