"""Tells a cache on disk which samples are coming."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from ..batching.batch import Task
from ..batching.pipeline import Pipeline
from ..storage.disk import DiskStore
from ..storage.read_ahead import ReadAhead

#: How far reading runs ahead of the loader, but for one batch that is larger. Small samples count as a page.
_BYTES, _PAGE = 64 << 20, 4096


class Lookahead:
    """The same tasks, and the same errors in their turn. The samples of each are on their way when it is due.

    Only the first `foresight` tasks ever leave the sampler early, and only while the cache is `streaming`.
    """

    def __init__(self, pipeline: Pipeline, tasks: Iterator[Task], foresight: int) -> None:
        self._pipeline, self._tasks, self._foresight = pipeline, tasks, foresight
        self._store = pipeline.store if isinstance(pipeline.store, DiskStore) else None
        self._reading = ReadAhead()
        self._waiting: deque[Task | Exception] = deque()

    @property
    def streaming(self) -> bool:
        """If so, take tasks one by one: to look many up in one go is to wait until all have been read."""
        return self._reading.streaming

    def __iter__(self) -> "Lookahead":
        return self

    def __next__(self) -> Task:
        if (store := self._store) is None:
            return next(self._tasks)
        due = self._waiting.popleft() if self._waiting else self._take(store)
        if isinstance(due, Exception):
            raise due
        if self.streaming:
            each = max(_PAGE, store.nbytes // max(1, len(store.origins))) * max(1, len(due.indices))
            try:
                while self.streaming and self._foresight > 0 and len(self._waiting) * each < _BYTES:
                    self._waiting.append(self._take(store))
            except Exception as error:
                self._waiting.append(error)
                self._foresight = 0
        return due

    def _take(self, store: DiskStore) -> Task:
        task = next(self._tasks)
        self._foresight -= 1
        if self._reading.is_wanted():
            with suppress(IndexError):  # A wrong index is reported when its batch is made.
                if (places := self._pipeline.places(task.indices)) is not None:
                    self._reading.expect(places, store.request)
        return task
