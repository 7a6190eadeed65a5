"""Torch's own iterator, for datasets that are not cached."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from ..kernels.runner import Runner
from ..runtime.progress import say
from .epoch_state import EpochState


class TorchIterator:
    """Torch's iterator as a `Producer`."""

    exhausted = False

    def __init__(self, batches: Iterator[Any], stream: AbstractContextManager[None], runner: Runner) -> None:
        self._batches, self._stream, self._runner = batches, stream, runner

    def next(self) -> Any:
        with self._stream:
            return next(self._batches)

    def pause(self) -> None:
        """Stop the threads. Torch's iterator looks after its workers."""
        self._runner.stop()

    close = pause


class IndexTracker:
    """A sampler through which an `EpochState` counts and skips indices. Persistent workers keep it."""

    #: Set only while an iterator is made or reset.
    epoch: EpochState | None = None

    def __iter__(self) -> Iterator[Any]:
        assert self.epoch is not None
        order = iter(self.epoch.samplers.order)
        # A batch sampler may refill one list.
        return self.epoch.remaining(map(_snapshot, order) if self.epoch.samplers.batched else order)


def _snapshot(indices: Any) -> Any:
    return indices if hasattr(indices, "__len__") and type(indices) is not list else list(indices)


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def read_past(batches: Iterator[Any], count: int) -> None:
    say(f"an iterable dataset cannot skip, so its first {count:,} batches are read again and dropped")
    deque(islice(batches, count), maxlen=0)
