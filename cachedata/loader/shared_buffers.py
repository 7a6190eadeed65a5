"""Shared memory that a worker fills again once the loader's caller has dropped the batch that was in it.

Mapping, faulting in and freeing fresh memory for each batch costs more than most code takes to make one.
"""

import io
import itertools
import os
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

from ..runtime.platform import forks
from ..runtime.platform.descriptors import sendable
from ..runtime.platform.files import anonymous_file, set_size
from ..runtime.platform.memory import map_writable

#: A buffer's first byte is 1 from when it is sent until the receiver has no more use for it.
_HEADER = 64
#: A worker forgets its other buffers, which are then freed with their batches.
_MOST_BUFFERS, _MOST_IDLE = 24, 4

_numbers = itertools.count()
_receivers: weakref.WeakValueDictionary[int, "Receiver"] = weakref.WeakValueDictionary()
_forks = 0


class Receiver:
    """The loader's maps of its workers' buffers. A worker's copy has only the `number`."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        #: By worker process, and then by the buffer's number.
        self.maps: dict[int, dict[int, np.ndarray]] = {}
        _receivers[self.number] = self

    def __getstate__(self) -> dict[str, Any]:
        return {"number": self.number}


class _Buffer:
    def __init__(self, size: int) -> None:
        self.number, self.size = next(_numbers), size
        #: Open until the receiver has been sent a descriptor.
        self.file: io.FileIO = anonymous_file("cachedata-batch")
        weakref.finalize(self, self.file.close)
        set_size(self.file.fileno(), _HEADER + size)
        self.memory = np.frombuffer(map_writable(self.file.fileno()), np.uint8)
        #: What a storage in this process holds.
        self.lease: Any = lambda: None

    @property
    def is_idle(self) -> bool:
        return not self.memory[0] and self.lease() is None


class Sender:
    """A worker's buffers."""

    def __init__(self, receiver: Receiver) -> None:
        self._receiver, self._buffers = receiver.number, deque[_Buffer](maxlen=_MOST_BUFFERS)

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        """Return a storage that can be sent without a copy."""
        buffer = self._take(nbytes)
        buffer.lease = weakref.ref(lease := buffer.memory[_HEADER : _HEADER + nbytes])
        return torch.from_numpy(lease).untyped_storage()

    def reduce(self, data: np.ndarray) -> tuple[Any, ...]:
        """Return what is unpickled, once, as a storage with these bytes."""
        start = data.ctypes.data - _HEADER
        buffer = next((b for b in self._buffers if b.memory.ctypes.data == start and not b.memory[0]), None)
        if buffer is None:
            buffer = self._take(len(data))
            buffer.memory[_HEADER : _HEADER + len(data)] = data
        buffer.memory[0] = 1
        descriptor = None if buffer.file.closed else sendable(buffer.file.fileno())
        buffer.file.close()
        in_use = {each.number for each in self._buffers}
        return _received, (self._receiver, os.getpid(), in_use, buffer.number, descriptor, len(data))

    def _take(self, nbytes: int) -> _Buffer:
        size = 1 << nbytes.bit_length()  # Pages that are never touched cost nothing.
        idle = [buffer for buffer in self._buffers if buffer.size == size and buffer.is_idle]
        buffer = idle.pop() if idle else _Buffer(size)
        spare = {buffer, *idle[:-_MOST_IDLE]}
        self._buffers = deque([*(b for b in self._buffers if b not in spare), buffer], _MOST_BUFFERS)
        return buffer


def _received(
    receiver: int, worker: int, in_use: set[int], number: int, descriptor: Any, nbytes: int
) -> torch.UntypedStorage:
    maps = _receivers[receiver].maps
    known = maps[worker] = {n: memory for n, memory in maps.get(worker, {}).items() if n in in_use}
    if descriptor is not None:
        known[number] = mapped(descriptor)
    lease = known[number][_HEADER : _HEADER + nbytes]  # The storage is its only owner.
    weakref.finalize(lease, _release, known[number], _forks).atexit = False
    return torch.from_numpy(lease).untyped_storage()


def mapped(descriptor: Any) -> np.ndarray:
    """Map the file that another process has made `sendable`."""
    with io.FileIO(descriptor.detach(), "r+") as file:
        return np.frombuffer(map_writable(file.fileno()), np.uint8)


def _release(memory: np.ndarray, forks_before: int) -> None:
    if forks_before == _forks:  # Else another process may have the batch too.
        memory[0] = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


forks.register_at_fork(before=_count_fork)
