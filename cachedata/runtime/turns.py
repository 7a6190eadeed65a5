"""Threads' turns at the global generators, of which a process has only one set.

Code that seeds them has them alone. Code that only draws from them shares them with other such code. Turns
come in the order in which they were asked for, and nest. There is no lock for a fork or Ctrl-C to leave held.
"""

import time
import warnings
from threading import get_ident

from ..errors import CacheWarning
from .platform import forks

#: A thread that gets no further in so many seconds may be waiting for the one that waits for it.
_PATIENCE = 10.0
_SHORTEST_SLEEP, _LONGEST_SLEEP = 2e-5, 5e-3

#: For each thread that has a turn or waits for one, in order: whether each of its nested turns is exclusive.
_queue: dict[int, list[bool]] = {}
_progress = 0
#: The threads that nobody waits for any more.
_ignored: set[int] = set()


class Turn:
    def __init__(self, exclusive: bool) -> None:
        self._exclusive = exclusive

    def __enter__(self) -> None:
        held = _queue.get(thread := get_ident())
        if held and (not self._exclusive or any(held)):
            held.append(self._exclusive)
            return
        # It gives up its shared turns meanwhile, or two threads could each wait for the other's.
        _queue[thread] = [*_queue.pop(thread, ()), self._exclusive]
        if len(_queue) > 1:
            try:
                _wait(thread, self._exclusive)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        if held := _queue.get(thread := get_ident()):
            held.pop()
        if not held:
            _queue.pop(thread, None)


EXCLUSIVE, SHARED = Turn(exclusive=True), Turn(exclusive=False)


def note_progress() -> None:
    """Show those who wait that a long turn is getting on."""
    global _progress
    _progress += 1


def give_up() -> None:
    """End this thread's turns. Ctrl-C can come between a `with` and its block."""
    _queue.pop(get_ident(), None)


def _wait(thread: int, exclusive: bool) -> None:
    seen, since = None, 0.0
    while (first := _first_in_the_way(thread, exclusive)) is not None:
        if seen != (first, _progress):
            seen, since = (first, _progress), time.monotonic()
        if (waited := time.monotonic() - since) > _PATIENCE:
            _ignored.add(first)
            message = (
                "Another thread has held the global random generators for long, and may be waiting for this "
                "one. Both now go on at once, so a seed no longer fixes their Python steps' draws. Give the "
                "loaders workers, or do not wait for one loader inside another's dataset."
            )
            warnings.warn(message, CacheWarning, stacklevel=2)
        time.sleep(min(_SHORTEST_SLEEP + waited / 4, _LONGEST_SLEEP))


def _first_in_the_way(thread: int, exclusive: bool) -> int | None:
    for other, held in _queue.copy().items():
        if other == thread:
            break
        if other not in _ignored and (exclusive or any(held)):
            return other
    return None


def _forget_other_threads() -> None:
    for thread in _queue.keys() - {get_ident()}:
        del _queue[thread]


forks.register_at_fork(after_in_child=_forget_other_threads)
