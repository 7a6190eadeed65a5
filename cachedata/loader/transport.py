"""Transport of workers' batches, which then hold no descriptor and need no room in a small /dev/shm.

Torch sends every tensor through that folder, and one batch can fill Docker's 64 MB. A file with no name has
no such limit.
"""

import io
from functools import partial
from typing import Any

import torch
from torch.multiprocessing import get_sharing_strategy

from ..batching.partial import ComputedRecords
from ..records.layout import Record, Schema
from ..runtime.platform.descriptors import sendable
from ..runtime.platform.files import HAS_MEMORY_FILES, anonymous_file
from ..runtime.processes import Pickled
from .shared_buffers import Receiver, Sender, mapped

#: Up to this many bytes go through the pipe. A process can have only so many maps.
_SMALL = 4096


def set_up_transport(receiver: Receiver) -> None:
    """Decide how tensors are sent. Call this in a worker only: it changes the whole process."""
    # That strategy is the program's choice, and takes no descriptors.
    if HAS_MEMORY_FILES and get_sharing_strategy() != "file_system":
        sender = Sender(receiver)
        Pickled.reducers[torch.UntypedStorage] = partial(_reduce_storage, sender)
        # In a worker `default_collate` allocates with this, and a user's collate_fn may call it.
        torch.UntypedStorage._new_shared = staticmethod(partial(_new_storage, sender))  # type: ignore[method-assign, assignment]


def _new_storage(sender: Sender, size: int, *, device: Any = "cpu") -> torch.UntypedStorage:
    is_shared = size > _SMALL and torch.device(device).type == "cpu"
    return sender.allocate(size) if is_shared else torch.UntypedStorage(size, device=device)


def _reduce_storage(sender: Sender, storage: torch.UntypedStorage) -> tuple[Any, ...]:
    if not storage.nbytes():
        return torch.UntypedStorage, ()
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return (_copied_storage, (data.tobytes(),)) if len(data) <= _SMALL else sender.reduce(data)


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
    data: Any = mapped(descriptor).data
    records: dict[int, Record | None] = dict.fromkeys(outline)
    for position, entry in outline.items():
        if entry:
            schema, length = entry
            records[position], data = Record(schema, data[:length]), data[length:]
    return ComputedRecords(records, violation)
