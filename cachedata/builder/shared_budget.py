"""Divides `max_bytes` among the workers of a build in memory, so that exactly the first samples get it."""

import mmap
import time
from collections.abc import Callable

import numpy as np

from ..records.layout import ALIGN
from ..storage.memory import INDEX_BYTES

_PAUSE = 0.001


class SharedBudget:
    """The bytes that are left, shared with forked processes. Spans take their turns in order."""

    def __init__(self, max_bytes: int, check: Callable[[], None]) -> None:
        """`check` raises if the build has been given up."""
        self._check = check
        self._state = np.frombuffer(mmap.mmap(-1, 3 * 8), np.int64)
        # The store ends in a spare word, and is a whole number of words.
        room = min(max_bytes, 1 << 62) // ALIGN * ALIGN - ALIGN
        self._state[:] = 0, room, -1

    @property
    def end(self) -> int | None:
        """The first sample that did not fit, once there is one."""
        return None if self._state[2] < 0 else int(self._state[2])

    def take(self, span: range, sizes: list[int | None]) -> int:
        """Wait for the span's turn, and return how many of its samples fit. A skipped one has no size."""
        state = self._state
        while state[0] != span.start and self.end is None:
            self._check()
            time.sleep(_PAUSE)
        if self.end is not None:
            return 0
        totals = np.cumsum([0 if size is None else size + INDEX_BYTES for size in sizes])
        fitting = int(np.searchsorted(totals, state[1], "right"))
        if fitting < len(span):
            state[2] = span.start + fitting
        else:
            state[1] -= totals[-1]
            state[0] = span.stop
        return fitting
