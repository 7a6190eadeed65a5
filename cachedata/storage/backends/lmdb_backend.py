"""The lmdb back end: one environment, whose values are blocks of whole records.

LMDB keeps a large value in consecutive pages and never moves it. So the index can hold offsets in `data.mdb`,
and a reader maps that file itself. It needs no environment, which could be neither opened twice in a
process, nor inherited, nor pickled.
"""

import errno
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import CacheError, Damaged
from ...records.layout import ALIGN, Record
from ...runtime.platform.files import lock, set_size, sync_folder
from ..files import WORK, Listing
from ..manifest import Manifest, conforms
from .mapping import MappedFiles
from .protocol import ENTRY_BYTES, Fetched, Written

_DATA = "data.mdb"
_BLOCK_BYTES = 8 << 20
#: The size of a map is reckoned in these.
_SPARE = 1 << 20
#: The first value. LMDB does not tell where in the file a value is, but this one can be searched for.
_ANCHOR = b"This environment belongs to a cachedata cache. See manifest.json."


def require_lmdb() -> Any:
    try:
        import lmdb
    except ImportError:
        raise CacheError("The lmdb backend needs `pip install lmdb`. Or pass backend='zarr'.") from None
    return lmdb


class LmdbWriter:
    def __init__(self, folder: Path, job: dict[str, Any]) -> None:
        self._folder, self._file = folder, folder / _DATA

    def create(self) -> None:
        self.put(b"anchor", _ANCHOR)
        sync_folder(self._folder)

    def is_intact(self) -> bool:
        try:
            size = self._file.stat().st_size  # First, since on Windows opening the file extends it.
            with self._environment(0) as environment:
                # Looking anything up in a file that is too short gives SIGBUS.
                if size < _used(environment):
                    return False
            return self._anchor() > 0
        except OSError:
            return False

    def shard(self, number: int) -> "_Shard":
        return _Shard(self, number)

    def seal(self, index: np.ndarray) -> tuple[dict[str, Any], Listing]:
        start = self.put(b"index", index.reshape(-1).view(np.uint8).data)
        with self._environment(0) as environment:
            used = _used(environment)
        if self._file.stat().st_size > used:  # On Windows the file is as large as the map.
            with self._file.open("r+b") as file:
                set_size(file.fileno(), used)
        return {"index": start}, {_DATA: (self._file.stat().st_size, None)}

    def put(self, key: bytes, value: Any) -> int:
        """Store a value durably, and return where in the file it starts."""
        if len(value) < mmap.PAGESIZE:  # A smaller one could share a page with keys, and move with them.
            value = bytes(value).ljust(mmap.PAGESIZE, b"\0")
        with self._environment(len(value)) as environment:
            with environment.begin(write=True) as transaction:
                transaction.put(key, value)
            with environment.begin(buffers=True) as transaction:
                ours, anchor = (_address(transaction.get(name)) for name in (key, b"anchor"))
        start = self._anchor() + ours - anchor
        with self._file.open("rb") as file:
            file.seek(max(start, 0))
            if start % ALIGN or file.read(mmap.PAGESIZE) != bytes(value[: mmap.PAGESIZE]):
                raise CacheError("This build of lmdb lays values out in an unknown way. Pass backend='zarr'.")
        return start

    def _anchor(self) -> int:
        with self._file.open("rb") as file:
            return file.read(16 * mmap.PAGESIZE).find(_ANCHOR)

    @contextmanager
    def _environment(self, room: int) -> Iterator[Any]:
        """Wait for this writer's turn, and open the environment with a map that has `room` to spare."""
        lmdb = require_lmdb()
        with (self._folder / WORK / "turn").open("ab") as turn:
            lock(turn.fileno())
            try:
                # A map that is too small is widened to the pages in use.
                options = {"map_size": _SPARE, "lock": False, "mode": 0o777, "subdir": False}
                with lmdb.open(str(self._file), **options) as environment:
                    if room:
                        environment.set_mapsize(_used(environment) + room + -room % _SPARE + 16 * _SPARE)
                    yield environment
            except lmdb.Error as error:
                code = errno.ENOSPC if isinstance(error, lmdb.DiskError) else errno.EIO
                raise OSError(code, str(error)) from None


def _used(environment: Any) -> int:
    return (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]


def _address(view: memoryview) -> int:
    return np.frombuffer(view, np.uint8).ctypes.data


class _Shard:
    def __init__(self, writer: LmdbWriter, number: int) -> None:
        self._writer, self._number = writer, number
        self._written = Written([], [], {})
        self._block = bytearray()
        self._starts: list[int] = []
        self._blocks = 0

    def add(self, record: Record | None) -> None:
        if record is not None:
            self._starts.append(len(self._block))
            self._written.lengths.append(len(record.data))
            self._block += record.data
            if len(self._block) >= _BLOCK_BYTES:
                self._flush()

    def finish(self) -> Written:
        if self._starts:
            self._flush()
        return self._written

    def close(self) -> None:
        self._block.clear()

    def _flush(self) -> None:
        base = self._writer.put(b"records/%08d/%06d" % (self._number, self._blocks), self._block)
        self._written.starts.extend(base + start for start in self._starts)
        self._block, self._starts, self._blocks = bytearray(), [], self._blocks + 1


class LmdbReader:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._files = MappedFiles(folder, manifest, [_DATA])
        self.buffer = self._files.data
        self._size, start = int(self._files.sizes[0]), manifest.layout.get("index", -1)
        if not conforms(start, int) or start + ENTRY_BYTES * manifest.count > self._size:
            raise Damaged("the manifest puts the index outside data.mdb", folder)
        self.index = self.buffer[start : start + ENTRY_BYTES * manifest.count]

    def ends(self, origins: np.ndarray) -> int:
        return self._size

    def fetch(self, origins: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Fetched:
        self._files.check([0])
        return Fetched(self.buffer, starts, {})

    def request(self, origins: np.ndarray, starts: np.ndarray, lengths: np.ndarray, grain: int) -> None:
        self._files.request(starts, lengths, grain)
