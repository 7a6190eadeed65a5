"""The iterator over one epoch."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ..runtime.processes import WorkersLost
from .epoch_state import EpochState
from .state import LoaderState


class Producer(Protocol):
    """A source of one epoch's batches."""

    @property
    def exhausted(self) -> bool:
        """Whether the batch just made is known to be the last."""

    def next(self) -> Any: ...

    def pause(self) -> None:
        """End all threads and processes. `next` starts them again."""

    def close(self) -> None: ...


class DataLoaderIter(Iterator[Any]):
    """An iterator that starts at its first `next()`. It cleans up at the last batch, an error, or `del`.

    Frameworks call `iter()` before `set_epoch`, and never ask for the batch after the last.
    As with PyTorch's DataLoader, a caller who catches an error can go on to the next batch.

    Ctrl-C can leave a producer in any state. So if it is `repeatable`, `start` makes another for the rest.
    """

    def __init__(
        self,
        start: Callable[[], Producer],
        length: Callable[[], int],
        state: LoaderState,
        epoch: EpochState,
        repeatable: bool,
    ) -> None:
        self._start: Callable[[], Producer] | None = start
        self._length, self._loader_state, self._epoch, self._repeatable = length, state, epoch, repeatable
        self._producer: Producer | None = None
        #: Whether the batch that is due has failed. It is passed over only if the caller goes on.
        self._failed = False
        #: Whether Ctrl-C ended the last call, and how many batches had been delivered when it last came.
        self._interrupted, self._interrupted_at = False, -1
        self._pid = os.getpid()

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        try:
            return self._next()
        except BaseException as error:
            if not isinstance(error, Exception):
                self._interrupted = self._repeatable
                self._epoch.release_generators()
            # The traceback keeps this iterator alive, in a notebook for ever.
            if self._producer is not None:
                self._producer.pause()
            self._epoch.clock.stop()
            raise

    def _next(self) -> Any:
        epoch, clock = self._epoch, self._epoch.clock
        if self._start is None:
            raise StopIteration
        if self._interrupted:
            self._recover()
        if self._producer is None:
            self._producer = self._start()
        else:
            clock.wait()
        self._loader_state.make_current(epoch)
        if self._failed:
            self._failed = False
            epoch.advance()
        try:
            batch = self._producer.next()
        except StopIteration:
            epoch.finish()
            self.close()
            raise
        except Exception as error:
            self._failed = not isinstance(error.__cause__, WorkersLost)
            raise
        samples = epoch.deliver(batch)
        if self._producer.exhausted:
            epoch.finish()
            self._end()
        clock.deliver(samples, epoch.complete)
        return batch

    def _recover(self) -> None:
        # A batch that is interrupted twice may never end.
        if self._failed or self._interrupted_at == self._epoch.clock.batches:
            self._epoch.advance()
        self._failed, self._interrupted_at = False, self._epoch.clock.batches
        if self._producer is not None:
            self._producer.close()
        self._producer = None
        self._epoch.recover()
        self._interrupted = False

    def close(self) -> None:
        self._epoch.clock.stop()
        self._loader_state.close(self._epoch)
        self._end()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then threads and workers have ended, and modules may be empty.
            self.close()

    def _end(self) -> None:
        producer, self._start, self._producer = self._producer, None, None
        if producer is not None and os.getpid() == self._pid:
            producer.close()
