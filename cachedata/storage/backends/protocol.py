"""What a back end on disk provides. Samples are written in shards: fixed runs, each on its own.

The *index* is int64 [sample of the source, 4]: a record's start, its length, its schema and its CRC-32.
What a start means is up to the back end. A skipped sample has the schema -1.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...records.extents import ExternalPayload
from ...records.layout import Record
from ..files import Listing

START, LENGTH, SCHEMA, CHECKSUM = range(4)
ENTRY_BYTES = 32


class Written(NamedTuple):
    """A finished shard. The lists have an entry for each record."""

    starts: list[int]
    lengths: list[int]
    files: Listing


class ShardWriter(Protocol):
    def add(self, record: Record | None) -> None:
        """Add the next sample's record, or None if it is skipped."""

    def finish(self) -> Written:
        """Return once the shard is on the disk."""

    def close(self) -> None: ...


class Writer(Protocol):
    """A writer, made from the folder and the job. Any process may write any shard, in any order, or twice."""

    def create(self) -> None: ...

    def is_intact(self) -> bool:
        """Return whether what an interrupted build left can be added to."""

    def shard(self, number: int) -> ShardWriter: ...

    def seal(self, index: np.ndarray) -> tuple[dict[str, Any], Listing]:
        """Write what belongs to no shard. Return the manifest's `layout`, and the files."""


class Fetched(NamedTuple):
    data: np.ndarray
    starts: np.ndarray
    apart: Mapping[int, ExternalPayload]
    #: If set, `data` has a range of rows only once this has been called for them. Any thread may.
    fill: Callable[[int, int], None] | None = None

    def part(self, rows: np.ndarray) -> "Fetched":
        apart = {word: each._replace(addresses=each.addresses[rows]) for word, each in self.apart.items()}
        return Fetched(self.data, self.starts[rows], apart)


class CorruptPiece(Exception):
    """A compressed piece cannot be read. `row` is that of a sample in it, among those being fetched."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class Reader(Protocol):
    """A reader, made from the folder and the manifest. That raises Damaged if they do not fit together."""

    @property
    def index(self) -> np.ndarray:
        """The bytes of the index, not yet checked."""

    @property
    def buffer(self) -> np.ndarray | None: ...

    def ends(self, origins: np.ndarray) -> np.ndarray | int:
        """Return the furthest that the records of these samples of the source may reach."""

    def fetch(self, origins: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Fetched:
        """Return where the records are. Raises Damaged if a file is no longer whole; `fill`, CorruptPiece."""

    def request(self, origins: np.ndarray, starts: np.ndarray, lengths: np.ndarray, grain: int) -> None:
        """Start to read what `fetch` would lead to, in whole blocks of `grain` bytes, without waiting."""
