"""Transport of workers' batches, which then hold no descriptor and need no room in a small /dev/shm.

Torch sends every tensor through that folder, and one batch can fill Docker's 64 MB. A file with no name has
no such limit.
"""

import io
import os
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import get_sharing_strategy, reductions

from ..batching.partial import ComputedRecords
from ..records.layout import Record, Schema
from ..runtime.platform.descriptors import sendable
from ..runtime.platform.files import HAS_MEMORY_FILES, anonymous_file, free_shared_memory
from ..runtime.platform.memory import map_writable

#: With this many bytes free, torch's shared memory is used: it spares a collated batch one copy.
ROOMY = 4 << 30
#: Up to this many bytes go through the pipe. A process can have only so many maps.
_SMALL = 4096


def set_up_transport() -> None:
    """Decide how tensors are sent. Call this in a worker only: it changes the whole process."""
    if get_sharing_strategy() == "file_system":  # The program's choice, which takes no descriptors.
        return
    roomy = not HAS_MEMORY_FILES or free_shared_memory() >= ROOMY
    ForkingPickler.register(torch.UntypedStorage, partial(_reduce_storage, roomy))
    if not roomy:  # In a worker `default_collate` allocates there too, and a user's collate_fn may call it.
        torch.UntypedStorage._new_shared = torch.UntypedStorage  # type: ignore[method-assign, assignment]


def _reduce_storage(roomy: bool, storage: torch.UntypedStorage) -> tuple[Any, ...]:
    if not storage.nbytes():
        return torch.UntypedStorage, ()
    if roomy and storage.nbytes() > _SMALL:
        rebuild, arguments = reductions.reduce_storage(storage)
        is_descriptor = rebuild is reductions.rebuild_storage_fd
        return (_rebuild_storage, (arguments[1],)) if is_descriptor else (rebuild, arguments)
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data
    if len(data) <= _SMALL:
        return _copied_storage, (bytes(data),)
    with io.BufferedWriter(anonymous_file("cachedata-batch")) as file:
        file.write(data)
        return _rebuild_storage, (sendable(file.fileno()),)


def _copied_storage(data: bytes) -> torch.UntypedStorage:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone().untyped_storage()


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
            return _rebuild_records, (sendable(file.fileno()), outline, made.violation)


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
        return torch.frombuffer(map_writable(fd), dtype=torch.uint8).untyped_storage()
    finally:
        os.close(fd)
