"""Reading ahead in a cache on disk, for the samples that are coming."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from ..batching.batch import Task
from ..batching.pipeline import Pipeline
from ..storage.disk import DiskStore
from ..storage.read_ahead import ReadAhead

#: How far reading runs ahead of the loader, but for one batch that is larger. Small samples count as a page.
_BYTES, _PAGE = 64 << 20, 4096


class Lookahead(Iterator[Task]):
    """An iterator of the same tasks and errors, in order, that has their samples read before they are due.

    Only the first `max_early` tasks ever leave the sampler early, and only while the cache is `streaming`.
    """

    def __init__(self, pipeline: Pipeline, tasks: Iterator[Task], max_early: int) -> None:
        self._pipeline, self._tasks, self._max_early = pipeline, tasks, max_early
        self._store = pipeline.store if isinstance(pipeline.store, DiskStore) else None
        self._reading = ReadAhead()
        self._waiting: deque[Task | Exception] = deque()

    @property
    def streaming(self) -> bool:
        """Whether samples come from disk. Then take tasks one by one: looking many up waits for them all."""
        return self._reading.streaming

    def __next__(self) -> Task:
        if (store := self._store) is None:
            return next(self._tasks)
        due = self._waiting.popleft() if self._waiting else self._take(store)
        if isinstance(due, Exception):
            raise due
        if self.streaming:
            each = max(_PAGE, store.nbytes // max(1, len(store.origins))) * max(1, len(due.indices))
            try:
                while self.streaming and self._max_early > 0 and len(self._waiting) * each < _BYTES:
                    self._waiting.append(self._take(store))
            except Exception as error:
                self._waiting.append(error)
                self._max_early = 0
        return due

    def _take(self, store: DiskStore) -> Task:
        task = next(self._tasks)
        self._max_early -= 1
        if self._reading.is_wanted():
            with suppress(IndexError):  # A wrong index is reported when its batch is made.
                if (positions := self._pipeline.normalize_indices(task.indices)) is not None:
                    self._reading.expect(positions, store.request)
        return task
