"""Transport of workers' batches that avoids a small /dev/shm, such as Docker's 64 MB.

Torch sends every tensor through it, and one batch can fill that. A file with no name has no such limit.
"""

import io
import mmap
import os
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch

from ..batching.partial import ComputedRecords
from ..records.layout import Record, Schema
from ..runtime.platform.files import HAS_MEMORY_FILES, anonymous_file, free_shared_memory

#: With this many bytes free, torch's way is kept: it spares a collated batch one copy.
ROOMY = 4 << 30


def avoid_small_shared_memory() -> None:
    """Send tensors through files with no name. Call this in a worker only: it changes the whole process."""
    if not HAS_MEMORY_FILES or free_shared_memory() >= ROOMY:
        return
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    # In a worker `default_collate` allocates there too, and a user's collate_fn may call it.
    torch.UntypedStorage._new_shared = torch.UntypedStorage  # type: ignore[method-assign, assignment]


def _reduce_storage(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    if not storage.nbytes():
        return torch.UntypedStorage, ()
    with io.BufferedWriter(anonymous_file("cachedata-batch")) as file:
        file.write(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data)
        return _rebuild_storage, (DupFd(file.fileno()),)


class SharedRecords:
    """A wrapper that is unpickled as its `ComputedRecords`, whose bytes cross no pipe."""

    def __init__(self, made: ComputedRecords | None) -> None:
        self._made = made

    def __reduce__(self) -> tuple[Any, ...]:
        made = self._made
        if made is None or not HAS_MEMORY_FILES or not any(r and r.data for r in made.records.values()):
            return _same, (made,)
        schemas: dict[Schema, Schema] = {}  # Equal schemas are pickled once if they are one object.
        outline = {
            position: record and (schemas.setdefault(record.schema, record.schema), len(record.data))
            for position, record in made.records.items()
        }
        with io.BufferedWriter(anonymous_file("cachedata-records")) as file:
            file.writelines(record.data for record in made.records.values() if record)
            return _rebuild_records, (DupFd(file.fileno()), outline, made.violation)


def _same(made: ComputedRecords | None) -> ComputedRecords | None:
    return made


def _rebuild_records(
    descriptor: Any, outline: dict[int, tuple[Schema, int] | None], violation: str | None
) -> ComputedRecords:
    data: Any = (
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(_rebuild_storage(descriptor)).numpy().data
    )
    records: dict[int, Record | None] = dict.fromkeys(outline)
    for position, entry in outline.items():
        if entry:
            schema, length = entry
            records[position], data = Record(schema, data[:length]), data[length:]
    return ComputedRecords(records, violation)


def _rebuild_storage(descriptor: Any) -> torch.UntypedStorage:
    fd = descriptor.detach()
    try:
        return torch.frombuffer(mmap.mmap(fd, 0), dtype=torch.uint8).untyped_storage()
    finally:
        os.close(fd)
