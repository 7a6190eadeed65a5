"""Maps many files side by side, so that the kernels see one flat buffer."""

import errno
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ...errors import CacheError, Damaged
from ...runtime.platform import memory
from ..manifest import Manifest, unreadable


class MappedFiles:
    """A buffer, `data`, that holds file `n` from `bases[n]`. It stays valid while any view of it lives.

    The pages are read-only, so they count against no memory limit. The array does not say so, because torch
    warns about read-only arrays and numba compiles them separately. Writing to it ends the process.
    """

    def __init__(self, folder: Path, manifest: Manifest, names: list[str]) -> None:
        if missing := [name for name in names if name not in manifest.files]:
            raise Damaged(f"the manifest does not list {missing[0]}", folder)
        self._folder, self._names = folder, names
        self._paths = [os.fspath(folder / name) for name in names]
        self.sizes = np.array([manifest.files[name][0] for name in names], np.int64)
        spans = self.sizes + -self.sizes % mmap.ALLOCATIONGRANULARITY
        self.bases = spans.cumsum() - spans
        self._inodes: list[int] = []
        self._asked: np.ndarray | None = None
        total = int(spans.sum()) + mmap.PAGESIZE
        try:
            self.data = np.frombuffer(memory.map_files(total, self._opened), np.uint8)
        except FileNotFoundError as error:
            raise Damaged(f"{error.filename} is missing", folder) from None
        except OSError as error:
            raise unreadable(folder, error) from error

    def check(self, numbers: Iterable[int]) -> None:
        """Raise CacheError if a file was cut short or lost since it was mapped: reading it gives SIGBUS."""
        for number in numbers:
            try:
                status = os.stat(self._paths[number])
            except OSError as error:
                if error.errno != errno.ESTALE:  # A removed file stays whole for those who have mapped it.
                    continue
                raise CacheError(
                    f"The cache {self._folder} was removed or rebuilt by another machine while in use. "
                    "Wrap or open it again."
                ) from error
            if status.st_size < self.sizes[number] and status.st_ino == self._inodes[number]:
                raise self._cut_short(number)

    def request(self, starts: np.ndarray, lengths: np.ndarray, grain: int) -> None:
        """Start to read these parts of `data`, widened to multiples of `grain`, without waiting.

        Blocks of more than a page are taken to stay in memory, so each is asked for only once.
        """
        if grain > mmap.PAGESIZE:
            if self._asked is None:
                self._asked = np.zeros(len(self.data) // grain + 1, bool)
            ends = np.stack([starts, starts + np.maximum(lengths - 1, 0)]) // grain
            if not (new := ~self._asked[ends].all(axis=0) | (lengths > grain)).any():
                return
            self._asked[ends], starts, lengths = True, starts[new], lengths[new]
        order = starts.argsort()
        low, high = starts[order], (starts + lengths)[order]
        low, high = low - low % grain, np.minimum(high + -high % grain, len(self.data))
        apart = low[1:] > high[:-1]
        low, high = low[np.r_[True, apart]], high[np.r_[apart, True]]
        address = self.data.ctypes.data
        for first, end in zip((low + address).tolist(), (high + address).tolist(), strict=True):
            memory.read_ahead(first, end)

    def _opened(self) -> Iterator[tuple[int, int, int]]:
        self._inodes = []
        for number, (size, base) in enumerate(zip(self.sizes.tolist(), self.bases.tolist(), strict=True)):
            with open(self._paths[number], "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if status.st_size < size:
                    raise self._cut_short(number)
                self._inodes.append(status.st_ino)
                if size:
                    yield file.fileno(), size, base

    def _cut_short(self, number: int) -> Damaged:
        return Damaged(f"{self._names[number]} has been cut short", self._folder)
