"""When to check a dataset in full under loaders other than ours, which do not say that an epoch starts."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any
from weakref import WeakSet

import numpy as np

from ..runtime.platform import forks

#: The share of the time for checks that nothing calls for. All datasets of a process divide it.
_SHARE = 0.01
#: Outside a loader, checks may take this many seconds beyond their share: all of them where an epoch seems
#: to start, and the first few for any read.
_CREDIT, _CREDIT_FOR_ANY = 1.0, 0.05
#: Between our loader's epochs, `len()` checks in this many times less than that share.
_LENGTH_WAITS = 4
_DEEPEST = 16

schedules: "WeakSet[CheckSchedule]" = WeakSet()


class CheckSchedule:
    """What one process has read of a dataset, and what it has spent on checks."""

    def __init__(self) -> None:
        self._start_anew()
        schedules.add(self)

    def _start_anew(self) -> None:
        self._lock = threading.RLock()
        self._fetchers: WeakSet[Any] = WeakSet()
        #: Outside a loader: which samples were read since an epoch last seemed to start, and how many.
        self._read, self._count = bytearray(), 0
        self._credit = _CREDIT
        #: Whether the latest read came from one of torch's loaders.
        self.is_in_loader = False
        #: Whether it came from our own loader, which has the dataset checked when each epoch starts.
        self.is_in_our_loader = False
        #: When the latest check ended, and how long it took. None if one is owed.
        self._latest: tuple[float, float] | None = None

    def is_due(self, indices: Sequence[Any] | None, length: int) -> bool:
        """Return whether to check before these samples are read or, with None, the length is given."""
        if indices is None and self.is_in_our_loader and self._latest is not None:
            return self._earned_since(self._latest[0]) > _LENGTH_WAITS * self._latest[1]
        self.is_in_our_loader, fetcher = False, _fetcher()
        self.is_in_loader = fetcher is not None
        if fetcher is not None and fetcher not in self._fetchers:
            self._fetchers.add(fetcher)
            self._latest = None
        starts = fetcher is None and (indices is None or self._repeats(indices, length))
        if (latest := self._latest) is None:
            return True
        earned = self._earned_since(latest[0])
        if fetcher is not None or not starts:
            return earned > latest[1] or (fetcher is None and self._credit > _CREDIT - _CREDIT_FOR_ANY)
        return self._credit + earned > 0

    def _repeats(self, indices: Sequence[Any], length: int) -> bool:
        """Note the samples, and return whether one is the first or has been read before."""
        places = [i % length for i in indices if isinstance(i, int | np.integer)] if length else []
        repeats = len(self._read) != length or any(self._read[place] or not place for place in places)
        if repeats and 2 * self._count >= length:  # That was an epoch, and the check is worth any price.
            self._latest = None
        if repeats and (self._count > 1 or len(self._read) != length):
            self._read, self._count = bytearray(length), 0
        for place in places:
            self._count += not self._read[place]
            self._read[place] = True
        return repeats

    def _earned_since(self, moment: float) -> float:
        return (time.perf_counter() - moment) * _SHARE / len(schedules)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Let one thread at a time check, and count what that takes. A check that fails is still owed."""
        with self._lock:
            latest, self._latest, start = self._latest, None, time.perf_counter()
            if latest is not None:
                self._credit = min(self._credit + self._earned_since(latest[0]), _CREDIT)
            yield
            end = time.perf_counter()
            self._latest = end, end - start
            self._credit = max(self._credit - (end - start), -(end - start))

    def owe_check(self) -> None:
        self._latest = None

    def forget_cost(self) -> None:
        """Take the latest check for a free one, since its time went into a rebuild."""
        self._latest, self._credit = (time.perf_counter(), 0), _CREDIT

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckSchedule, ()


def _fetcher() -> Any:
    """Return the part of torch's loader that is asking, if any. Each epoch has a new one in each worker."""
    frame = fetching_frame(sys._getframe(3))
    return frame and frame.f_locals.get("self")


def fetching_frame(frame: FrameType | None) -> FrameType | None:
    """Return the frame in which torch's loader reads a batch, if that is this one or a near caller."""
    for _ in range(_DEEPEST):
        if frame is None:
            break
        if frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__", "").startswith("torch."):
            return frame
        frame = frame.f_back
    return None


def _after_fork() -> None:
    for schedule in schedules:
        schedule._start_anew()


forks.register_at_fork(after_in_child=_after_fork)
