"""Reads a whole cache, and compares it with its checksums."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ..errors import Damaged
from .disk import DiskStore
from .files import checksum_of
from .manifest import Manifest, unreadable
from .stored_schemas import StoredSchemas

_BYTES_AT_ONCE = 32 << 20


def damaged_files(folder: Path, manifest: Manifest) -> list[str]:
    """Return the damaged files among those that hold no records."""
    try:
        checked = ((name, checksum) for name, (_, checksum) in manifest.files.items() if checksum is not None)
        return [name for name, checksum in checked if checksum_of(folder / name) != checksum]
    except OSError as error:
        raise unreadable(folder, error) from error


def damaged_samples(folder: Path, manifest: Manifest, advance: Callable[[int], object]) -> list[int]:
    """Return the damaged samples' indices in the cache. Raises Damaged if it cannot be opened."""
    store = DiskStore(folder, manifest, StoredSchemas(folder, manifest))
    step = int(np.clip(_BYTES_AT_ONCE * manifest.length // max(manifest.nbytes, 1), 1, 4096))
    damaged: list[int] = []
    for first in range(0, manifest.length, step):
        positions = np.arange(first, min(first + step, manifest.length))
        schema_ids = store.schema_ids(positions)
        for schema_id in np.unique(schema_ids).tolist():
            damaged += _damaged(store, positions[schema_ids == schema_id])
        advance(len(positions))
    return sorted(damaged)


def _damaged(store: DiskStore, positions: np.ndarray) -> Iterator[int]:
    try:
        store.rows(positions)
    except Damaged:
        if len(positions) == 1:
            yield int(positions[0])
        else:
            for half in np.array_split(positions, 2):
                yield from _damaged(store, half)
