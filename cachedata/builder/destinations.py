"""Where an executor's worker puts a shard, so that a late or repeated task does no harm."""

import zlib
from collections.abc import Iterable
from pathlib import Path

from ..errors import CacheError
from ..storage import files
from ..storage.backends.zarr_writer import OutputFile
from ..storage.remote import is_marked
from ..storage.urls import Url
from .shards import read_note


class ShardDestination:
    """A place for shards. A worker calls the first four methods, and the driver the others."""

    def check(self) -> None:
        """Raise CacheError unless this very build can be seen there."""
        raise NotImplementedError

    def new_file(self, name: str, checked: bool) -> OutputFile:
        raise NotImplementedError

    def receipt(self) -> dict[str, str]:
        """Return the temporary name of each file that was committed since the last call, if it has one."""
        return {}

    def withdraw(self, names: Iterable[str]) -> None:
        """Remove the files that were just written, if the build was given up meanwhile."""

    def accept(self, receipt: dict[str, str]) -> None:
        """Give a shard's files their final names. It is called once for each shard."""

    def clear(self, names: Iterable[str]) -> None:
        """Remove what lies under the final names of a shard that has not been accepted."""


class FolderDestination(ShardDestination):
    """A shared folder. Files keep temporary names until the driver, which has the lock, accepts them."""

    def __init__(self, folder: Path, job_id: str) -> None:
        self._folder, self._job_id = folder, job_id
        self._files: list[files.HeldFile] = []

    def check(self) -> None:
        job = read_note(self._folder, files.JOB)
        if job is None or job["id"] != self._job_id:
            raise CacheError(
                f"A worker does not see the build in {self._folder}. Pass a path that all machines have "
                "mounted in the same place, or a URL."
            )

    def new_file(self, name: str, checked: bool) -> OutputFile:
        self._files.append(files.HeldFile(self._folder, name, checked))
        return self._files[-1]

    def receipt(self) -> dict[str, str]:
        written, self._files = self._files, []
        return {file.name: file.held for file in written if file.held}

    def accept(self, receipt: dict[str, str]) -> None:
        for name, held in receipt.items():
            files.put_in_place(self._folder, self._folder / files.WORK / held, name)


class UrlDestination(ShardDestination):
    """A folder at a URL. It belongs to one attempt of one builder, and no object in it is overwritten."""

    def __init__(self, folder: Url) -> None:
        self._folder = folder

    def check(self) -> None:
        if not is_marked(self._folder):
            raise CacheError(
                f"A worker does not see the build in {self._folder}. Give all workers the same endpoint and "
                "credentials as this process."
            )

    def new_file(self, name: str, checked: bool) -> OutputFile:
        return _Upload(self._folder, name)

    def withdraw(self, names: Iterable[str]) -> None:
        if not is_marked(self._folder):  # Without the marker, `prune` could not tell that they are ours.
            self.clear(names)

    def clear(self, names: Iterable[str]) -> None:
        for name in names:
            (self._folder / name).delete()


class _Upload:
    """A file that waits in memory, so a worker needs no disk. It always has a checksum, for fetching."""

    def __init__(self, folder: Url, name: str) -> None:
        self.name, self.size, self._url = name, 0, folder / name
        self.checksum: int | None = 0
        self._data = bytearray()

    def write(self, data: bytes | memoryview) -> None:
        self._data += data
        self.size = len(self._data)

    def commit(self) -> None:
        data, self._data = bytes(self._data), bytearray()
        self.checksum = zlib.crc32(data)
        self._url.create(data)

    def close(self) -> None:
        self._data = bytearray()
