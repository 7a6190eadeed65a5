"""Keeps workers' batches out of a small /dev/shm, such as Docker's 64 MB.

Torch sends every tensor through it, and one batch can fill that. A file with no name has no such limit.
"""

import mmap
import os
import shutil
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import torch

SHARED_MEMORY = "/dev/shm"
#: With this many bytes free, torch's way is kept: it spares a collated batch one copy.
ROOMY = 4 << 30


def avoid_small_shared_memory() -> None:
    """Call this in a worker only: it changes how the whole process sends tensors."""
    if not hasattr(os, "memfd_create") or shutil.disk_usage(SHARED_MEMORY).free >= ROOMY:
        return
    ForkingPickler.register(torch.UntypedStorage, _sent)
    # In a worker `default_collate` allocates there too, and a user's collate_fn may call it.
    torch.UntypedStorage._new_shared = torch.UntypedStorage  # type: ignore[method-assign, assignment]


def _sent(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    if not storage.nbytes():
        return torch.UntypedStorage, ()
    with open(os.memfd_create("cachedata-batch"), "wb") as file:
        file.write(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data)
        return _received, (DupFd(file.fileno()),)


def _received(descriptor: Any) -> torch.UntypedStorage:
    fd = descriptor.detach()
    try:
        return torch.frombuffer(mmap.mmap(fd, 0), dtype=torch.uint8).untyped_storage()
    finally:
        os.close(fd)
