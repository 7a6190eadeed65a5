"""The iterator over one epoch."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..kernels.runner import Runner


class Producer(Protocol):
    @property
    def exhausted(self) -> bool:
        """Whether the batch just made is known to be the last."""

    def next(self) -> Any: ...

    def pause(self) -> None:
        """Ends all threads and processes, but can go on."""

    def close(self) -> None: ...


class Epoch:
    """Starts at the first `next()`, and cleans up at the last batch, at an error, or when dropped.

    Frameworks call `iter()` before `set_epoch`, and never ask for the batch after the last.
    As under the stock loader, a caller who catches an error can go on to the next batch.
    """

    def __init__(self, start: Callable[[], Producer], length: Callable[[], int]) -> None:
        self._start: Any = start
        self._length = length
        self._producer: Producer | None = None
        self._pid = os.getpid()

    def __iter__(self) -> "Epoch":
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        if self._start is not None:
            self._producer = self._start()
            self._start = None
        if self._producer is None:
            raise StopIteration
        try:
            batch = self._producer.next()
        except StopIteration:
            self.close()
            raise
        except BaseException:
            # The traceback keeps this iterator alive, in a notebook for ever.
            self._producer.pause()
            raise
        if self._producer.exhausted:
            self.close()
        return batch

    def close(self) -> None:
        producer, self._producer, self._start = self._producer, None, None
        if producer is not None and os.getpid() == self._pid:
            producer.close()

    __del__ = close


class Stock:
    """Torch's own iterator as a producer, for datasets that are not cached."""

    exhausted = False

    def __init__(self, batches: Iterator[Any], stream: AbstractContextManager[None], runner: Runner) -> None:
        self._batches, self._stream, self._runner = batches, stream, runner

    def next(self) -> Any:
        with self._stream:
            return next(self._batches)

    def pause(self) -> None:
        """Torch's iterator looks after its workers."""
        self._runner.stop()

    close = pause
