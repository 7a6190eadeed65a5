"""The transfer of collated batches to their device, ahead of the training loop."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, Protocol

from .clock import Clock
from .iterator import Producer


class PendingBatch(Protocol):
    """One batch, or several that were joined. Making it starts the work of the host's threads."""

    #: How many batches it holds, and whether `send` has to wait for the host's threads.
    count: int
    gathers: bool

    def send(self) -> None:
        """Start the device's work."""

    def receive(self) -> Any:
        """Return the next of its batches, ready for the caller's use."""


Pack = Callable[[Any], PendingBatch]


class DevicePrefetcher:
    """A producer that keeps at least `depth` batches sent ahead and, if threads gather, as many packed."""

    def __init__(self, producer: Producer, pack: Pack, depth: int, clock: Clock, stage: str) -> None:
        self._producer, self._pack, self._depth = producer, pack, depth
        self._clock, self._stage = clock, stage  # Its own time counts as that stage.
        self._packed: deque[PendingBatch | Exception] = deque()
        self._sent: deque[PendingBatch | Exception] = deque()
        self._current: PendingBatch | None = None
        self._left = 0
        self._ended = False

    @property
    def exhausted(self) -> bool:
        return self._ended and not (self._left or self._sent or self._packed)

    def next(self) -> Any:
        return self._clock.timed(self._stage, self._next)

    def _next(self) -> Any:
        if self._current is None or not self._left:
            self._fill()
            if not self._sent:
                raise StopIteration
            if isinstance(due := self._sent.popleft(), Exception):
                raise due
            self._current, self._left = due, due.count
        self._left -= 1
        return self._current.receive()

    def _fill(self) -> None:
        self._current = None
        while True:
            # The first that has been sent is due now, so it is not ahead.
            sending = not self._sent or _count(self._sent, skip=1) < self._depth
            if self._may_pack() and self._needs_packed(sending):
                self._pack_next()
            elif sending and self._packed:
                self._send_next()
            else:
                return

    def _needs_packed(self, sending: bool) -> bool:
        if not self._packed:
            return sending
        # Sending a batch waits for its gathering. Those behind it are gathered meanwhile.
        gathers = getattr(self._packed[0], "gathers", False)
        return gathers and _count(self._packed, skip=int(sending)) < self._depth

    def _may_pack(self) -> bool:
        # A producer that has failed must be paused before it goes on, which happens when its error is raised.
        waiting = self._packed or self._sent
        return not (self._ended or (waiting and isinstance(waiting[-1], Exception)))

    def _pack_next(self) -> None:
        try:
            self._packed.append(self._pack(self._clock.timed(self._clock.default_stage, self._producer.next)))
            self._ended = self._producer.exhausted
        except StopIteration:
            self._ended = True
        except Exception as error:  # It waits its turn, as with PyTorch's DataLoader.
            self._packed.append(error)

    def _send_next(self) -> None:
        pending = self._packed.popleft()
        try:
            if not isinstance(pending, Exception):
                pending.send()
        except Exception as error:
            pending = error
        self._sent.append(pending)

    def pause(self) -> None:
        self._producer.pause()

    def close(self) -> None:
        self._producer.close()
        self._packed.clear()
        self._sent.clear()
        self._current = None


def _count(queue: Iterable[PendingBatch | Exception], skip: int) -> int:
    """Return the number of batches in all but the first `skip` entries."""
    return sum(getattr(pending, "count", 1) for pending in islice(queue, skip, None))
