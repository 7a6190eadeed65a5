"""Recycles batch memory. Page faults on a fresh buffer cost several times as much as filling it."""

import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

_CACHE_LINE = 64
_MOST_IDLE = 8


class BufferPool:
    """A pool that takes a buffer back only when the last view of it has died, so that batches can be kept.

    It takes no lock: buffers return from finalizers, which may run on any thread at any moment.
    """

    def __init__(self) -> None:
        self._idle: deque[np.ndarray] = deque(maxlen=_MOST_IDLE)

    def take(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Return a flat tensor with arbitrary contents."""
        nbytes = count * dtype.itemsize
        if nbytes == 0:
            return torch.empty(0, dtype=dtype, device="cpu")
        buffer = self._reuse(nbytes)
        # The tensor's storage is the only owner of this slice.
        lease = buffer[:nbytes]
        weakref.finalize(lease, self._idle.append, buffer).atexit = False
        return torch.from_numpy(lease).view(dtype)

    def _reuse(self, nbytes: int) -> np.ndarray:
        for _ in range(len(self._idle)):
            try:
                buffer = self._idle.pop()
            except IndexError:
                break
            if nbytes <= len(buffer) <= 2 * nbytes:
                return buffer
            if not nbytes // 2 < len(buffer) < nbytes:  # Otherwise the one made below replaces it.
                self._idle.appendleft(buffer)
        raw = np.empty(nbytes + _CACHE_LINE, np.uint8)
        return raw[-raw.ctypes.data % _CACHE_LINE :][:nbytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()
